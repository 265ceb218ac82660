"""What a dataset's image files hold, as hashes. Imports no torch."""

import hashlib
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from domainbed_drm.core.console import progress_bar
from domainbed_drm.core.store.files import digest_of, read_json, sha256_of, write_json
from domainbed_drm.core.store.records import FORMAT_VERSION
from domainbed_drm.core.warm import kept_warm
from domainbed_drm.datasets.images.index import DomainFiles, ImageIndex, reading_images

_READERS = 8  # they mostly wait for the disk


class _Hashes(NamedTuple):
    digest: str  # of all files, in order
    files: list[str]


def content_digest(files: DomainFiles, cache_dir: Path) -> str:
    return _hashes(files, cache_dir).digest


def index_digest(index: ImageIndex, cache_dir: Path) -> str:
    """It covers each image's bytes, class and domain, and not where the files are."""
    domains = [[files.name, files.labels.tolist(), content_digest(files, cache_dir)] for files in index.domains]
    return digest_of([index.classes, domains])


def shared_images(index: ImageIndex, cache_dir: Path) -> Iterator[tuple[str, str]]:
    """The pairs of files with equal bytes that lie in different domains."""
    earlier: dict[str, str] = {}
    for files in index.domains:
        own = dict(zip(_hashes(files, cache_dir).files, files.paths, strict=True))
        yield from ((earlier[digest], path) for digest, path in own.items() if digest in earlier)
        earlier = own | earlier


def contents_of_files(paths: Sequence[str]) -> list[int]:
    """The same number for files with equal bytes. It needs no cache, since it reads only what may be equal."""
    with reading_images():
        keys: list[Any] = [os.path.getsize(path) for path in paths]
        for closer_look in (_middle_of, sha256_of):
            counts = Counter(keys)
            for place, key in enumerate(keys):
                if counts[key] > 1:
                    keys[place] = key, closer_look(Path(paths[place]))
    numbers: dict[object, int] = {}
    return [numbers.setdefault(key, len(numbers)) for key in keys]


def _middle_of(path: Path) -> int:
    with path.open("rb", buffering=0) as file:
        file.seek(file.seek(0, os.SEEK_END) // 2)
        return hash(file.read(4096))


@kept_warm
def _hashes(files: DomainFiles, cache_dir: Path) -> _Hashes:
    """The files are read again only when a size or a time stamp has changed."""
    with reading_images():
        stamps = hashlib.sha256()
        for path in files.paths:
            stat = os.stat(path)
            stamps.update(os.fsencode(f"{path}\0{stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}\0"))
        note = cache_dir / "digests" / f"{stamps.hexdigest()[:32]}.json"
        if "files" in (known := read_json(note) or {}):
            return _Hashes(known["digest"], known["files"])
        whole = _read_all(files)
    hashes = _Hashes(digest_of(whole), [digest[:16] for digest in whole])
    with suppress(OSError):  # without a cache, each process reads the files itself
        note.parent.mkdir(parents=True, exist_ok=True)
        write_json(note, {"format_version": FORMAT_VERSION} | hashes._asdict(), durable=False)
    return hashes


def _read_all(files: DomainFiles) -> list[str]:
    digests: list[str] = []
    with ThreadPoolExecutor(_READERS) as threads, progress_bar(len(files.paths), "image", files.name) as progress:
        for start in range(0, len(files.paths), 256):
            digests += threads.map(sha256_of, map(Path, files.paths[start : start + 256]))
            progress.update(len(digests) - progress.n)
    return digests
