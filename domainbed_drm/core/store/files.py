"""Reading files as people save them, and writing files so that a kill or a full disk leaves no half."""

import hashlib
import io
import json
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from domainbed_drm.core.errors import InputError

PARTIAL = ".partial"
_ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]


@contextmanager
def atomic_writer(path: Path, *, durable: bool = True) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once it is whole. `durable` also outlasts a power cut."""
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}{PARTIAL}")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            if durable:
                os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        if error.filename in (None, str(partial)):
            error.filename = str(path)
        raise
    finally:
        partial.unlink(missing_ok=True)


def remove_partials(folder: Path) -> None:
    """Clear what killed writers left. The caller holds the folder's lock."""
    for path in folder.glob(f".*{PARTIAL}"):
        path.unlink(missing_ok=True)


def write_json(path: Path, value: Any, *, durable: bool = True) -> None:
    with atomic_writer(path, durable=durable) as file:
        file.write(json.dumps(value, allow_nan=False).encode() + b"\n")


def read_json(path: str | Path) -> dict[str, Any] | None:
    """The object in a state file of ours, or None where it is absent or damaged."""
    try:
        with open(path, "rb", buffering=0) as file:
            value = json.loads(file.read())
    except (OSError, ValueError):
        return None
    return value if isinstance(value, dict) else None


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def digest_of(value: Any) -> str:
    """A name for a JSON value that doesn't depend on the order of its keys."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def read_bytes(path: Path, kind: str, max_mb: int) -> bytes:
    try:
        with path.open("rb") as file:
            if os.fstat(file.fileno()).st_size > max_mb * 2**20:
                raise InputError(f"the {kind} {path} is larger than the limit of {max_mb:,} MB")
            return file.read(max_mb * 2**20)
    except OSError as error:
        raise InputError(f"can't read the {kind} {path}: {error.strerror}") from error


def read_text(path: Path, kind: str, max_mb: int) -> str:
    """A user's text file, with every line ending as `\\n`."""
    try:
        return text_stream(read_bytes(path, kind, max_mb)).read()
    except UnicodeError as error:
        raise InputError(f"the {kind} {path} isn't text; save it as UTF-8 text, and a spreadsheet as CSV") from error


def text_stream(data: bytes) -> io.TextIOWrapper:
    """Raises UnicodeError, at once or while it is read, if the bytes are no text."""
    import chardet

    encoding = chardet.detect(data, max_bytes=len(data) + 1, include_encodings=_ENCODINGS)["encoding"]
    if encoding is None:
        raise UnicodeError("no text")
    return io.TextIOWrapper(io.BytesIO(data), encoding)


def check_writable(folder: Path, kind: str = "output folder") -> None:
    """Refuse a folder that can't be made or written, without making it."""
    try:
        existing = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
        if not existing.is_dir():
            raise InputError(f"can't write to the {kind} {folder}: {existing} is not a folder")
    except OSError as error:
        raise InputError(f"can't write to the {kind} {folder}: {error.strerror}") from error
    if not os.access(existing, os.W_OK | os.X_OK):
        raise InputError(f"can't write to the {kind} {folder}: no permission to write in {existing}")


def check_output_file(file: Path, flag: str) -> None:
    """Refuse a path that `atomic_writer` couldn't or shouldn't replace."""
    if os.path.exists(file) and not os.path.isfile(file):
        raise InputError(f"{flag} needs the name of a file, and {file} is a folder or a device")
    check_writable(file.parent, f"{flag} file's folder")


def make_folder(folder: Path, kind: str = "output folder") -> None:
    check_writable(folder, kind)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        # os.access says yes to root everywhere, so only a real write settles it.
        probe = folder / f".probe{secrets.token_hex(4)}"
        probe.touch()
        probe.unlink()
    except OSError as error:
        raise InputError(f"can't write to the {kind} {folder}: {error.strerror}") from error
