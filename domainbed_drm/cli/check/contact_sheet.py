"""One picture with a few samples of each class and domain."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from domainbed_drm.core.errors import InputError
from domainbed_drm.results.figures.fonts import fonts_for

_SHEET_CLASSES, _SHEET_SAMPLES, _TILE = 40, 3, 72


def as_picture(x: Any) -> Image.Image:
    values = np.asarray(x, dtype=float)
    values = values.reshape((1,) * (3 - values.ndim) + values.shape)[:3]
    values = (values - values.min()) / (np.ptp(values) or 1)
    channels = (
        np.repeat(values, 3, axis=0) if len(values) == 1 else np.pad(values, [(0, 3 - len(values)), (0, 0), (0, 0)])
    )
    return Image.fromarray((255 * channels).astype(np.uint8).transpose(1, 2, 0))


def contact_sheet(
    domains: Sequence[str],
    classes: Sequence[str],
    labels: Sequence[np.ndarray],
    picture: Callable[[int, int], Image.Image],
) -> Image.Image:
    """A row for each of the first classes, and a few samples from each domain."""
    left, top, block = 150, 28, _SHEET_SAMPLES * _TILE + 12
    shown = classes[:_SHEET_CLASSES]
    sheet = Image.new("RGB", (left + block * len(domains), top + (_TILE + 4) * len(shown)), "white")
    draw = ImageDraw.Draw(sheet)
    for domain, name in enumerate(domains):
        draw.text((left + block * domain, 6), name[:26], "black", _font(name))
    for label, name in enumerate(shown):
        y = top + (_TILE + 4) * label
        draw.text((6, y + _TILE // 2 - 8), name[:18], "black", _font(name))
        for domain, own in enumerate(labels):
            samples = np.flatnonzero(own == label)
            for column, sample in enumerate(samples[:: max(1, len(samples) // _SHEET_SAMPLES)][:_SHEET_SAMPLES]):
                try:
                    tile = picture(domain, int(sample)).resize((_TILE - 2, _TILE))
                except InputError:  # already reported
                    continue
                sheet.paste(tile, (left + block * domain + _TILE * column, y))
    return sheet


def _font(text: str) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(fonts_for(text)[-1], 13)
