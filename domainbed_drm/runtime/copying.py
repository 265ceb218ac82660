"""Copies of a model that are really apart from it, and tensors as plain bytes."""

import copy
from collections.abc import Iterator
from contextlib import suppress
from types import CellType, FunctionType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from domainbed_drm.core.errors import InputError, describe

M = TypeVar("M", bound=nn.Module)


def copy_of(module: M, memo: dict[int, Any] | None = None) -> M:
    """A deep copy that also takes tensors that have a graph, and lets no lambda reach the original."""
    memo = {} if memo is None else memo
    memo[id(module)] = clone = type(module).__new__(type(module))
    closures = {}
    for value in _held_by(module):
        if isinstance(value, Tensor) and not value.is_leaf:
            memo[id(value)] = value.detach().clone()
        elif isinstance(value, FunctionType) and value.__closure__:
            cells = tuple(CellType() for _ in value.__closure__)
            closures[value] = FunctionType(value.__code__, value.__globals__, None, value.__defaults__, cells)
    memo |= {id(original): twin for original, twin in closures.items()}
    try:
        clone.__setstate__(copy.deepcopy(module.__getstate__(), memo))
    except (TypeError, RuntimeError) as error:
        name = type(module).__name__
        raise InputError(f"hooks and adapters work on a copy, and {name} can't be copied: {describe(error)}") from error
    for original, twin in closures.items():
        twin.__kwdefaults__ = original.__kwdefaults__
        for theirs, ours in zip(original.__closure__ or (), twin.__closure__ or (), strict=True):
            with suppress(ValueError):  # a variable that was never set
                ours.cell_contents = memo.get(id(theirs.cell_contents), theirs.cell_contents)
    return clone


def _held_by(root: nn.Module) -> Iterator[Any]:
    """Attributes, and the items of those that are lists or dicts, as a module's forward hooks are."""
    for module in root.modules():
        for value in vars(module).values():
            if isinstance(value, dict | list | tuple):
                yield from value.values() if isinstance(value, dict) else value
            else:
                yield value


def bytes_of(tensor: Tensor) -> memoryview:
    """Of a copy on the CPU, in plain order whatever the tensor's strides."""
    plain_copy = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor.detach().to_dense())
    return plain_copy.view(-1).view(torch.uint8).numpy().data
