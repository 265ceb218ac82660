"""An algorithm's whole training state: its `state_dict`, and every attribute that is an optimizer."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer


def capture(algorithm: nn.Module) -> dict[str, Any]:
    names = {parameter: name for name, parameter in algorithm.named_parameters()}
    optimizers = {
        path: {"kind": type(optimizer).__name__, "covers": _covered(optimizer, names), "state": optimizer.state_dict()}
        for path, optimizer in _optimizers(algorithm)
    }
    return {"model": algorithm.state_dict(), "optimizers": optimizers}


def restore(algorithm: nn.Module, state: Mapping[str, Any]) -> None:
    load_weights(algorithm, state["model"])
    parameters = dict(algorithm.named_parameters())
    names = {parameter: name for name, parameter in parameters.items()}
    present = dict(_optimizers(algorithm))
    for path, saved in state["optimizers"].items():
        owner_path, _, attribute = path.rpartition(".")
        try:
            owner = algorithm.get_submodule(owner_path)
        except AttributeError:
            continue  # a selector whose plugin is no longer loaded
        optimizer = present.get(path)
        if optimizer is None or (type(optimizer).__name__, _covered(optimizer, names)) != (
            saved["kind"],
            saved["covers"],
        ):
            optimizer = _rebuilt(saved, parameters)  # the run had made or replaced it in mid-course
            setattr(owner, attribute, optimizer)
        optimizer.load_state_dict(saved["state"])


def load_weights(algorithm: nn.Module, weights: Mapping[str, Any]) -> None:
    """`load_state_dict`, allowing for buffers that get their shape in the first update."""
    for prefix, module in algorithm.named_modules():
        for name, buffer in module._buffers.items():
            saved = weights.get(f"{prefix}.{name}" if prefix else name)
            if saved is not None and (buffer is None or (buffer.shape, buffer.dtype) != (saved.shape, saved.dtype)):
                setattr(module, name, torch.empty_like(saved, device=_device_of(algorithm)))
    algorithm.load_state_dict(weights)


def cpu_copy(weights: dict[str, Any]) -> dict[str, Any]:
    """A copy that later steps don't change. Weights that go by two names stay one tensor, and are stored once."""
    copies: dict[Any, torch.Tensor] = {}
    result = copy.copy(weights)  # keeps the modules' version numbers
    for name, value in weights.items():
        if isinstance(value, torch.Tensor):
            key = (value.data_ptr(), value.shape, value.stride(), value.dtype)
            if key not in copies:
                copies[key] = value.to("cpu", copy=True)
            result[name] = copies[key]
        else:
            result[name] = copy.deepcopy(value)
    return result


def _device_of(module: nn.Module) -> torch.device:
    return next(module.parameters(), torch.empty(0)).device


def _optimizers(algorithm: nn.Module) -> Iterator[tuple[str, Optimizer]]:
    for prefix, module in algorithm.named_modules():
        for name, value in vars(module).items():
            if isinstance(value, Optimizer):
                yield f"{prefix}.{name}" if prefix else name, value


def _covered(optimizer: Optimizer, names: Mapping[Any, str]) -> list[list[str | None]]:
    return [[names.get(parameter) for parameter in group["params"]] for group in optimizer.param_groups]


def _rebuilt(saved: Mapping[str, Any], parameters: Mapping[str, nn.Parameter]) -> Optimizer:
    kind: Any = getattr(torch.optim, saved["kind"], None)
    if not (isinstance(kind, type) and issubclass(kind, Optimizer)):
        raise ValueError(f"an optimizer of the class {saved['kind']} must be made in __init__ to be restored")
    build: Any = kind
    return build([{"params": [parameters[name] for name in group]} for group in saved["covers"]])
