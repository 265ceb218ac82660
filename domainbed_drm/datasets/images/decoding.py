"""From an image file, as people really keep them, to 8-bit RGB."""

import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import numpy as np
from PIL import Image, ImageFile, ImageOps, UnidentifiedImageError

from domainbed_drm.core.console import progress_bar
from domainbed_drm.core.errors import InputError, describe
from domainbed_drm.core.processes import usable_cores

MAX_PIXELS = 80_000_000
# By content, whatever the extension says. Not EPS and its like, which Pillow hands to other programs.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP", "AVIF")
_FILES_PER_TASK = 64

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # our own limit is lower


@contextmanager
def _opened(path: str) -> Iterator[Image.Image]:
    ImageFile.LOAD_TRUNCATED_IMAGES = True  # as in DomainBed; some benchmark files need it
    Image.init()
    too_large = f"the image {path} is larger than the limit of {MAX_PIXELS:,} pixels"
    try:
        with Image.open(path, formats=[name for name in _FORMATS if name in Image.OPEN]) as image:
            if image.width * image.height > MAX_PIXELS:
                raise InputError(too_large)
            yield image
    except Image.DecompressionBombError as error:
        raise InputError(too_large) from error
    except UnidentifiedImageError as error:
        raise InputError(f"can't read the image {path}: it is damaged, or no image of a type we read") from error
    except InputError:
        raise
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        raise InputError(f"can't read the image {path}: {getattr(error, 'strerror', '') or describe(error)}") from error


def decode(path: str, as_viewed: bool) -> Image.Image:
    """`as_viewed` turns the image upright and puts it on white. Without it, both are ignored, as in DomainBed."""
    with _opened(path) as opened:
        return as_rgb(opened, as_viewed)


def as_rgb(image: Image.Image, as_viewed: bool) -> Image.Image:
    image = ImageOps.exif_transpose(image) if as_viewed else image
    if image.mode.startswith("I") or image.mode == "F":
        image = _eight_bit(image)
    if image.has_transparency_data:
        image = image.convert("RGBA")
        if as_viewed:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    return image.convert("RGB")


def _eight_bit(image: Image.Image) -> Image.Image:
    """Pillow's own conversion would clip everything above 255 to white."""
    values = np.nan_to_num(np.asarray(image))
    if image.mode == "F":
        values = np.rint(values * (255 if values.max() <= 1 else 1))
    elif image.mode != "I" or values.max() > 255:
        values = values >> 8
    return Image.fromarray(values.clip(0, 255).astype(np.uint8))


def faults_in(paths: Sequence[str], *, thorough: bool = False) -> Iterator[str]:
    """A message for each file that can't be used. Only headers are read, unless `thorough`."""
    tasks = [paths[start : start + _FILES_PER_TASK] for start in range(0, len(paths), _FILES_PER_TASK)]
    threads = ThreadPoolExecutor(min(8, usable_cores()))
    try:
        with progress_bar(len(paths), "image", "Checking") as progress:
            for task, faults in zip(tasks, threads.map(partial(_faults, thorough=thorough), tasks), strict=True):
                progress.update(len(task))
                yield from faults
    finally:
        threads.shutdown(cancel_futures=True)


def _faults(paths: Sequence[str], thorough: bool) -> list[str]:
    faults = []
    for path in paths:
        try:
            with _opened(path) as image:
                if thorough:
                    image.load()
        except InputError as error:
            faults.append(str(error))
    return faults


def refuse_faulty(paths: Sequence[str]) -> None:
    for fault in faults_in(paths):
        raise InputError(fault)
