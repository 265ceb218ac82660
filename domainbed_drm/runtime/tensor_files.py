"""torch files that are written whole, and read without running code."""

import io
import zipfile
from pathlib import Path
from typing import Any

import torch

from domainbed_drm.core.store.files import atomic_writer
from domainbed_drm.core.store.records import FORMAT_VERSION, check_version


class Unreadable(Exception):
    pass


class Damaged(Unreadable):
    pass


def save_tensors(path: Path, content: dict[str, Any]) -> None:
    buffer = io.BytesIO()  # torch's own writer would hide a full disk behind "unexpected pos"
    torch.save({"format_version": FORMAT_VERSION} | content, buffer)
    with atomic_writer(path) as file:
        file.write(buffer.getbuffer())


def load_tensors(path: Path) -> dict[str, Any]:
    try:
        with zipfile.ZipFile(path) as archive:
            intact = archive.testzip() is None  # torch.load doesn't look at the checksums
    except Exception as error:
        raise Unreadable("it is not a whole torch file") from error
    if not intact:
        raise Damaged("a checksum is wrong")
    try:
        content = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:
        raise Unreadable("it holds more than tensors and plain values") from error
    if not isinstance(content, dict) or "format_version" not in content:
        raise Unreadable("it was not written by domainbed_drm")
    check_version(content, path)
    return content
