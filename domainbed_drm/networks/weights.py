"""Reads a file of weights without running any code from it, and finds the backbone's among them."""

import argparse
import re
import zipfile
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from domainbed_drm.core.errors import InputError, abridged, note

State = dict[str, Tensor]
# MoCo, BYOL and their like also save a slowly moving copy of the encoder. Their authors evaluate the trained one.
_MOVING_COPY = re.compile(r"(^|[._])(k|key|momentum|target)[._]")
# A further part with such a name is no head: the file is of another architecture.
_PART_OF_A_TRUNK = re.compile(r"^\d|^(layer|block|stage|conv|bn)|token|norm|embed|pool")


def load_trunk(network: nn.Module, name: str, file: str, heads: Sequence[str] = ()) -> None:
    outcome = network.load_state_dict(read_trunk(file, network, heads), strict=False)
    if wrong := outcome.missing_keys + outcome.unexpected_keys:
        raise InputError(f"{file} doesn't hold the weights of {name}: {abridged(wrong, 3)} don't match")


def read_trunk(file: str, network: nn.Module, heads: Sequence[str] = ()) -> State:
    """The network's weights in a checkpoint, without their prefix and without the heads beside them.

    `heads` are the network's own classifiers. What doesn't fit stays in, for the loader to convert or to refuse.
    """
    state, wanted = read_weights(file), list(network.state_dict())
    if state.keys() == set(wanted):
        return state
    needed = [key for key in wanted if not key.endswith("num_batches_tracked")]
    numbers = {child: str(number) for number, (child, _) in enumerate(network.named_children())}
    prefix, children = _prefix_of(state, needed, file), {}
    if prefix is None:  # as nn.Sequential(*network.children()) saves them
        prefix = _prefix_of(state, [_with_child(key, numbers) for key in needed], file)
        children = {number: child for child, number in numbers.items() if prefix is not None}
    prefix = prefix or ""
    inside = {_with_child(key.removeprefix(prefix), children): state[key] for key in state if key.startswith(prefix)}
    trunk = {key: inside[key] for key in inside if key in wanted or not key.startswith(tuple(f"{h}." for h in heads))}
    if trunk.keys() >= set(needed):
        further = set(map(_child, trunk)) - set(map(_child, wanted))
        left_out = {child for child in further if not _PART_OF_A_TRUNK.search(child)}
        trunk = {key: value for key, value in trunk.items() if _child(key) not in left_out}
        left_out |= {_child(key) for key in state if not key.startswith(prefix)} - {_child(prefix)}
        if prefix or left_out:
            under = f" under {prefix.removesuffix('.')}" * bool(prefix)
            without = f", and left out {abridged(sorted(left_out))}" * bool(left_out)
            note("took the backbone's weights from %s%s%s", file, under, without)
    return trunk


def _child(key: str) -> str:
    return key.partition(".")[0]


def _with_child(key: str, renamed: dict[str, str]) -> str:
    return renamed.get(_child(key), _child(key)) + key.removeprefix(_child(key))


def _prefix_of(state: Collection[str], needed: Sequence[str], file: str) -> str | None:
    """What stands before most of the needed keys."""
    ends = [*needed[:1], *needed[-1:]]
    possible = sorted({key.removesuffix(end) for key in state for end in ends if f".{key}".endswith(f".{end}")})
    found = [prefix for prefix in possible if 2 * sum(prefix + key in state for key in needed) > len(needed)]
    found = [prefix for prefix in found if not _MOVING_COPY.search(prefix)] or found
    if len(found) > 1:
        raise InputError(
            f"{file} holds the backbone {len(found)} times, under {abridged(list(map(repr, found)))}. "
            "Save the one that you want in a file of its own"
        )
    return found[0] if found else None


def read_weights(file: str) -> State:
    from safetensors.torch import load_file

    path = Path(file).expanduser()
    try:
        with path.open("rb") as opened:
            start = opened.read(9)
    except OSError as error:
        raise InputError(f"can't read the backbone_weights file {file}: {error.strerror}") from error
    is_safetensors = start[8:] == b"{"  # by content: hub caches drop the extension
    try:
        with torch.serialization.safe_globals([argparse.Namespace]):  # many scripts save their flags too
            saved = load_file(path) if is_safetensors else torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:
        is_broken_archive = start.startswith(b"PK") and not zipfile.is_zipfile(path)
        if is_safetensors or is_broken_archive or isinstance(error, EOFError) or "unexpected EOF" in str(error):
            raise cut_short(file) from error
        raise InputError(f"{file} is neither a safetensors file nor a torch file of plain tensors") from error
    for wrapper in ("state_dict", "model"):
        saved = saved.get(wrapper, saved) if isinstance(saved, dict) else saved
    if not (state := {key.removeprefix("module."): value for key, value in _tensors_in(saved)}):
        raise InputError(f"{file} holds no state dict")
    return state


def _tensors_in(saved: object, path: str = "") -> Iterator[tuple[str, Tensor]]:
    for key, value in saved.items() if isinstance(saved, dict) else ():
        if isinstance(value, Tensor):
            yield f"{path}{key}", value
        else:
            yield from _tensors_in(value, f"{path}{key}.")


def cut_short(place: str) -> InputError:
    return InputError(f"the weights in {place} are cut short or damaged; copy or download them again")
