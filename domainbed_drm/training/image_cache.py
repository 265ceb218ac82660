"""Images that are the same each time they are read are decoded once, into files that all jobs map into memory."""

import shutil
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch

from domainbed_drm.datasets.images import ImageDomain
from domainbed_drm.errors import InputError, log
from domainbed_drm.files import make_folder
from domainbed_drm.training.cache import CachedArray, content_digest
from domainbed_drm.training.loader import Loader

# A file that was used more lately may still be mapped on another host, where its removal would kill the job.
IDLE_DAYS = 7


def is_cacheable(domain: object) -> bool:
    return type(domain) is ImageDomain and domain.reads_alike


def attach_pixels(loader: Loader, cache_dir: Path, most_gb: float) -> None:
    """Give each domain that fits its `pixels`. The others go on being decoded, with the same results."""
    folder = cache_dir / "images"

    def decoded(index: int) -> Iterator[np.ndarray]:
        return (pixels.numpy() for pixels in loader.stored_in_order(index))

    def do_without(reason: object) -> None:
        log.warning("images are decoded each time they are read, which is slower: %s", reason)

    try:
        make_folder(folder, "cache folder (--cache_dir)")
    except InputError as error:
        return do_without(error)
    for index, domain in enumerate(loader.domains):
        if not is_cacheable(domain):
            continue
        side = domain.preprocessing.size
        shape = (len(domain), 3, side, side)
        try:
            if np.prod(shape) <= most_gb * 1e9:
                key = [content_digest(domain.files, cache_dir), domain.preprocessing.as_viewed]
                cached = CachedArray(folder, key, shape, np.uint8)
                if cached.path.exists() or _make_room(folder, cached.nbytes, most_gb * 1e9):
                    domain.pixels = torch.from_numpy(cached.get(partial(decoded, index)))
                    _use_stamp(cached.path).touch()
                    continue
            do_without(f"{domain.files.name} needs {np.prod(shape) / 1e9:.2g} GB more in {folder} (--image_cache_gb)")
        except OSError as error:
            do_without(error)


def _use_stamp(array: Path) -> Path:
    return array.with_suffix(".used")


def _last_use(array: Path) -> float:
    return (_use_stamp(array) if _use_stamp(array).exists() else array).stat().st_mtime


def _make_room(folder: Path, needed: int, limit: float) -> bool:
    """Remove idle files, the longest idle first, until `needed` bytes fit the limit and half the free disk."""
    arrays = sorted(folder.glob("*.array"), key=_last_use)
    while needed > min(limit - sum(array.stat().st_size for array in arrays), shutil.disk_usage(folder).free / 2):
        if not arrays or time.time() - _last_use(arrays[0]) < IDLE_DAYS * 86400:
            return False
        _use_stamp(arrays[0]).unlink(missing_ok=True)
        arrays.pop(0).unlink(missing_ok=True)
    return True
