"""Unpacks zip, tar and Parquet files, by their content. Only plain files are made, and only inside the target."""

import gzip
import json
import shutil
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import pyarrow.parquet as pq

from domainbed_drm.core.console import progress_bar
from domainbed_drm.core.errors import InputError, describe, log
from domainbed_drm.datasets.download.transfer import refuse_web_page
from domainbed_drm.datasets.images.index import MAX_IMAGES, is_hidden

MOST_GROWTH = 200  # images hardly compress, so an archive that grows more than this is not a dataset
_ALWAYS_ALLOWED_BYTES = 2**28
_PNG = b"\x89PNG"
_DAMAGE = (
    zipfile.BadZipFile,
    tarfile.TarError,
    gzip.BadGzipFile,
    zlib.error,
    EOFError,
    ValueError,
    RuntimeError,
    KeyError,
)


class _Entry(NamedTuple):
    name: str
    size: int
    member: Any  # what its format extracts it from
    is_plain: bool = True


class NoRoom(InputError):
    """The archive is sound, and worth keeping."""


def unpack(file: Path, target: Path) -> None:
    """A file that is no archive, such as one of MNIST's, is copied."""
    refuse_web_page(file, str(file))
    with file.open("rb") as opened:
        start = opened.read(4)
    try:
        if start.startswith(b"PK"):
            with zipfile.ZipFile(file) as archive:
                archive.extractall(target, (entry.member for entry in _admitted(_in_zip(archive), file, target)))
        elif start == b"PAR1":
            for entry in _admitted(_in_parquet(file), file, target):
                (target / entry.name).parent.mkdir(parents=True, exist_ok=True)
                (target / entry.name).write_bytes(entry.member)
        elif "ubyte" not in file.name and tarfile.is_tarfile(file):
            _untar(file, target)
        elif "ubyte" in file.name or file.suffix in (".txt", ".json", ".csv"):
            shutil.copyfile(file, target / file.name)
        else:
            raise InputError(f"{file} is not a zip, tar or Parquet file, or is damaged")
    except InputError:
        raise
    except _DAMAGE as error:
        raise InputError(f"{file} is damaged or cut short ({describe(error)})") from error
    except (FileExistsError, NotADirectoryError, IsADirectoryError) as error:
        raise InputError(f"{file} uses one name for a file and a folder: {error.filename}") from error


def _admitted(entries: Iterable[_Entry], file: Path, target: Path) -> Iterator[_Entry]:
    """All but hidden files, for as long as they fit."""
    most_bytes = max(_ALWAYS_ALLOWED_BYTES, MOST_GROWTH * file.stat().st_size)
    free = shutil.disk_usage(target).free
    total = 0
    with progress_bar(0, "B", f"Unpacking {file.name}") as progress:
        for count, entry in enumerate(entries):
            path = PurePosixPath(entry.name.replace("\\", "/"))
            if path.is_absolute() or ".." in path.parts or not entry.is_plain:
                raise InputError(f"{file} is unsafe: its entry {entry.name!r} is no plain file inside the folder")
            total += entry.size
            if count > MAX_IMAGES or total > most_bytes:
                raise InputError(f"{file} unpacks to over {MAX_IMAGES:,} files, or over {MOST_GROWTH} times its size")
            if total > free:
                raise NoRoom(f"{target} has too little free space to unpack {file}")
            if not any(map(is_hidden, path.parts)):
                yield entry
            progress.update(entry.size)


def _in_zip(archive: zipfile.ZipFile) -> Iterator[_Entry]:
    for member in archive.infolist():
        member.filename = member.filename.replace("\\", "/")  # as PowerShell writes them
        if not member.is_dir():
            yield _Entry(member.filename, member.file_size, member, not stat.S_ISLNK(member.external_attr >> 16))


def _untar(file: Path, target: Path) -> None:
    with tarfile.open(file) as archive:
        entries = (_Entry(own.name, own.size, own, own.isfile() or own.islnk()) for own in archive if not own.isdir())
        archive.extractall(target, (entry.member for entry in _admitted(entries, file, target)), filter="data")
        # tarfile takes a cut between entries for the end; reading on makes gzip check its length and checksum.
        while archive.fileobj and archive.fileobj.read(2**20):
            pass


def _in_parquet(file: Path) -> Iterator[_Entry]:
    """A Hugging Face table with the columns image, domain and label, as DOMAIN/CLASS/IMAGE."""
    table = pq.ParquetFile(file)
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
        yield _Entry(name, len(data), data)
