"""Unpacks zip, tar and Parquet files, by their content. Only plain files are made, and only inside the target."""

import gzip
import json
import shutil
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from io import BytesIO
from pathlib import Path, PurePosixPath
from typing import IO, Any

from domainbed_drm.core.console import progress_bar
from domainbed_drm.core.errors import InputError, describe, import_extra, log
from domainbed_drm.datasets.download.transfer import refuse_web_page
from domainbed_drm.datasets.images.index import MAX_IMAGES, is_hidden

MOST_GROWTH = 200  # images hardly compress, so an archive that grows more than this is not a dataset
_ALWAYS_ALLOWED_BYTES = 2**28
_PNG = b"\x89PNG"

Member = tuple[str, int, Callable[[], IO[bytes] | None]]  # name, size, and how to open it


class NoRoom(InputError):
    """The archive is sound, and worth keeping."""


def unpack(file: Path, target: Path) -> None:
    """A file that is no archive, such as one of MNIST's, is copied."""
    refuse_web_page(file, str(file))
    with file.open("rb") as opened:
        start = opened.read(4)
    try:
        if start.startswith(b"PK"):
            members = _zip_members(file)
        elif start == b"PAR1":
            members = _parquet_members(file)
        elif "ubyte" not in file.name and tarfile.is_tarfile(file):
            members = _tar_members(file)
        elif "ubyte" in file.name or file.suffix in (".txt", ".json", ".csv"):
            members = iter([(file.name, file.stat().st_size, lambda: file.open("rb"))])
        else:
            raise InputError(f"{file} is not a zip, tar or Parquet file, or is damaged")
        _write(members, file, target)
    except InputError:
        raise
    except (
        zipfile.BadZipFile,
        tarfile.TarError,
        gzip.BadGzipFile,
        zlib.error,
        EOFError,
        ValueError,
        RuntimeError,
    ) as error:
        raise InputError(f"{file} is damaged or cut short ({describe(error)})") from error
    except (FileExistsError, NotADirectoryError, IsADirectoryError) as error:
        raise InputError(f"{file} uses one name for a file and a folder: {error.filename}") from error


def _write(members: Iterator[Member], file: Path, target: Path) -> None:
    most_bytes = max(_ALWAYS_ALLOWED_BYTES, MOST_GROWTH * file.stat().st_size)
    free = shutil.disk_usage(target).free
    written = 0
    with progress_bar(0, "B", f"Unpacking {file.name}") as progress:
        for count, (name, size, open_member) in enumerate(members):
            path = PurePosixPath(name.replace("\\", "/"))
            if path.is_absolute() or ".." in path.parts:
                raise InputError(f"{file} is unsafe: its entry {name!r} points outside the folder")
            if count > MAX_IMAGES or written + size > most_bytes:
                raise InputError(f"{file} unpacks to over {MAX_IMAGES:,} files, or over {MOST_GROWTH} times its size")
            if written + size > free:
                raise NoRoom(f"{target} has too little free space to unpack {file}")
            if any(map(is_hidden, path.parts)) or not (source := open_member()):
                continue
            (target / path).parent.mkdir(parents=True, exist_ok=True)
            with source, (target / path).open("wb") as copy:
                shutil.copyfileobj(source, copy)
            written += size
            progress.update(size)


def _not_plain(file: Path, name: str) -> InputError:
    return InputError(f"{file} is unsafe: its entry {name!r} is a link or a device")


def _zip_members(file: Path) -> Iterator[Member]:
    with zipfile.ZipFile(file) as archive:
        for entry in archive.infolist():
            if stat.S_ISLNK(entry.external_attr >> 16):
                raise _not_plain(file, entry.filename)
            if not entry.filename.endswith(("/", "\\")):
                yield entry.filename, entry.file_size, partial(archive.open, entry)


def _tar_members(file: Path) -> Iterator[Member]:
    with tarfile.open(file) as archive:
        earlier: dict[str, tarfile.TarInfo] = {}
        for entry in archive:
            # A hard link is read from within the archive, and so becomes a plain copy.
            earlier[entry.name] = content = earlier.get(entry.linkname, entry) if entry.islnk() else entry
            if content.isfile():
                yield entry.name, content.size, partial(archive.extractfile, content)
            elif not entry.isdir():
                raise _not_plain(file, entry.name)
        # tarfile takes a cut between entries for the end; reading on makes gzip check its length and checksum.
        while archive.fileobj and archive.fileobj.read(2**20):
            pass


def _parquet_members(file: Path) -> Iterator[Member]:
    """A Hugging Face table with the columns image, domain and label, as DOMAIN/CLASS/IMAGE."""
    table = import_extra("pyarrow.parquet", "download").ParquetFile(file)
    schema = table.schema_arrow
    if lacking := {"image", "domain", "label"} - set(schema.names):
        raise InputError(f"{file} lacks the column {', '.join(sorted(lacking))}")
    features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})

    def named(column: str, value: Any) -> str:
        names = features.get(column, {}).get("names", ())
        if isinstance(value, int) and not 0 <= value < len(names):
            raise InputError(f"{file} doesn't say which {column} the number {value} is")
        return names[value] if isinstance(value, int) else value

    taken = set()
    rows = (row for batch in table.iter_batches(batch_size=256) for row in batch.to_pylist())
    for number, row in enumerate(rows):
        data, original = row["image"]["bytes"], row.get("image_path") or row["image"].get("path") or ""
        folder = f"{named('domain', row['domain'])}/{named('label', row['label'])}"
        name = f"{folder}/{PurePosixPath(original).name}"
        if not PurePosixPath(original).suffix or name in taken:
            log.warning("%s lacks some original file names, so splits may differ from DomainBed's", file.name)
            name = f"{folder}/{file.stem}_{number:07}.{'png' if data.startswith(_PNG) else 'jpg'}"
        taken.add(name)
        yield name, len(data), partial(BytesIO, data)
