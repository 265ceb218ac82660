"""Arrays that are computed once and shared by all jobs: safe under parallel jobs and kills, and checked when read."""

import math
import os
import shutil
import time
import zlib
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

import numpy as np

from domainbed_drm.core.errors import log
from domainbed_drm.core.store.files import PARTIAL, atomic_writer, digest_of, make_folder
from domainbed_drm.core.store.locks import claim
from domainbed_drm.core.warm import kept_warm

# A file that was used more lately may still be mapped on another host, where its removal would kill the job.
IDLE_DAYS = 7
_LAYOUT_VERSION = 1  # of the cached files; a new one makes everything be computed again
_CHECKSUM_BYTES = 4


class CachedArray:
    """A file of an array's raw bytes and then their CRC-32. Its name is a hash of all that the content depends on."""

    def __init__(self, folder: Path, key: object, shape: tuple[int, ...], dtype: type[np.generic]):
        self.shape, self.dtype = shape, np.dtype(dtype)
        self.path = folder / f"{digest_of([_LAYOUT_VERSION, key, shape, self.dtype.str])}.array"
        self.nbytes = math.prod(shape) * self.dtype.itemsize

    def get(self, compute: Callable[[], Iterable[np.ndarray]], *, wait: bool = True) -> np.ndarray:
        """The array, memory-mapped. `compute` gives its rows in pieces. Without `wait`, this may raise Busy."""
        if not self._is_whole():
            make_folder(self.path.parent, "cache folder (--cache_dir)")
            with claim(self.path.with_suffix(".lock"), wait=-1 if wait else 0):
                if not self._is_whole():
                    self._write(compute)
        with suppress(OSError):  # a cache may be read-only
            _use_stamp(self.path).touch()
        return np.memmap(self.path, self.dtype, "c", shape=self.shape)

    def _is_whole(self) -> bool:
        try:
            stat = self.path.stat()
        except OSError:
            return False
        return stat.st_size == self.nbytes + _CHECKSUM_BYTES and _checksum_holds(
            self.path, stat.st_ino, stat.st_mtime_ns
        )

    def _write(self, compute: Callable[[], Iterable[np.ndarray]]) -> None:
        if self.path.exists():
            log.warning("the cache file %s is damaged, and is made again", self.path)
        for partial in self.path.parent.glob(f".{self.path.name}.*{PARTIAL}"):
            partial.unlink()
        checksum = 0
        with atomic_writer(self.path) as file:
            for piece in compute():
                data = np.ascontiguousarray(piece, self.dtype).data
                checksum = zlib.crc32(data, checksum)
                file.write(data)
            file.write(checksum.to_bytes(_CHECKSUM_BYTES))


@kept_warm
def _checksum_holds(path: Path, *_version: int) -> bool:
    checksum = 0
    with path.open("rb") as file:
        left = os.fstat(file.fileno()).st_size - _CHECKSUM_BYTES
        while left > 0 and (piece := file.read(min(left, 2**22))):
            checksum, left = zlib.crc32(piece, checksum), left - len(piece)
        return file.read() == checksum.to_bytes(_CHECKSUM_BYTES)


def _use_stamp(array: Path) -> Path:
    return array.with_suffix(".used")


def _last_use(array: Path) -> float:
    return (_use_stamp(array) if _use_stamp(array).exists() else array).stat().st_mtime


def make_room(folder: Path, needed: int, limit: float) -> bool:
    """Remove idle files, the longest idle first, until `needed` bytes fit the limit and half the free disk."""
    arrays = sorted(folder.glob("*.array"), key=_last_use)
    while needed > min(limit - sum(array.stat().st_size for array in arrays), shutil.disk_usage(folder).free / 2):
        if not arrays or time.time() - _last_use(arrays[0]) < IDLE_DAYS * 86400:
            return False
        _use_stamp(arrays[0]).unlink(missing_ok=True)
        arrays.pop(0).unlink(missing_ok=True)
    return True
