"""A module's whole training state: its `state_dict`, that of every attribute that has one, and its plain numbers."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Protocol, runtime_checkable

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from domainbed_drm.core.errors import abridged

_MODULE_INTERNALS = frozenset(vars(nn.Module()))

_ARRAY, _ON_DEVICE = "__array__", "__on_device__"


@runtime_checkable
class Stateful(Protocol):
    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> Any: ...


def capture(module: nn.Module) -> dict[str, Any]:
    names = {parameter: name for name, parameter in module.named_parameters()}
    found = stateful_attributes(module)
    paths = {id(value): path for path, value in found.items()}
    state: dict[str, Any] = {"model": module.state_dict(), "optimizers": {}, "attributes": {}}
    state["requires_grad"] = {name: parameter.requires_grad for parameter, name in names.items()}
    state["training"] = {name: submodule.training for name, submodule in module.named_modules()}
    state["numbers"] = plain_numbers(module)
    for path, value in found.items():
        saved = {"kind": type(value).__name__, "state": _storable(value.state_dict())}
        if isinstance(value, Optimizer):
            state["optimizers"][path] = saved | {"covers": _covered(value, names)}
        elif isinstance(value, LRScheduler):
            state["attributes"][path] = saved | {"drives": paths.get(id(value.optimizer))}
        else:
            state["attributes"][path] = saved
    return state


def restore(module: nn.Module, state: Mapping[str, Any]) -> None:
    """Raises ValueError where the state doesn't fit."""
    load_weights(module, state["model"])
    present = stateful_attributes(module)
    _refuse_misfits(module, present, state)
    attributes = state.get("attributes", {})
    drives = {
        present[path]: saved["drives"] for path, saved in attributes.items() if "drives" in saved and path in present
    }
    # The run had replaced these optimizers in mid-course, and left their schedulers driving the old ones.
    abandoned = [scheduler.optimizer for scheduler, path in drives.items() if path is None]
    present |= _rebuild_optimizers(module, present, state["optimizers"], abandoned)
    for path, saved in (state["optimizers"] | attributes).items():
        if path in present:
            present[path].load_state_dict(_as_it_was(saved["state"], device_of(module)))
    for scheduler, path in drives.items():
        scheduler.optimizer = present.get(path, scheduler.optimizer)
    _restore_modes(module, state)
    set_numbers(module, state.get("numbers", {}))


def plain_numbers(module: nn.Module) -> dict[str, Any]:
    return {path: value for path, value in plain_attributes(module) if type(value) in (bool, int, float)}


def set_numbers(module: nn.Module, numbers: Mapping[str, Any]) -> None:
    for path, number in numbers.items():
        if (owner := _owner(module, path)) is not None:
            setattr(owner, path.rpartition(".")[2], number)


def _refuse_misfits(module: nn.Module, present: Mapping[str, Any], state: Mapping[str, Any]) -> None:
    unsaved = [path for path, value in present.items() if not isinstance(value, Optimizer)]
    if "attributes" not in state and unsaved:  # version 1 saved only optimizers
        raise ValueError(f"an earlier release saved it without {unsaved[0]}")
    for path, saved in state.get("attributes", {}).items():
        if type(present.get(path)).__name__ != saved["kind"] and _owner(module, path) is not None:
            raise _made_too_late(path, saved)


def _made_too_late(path: str, saved: Mapping[str, Any]) -> ValueError:
    return ValueError(f"{path}, a {saved['kind']}, must be made in __init__ or setup to be restored")


def _rebuild_optimizers(
    module: nn.Module, present: Mapping[str, Any], optimizers: Mapping[str, Any], abandoned: Sequence[Optimizer]
) -> dict[str, Optimizer]:
    """Those that the run had made or replaced in mid-course."""
    rebuilt = {}
    for path, saved in optimizers.items():
        owner, optimizer = _owner(module, path), present.get(path)
        if owner is None or (optimizer not in abandoned and _is_like(optimizer, saved, module)):
            continue
        kind: Any = getattr(torch.optim, saved["kind"], None)
        if kind is None or path.endswith("]"):
            raise _made_too_late(path, saved)
        rebuilt[path] = kind([{"params": [module.get_parameter(name) for name in group]} for group in saved["covers"]])
        setattr(owner, path.rpartition(".")[2], rebuilt[path])
    return rebuilt


def _restore_modes(module: nn.Module, state: Mapping[str, Any]) -> None:
    for name, parameter in module.named_parameters():
        parameter.requires_grad = state.get("requires_grad", {}).get(name, parameter.requires_grad)
    for name, submodule in module.named_modules():
        submodule.training = state.get("training", {}).get(name, submodule.training)


def plain_attributes(root: nn.Module) -> Iterator[tuple[str, Any]]:
    """All that a module and its submodules hold beside parameters, buffers and submodules."""
    for prefix, module in root.named_modules():
        for name, value in vars(module).items():
            if name not in _MODULE_INTERNALS:
                yield f"{prefix}.{name}" if prefix else name, value


def stateful_attributes(root: nn.Module) -> dict[str, Any]:
    """By path. Those within a list, tuple or dict have paths such as `optimizers[0]`."""
    registered = set(root.modules())

    def within(path: str, value: Any) -> Iterator[tuple[str, Any]]:
        if isinstance(value, list | tuple | dict):
            for position, item in enumerate(value.values() if isinstance(value, dict) else value):
                yield from within(f"{path}[{position}]", item)
        elif isinstance(value, str | int | float | type | None) or (
            isinstance(value, nn.Module) and value in registered
        ):
            return
        elif isinstance(value, Stateful):
            yield path, value

    return dict(pair for path, value in plain_attributes(root) for pair in within(path, value))


def load_weights(algorithm: nn.Module, weights: Mapping[str, Any]) -> None:
    """`load_state_dict`, allowing for buffers that get their shape in the first update."""
    for prefix, module in algorithm.named_modules():
        for name, buffer in module._buffers.items():
            saved = weights.get(f"{prefix}.{name}" if prefix else name)
            if saved is not None and (buffer is None or (buffer.shape, buffer.dtype) != (saved.shape, saved.dtype)):
                setattr(module, name, torch.empty_like(saved, device=device_of(algorithm)))
    outcome = algorithm.load_state_dict(weights, strict=False)
    if wrong := outcome.missing_keys + outcome.unexpected_keys:
        raise ValueError(f"only the file or only {type(algorithm).__name__} has {abridged(wrong, 3)}")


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


def device_of(module: nn.Module) -> torch.device:
    return next(module.parameters(), torch.empty(0)).device


def _owner(root: nn.Module, path: str) -> nn.Module | None:
    """None for an attribute of a selector whose plugin is no longer loaded."""
    return dict(root.named_modules()).get(path.rpartition(".")[0])


def _covered(optimizer: Optimizer, names: Mapping[Any, str]) -> list[list[str | None]]:
    return [[names.get(parameter) for parameter in group["params"]] for group in optimizer.param_groups]


def _is_like(optimizer: object, saved: Mapping[str, Any], module: nn.Module) -> bool:
    names = {parameter: name for name, parameter in module.named_parameters()}
    is_same_kind = type(optimizer).__name__ == saved["kind"]
    return isinstance(optimizer, Optimizer) and is_same_kind and _covered(optimizer, names) == saved["covers"]


def _storable(value: Any) -> Any:
    """Files are read without running code and onto the CPU, so arrays and tensors on a GPU get a tag."""
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, np.ndarray):
        return {_ARRAY: torch.from_numpy(value.copy())}
    if isinstance(value, torch.Tensor) and value.device.type != "cpu":
        return {_ON_DEVICE: value}
    return _mapped(_storable, value)


def _as_it_was(value: Any, device: torch.device) -> Any:
    if isinstance(value, dict) and _ARRAY in value:
        return value[_ARRAY].numpy()
    if isinstance(value, dict) and _ON_DEVICE in value:
        return value[_ON_DEVICE].to(device)
    return _mapped(partial(_as_it_was, device=device), value)


def _mapped(convert: Callable[[Any], Any], value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(convert, value))
    if isinstance(value, dict):
        value = copy.copy(value)
        for key in value:
            value[key] = convert(value[key])
    return value
