"""Checksums of all that a model holds, plain attributes included, to tell what a piece of code has changed."""

import zlib
from collections import deque
from collections.abc import Iterable, Mapping
from itertools import chain
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from domainbed_drm.runtime.copying import bytes_of
from domainbed_drm.runtime.module_state import plain_attributes
from domainbed_drm.runtime.run_view import RunView

_DEEPEST = 8


def fingerprints(model: object) -> dict[str, int]:
    """By the path of each parameter, buffer and attribute. Equal states give equal values in any process."""
    if not isinstance(model, nn.Module):
        return {type(model).__name__: checksum(model)}
    checksums = _Checksums(model.modules())
    values = chain(model.named_parameters(), model.named_buffers(), plain_attributes(model))
    trained = [name for name, parameter in model.named_parameters() if parameter.requires_grad]
    return {path: checksums.of(value) for path, value in values} | {"requires_grad": checksums.of(" ".join(trained))}


def checksum(value: object) -> int:
    return _Checksums(()).of(value)


def differences(before: Mapping[str, int], after: Mapping[str, int]) -> list[str]:
    return [path for path in {**before, **after} if before.get(path) != after.get(path)]


def lost_since(saved: Mapping[str, int], model: object) -> list[str]:
    """What a restored model lacks of the one whose fingerprints were saved."""
    now = fingerprints(model)
    # A later release may declare more hyperparameters.
    return [path for path, value in saved.items() if now.get(path) != value and not path.endswith("hparams")]


class _Checksums:
    def __init__(self, skipped: Iterable[object]):
        # Each value is held on to, so that no other gets its id.
        self._known: dict[int, tuple[object, int]] = {id(value): (value, 0) for value in skipped}

    def of(self, value: Any, depth: int = 0) -> int:
        if isinstance(value, np.generic):
            value = value.item()
        if isinstance(value, str | bytes | int | float | None):
            return zlib.crc32(repr(value).encode(errors="backslashreplace"))
        if id(value) not in self._known:
            self._known[id(value)] = (value, 0)  # for a value that holds itself
            self._known[id(value)] = (value, zlib.crc32(self._content(value, depth + 1)))
        return self._known[id(value)][1]

    def _content(self, value: Any, depth: int) -> Any:
        if isinstance(value, Tensor):
            return bytes_of(value)
        if isinstance(value, np.ndarray) and value.dtype != object:
            return value.tobytes()
        if depth > _DEEPEST:
            return b""
        if isinstance(value, dict):
            checksums = sorted((self.of(key, depth), self.of(item, depth)) for key, item in value.items())
            return repr(checksums).encode()
        parts = [self.of(part, depth) for part in _parts_of(value)]
        return repr(sorted(parts) if isinstance(value, set | frozenset) else parts).encode()


def _parts_of(value: Any) -> Iterable[Any]:
    if isinstance(value, list | tuple | set | frozenset | deque):
        return value
    if isinstance(value, nn.Module):
        return [*value.parameters(), *value.buffers(), *(item for _, item in plain_attributes(value))]
    if isinstance(value, torch.optim.Optimizer):  # its moments are large, and show in the weights
        return [len(value.state), *([group.get("lr"), group.get("weight_decay")] for group in value.param_groups)]
    if isinstance(value, torch.optim.lr_scheduler.LRScheduler):
        return [value.state_dict()]
    if isinstance(value, type | FunctionType | MethodType | ModuleType | RunView):
        return ()
    try:
        return value.__reduce_ex__(4)[1:3]  # what copy and pickle take as its state; covers random generators
    except Exception:  # a lock, a file or their like
        return ()
