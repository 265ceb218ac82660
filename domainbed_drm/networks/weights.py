"""Reads a file of weights without running any code from it."""

import zipfile
from pathlib import Path

import torch
from torch import Tensor, nn

from domainbed_drm.core.errors import InputError, abridged


def load_exactly(network: nn.Module, state: dict[str, Tensor], name: str, file: str) -> None:
    outcome = network.load_state_dict(state, strict=False)
    if wrong := outcome.missing_keys + outcome.unexpected_keys:
        raise InputError(f"{file} doesn't hold the weights of {name}: {abridged(wrong, 3)} don't match")


def read_weights(file: str) -> dict[str, Tensor]:
    from safetensors.torch import load_file

    path = Path(file).expanduser()
    try:
        with path.open("rb") as opened:
            start = opened.read(9)
    except OSError as error:
        raise InputError(f"can't read the backbone_weights file {file}: {error.strerror}") from error
    is_safetensors = start[8:] == b"{"  # by content: hub caches drop the extension
    try:
        state = load_file(path) if is_safetensors else torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:
        is_broken_archive = start.startswith(b"PK") and not zipfile.is_zipfile(path)
        if is_safetensors or is_broken_archive or isinstance(error, EOFError) or "unexpected EOF" in str(error):
            raise cut_short(file) from error
        raise InputError(f"{file} is neither a safetensors file nor a torch file of plain tensors") from error
    for wrapper in ("state_dict", "model"):
        state = state.get(wrapper, state) if isinstance(state, dict) else state
    if not isinstance(state, dict) or not state or not all(isinstance(v, Tensor) for v in state.values()):
        raise InputError(f"{file} holds no state dict")
    return {key.removeprefix("module."): value for key, value in state.items()}


def cut_short(place: str) -> InputError:
    return InputError(f"the weights in {place} are cut short or damaged; copy or download them again")
