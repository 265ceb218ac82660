"""A stand-in for ColoredMNIST that needs no download. It is a demonstration, not a benchmark."""

from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from domainbed_drm.core.warm import kept_warm
from domainbed_drm.datasets.base import MultipleDomainDataset
from domainbed_drm.datasets.mnist import COLOUR_NOISE, coloured, deal

_SHIFTS = list(product((-1, 0, 1), repeat=2))


@kept_warm
def _enlarged_digits() -> tuple[Tensor, Tensor]:
    from sklearn.datasets import load_digits

    bundled = load_digits()
    small = torch.from_numpy(bundled.images)[:, None] * (255 / 16)
    large = F.pad(F.interpolate(small, size=24, mode="bilinear"), (2, 2, 2, 2))  # a margin to shift into
    return large[:, 0].round().to(torch.uint8), torch.from_numpy(bundled.target).long()


class ColoredDigits(MultipleDomainDataset, catalogued=True):
    """scikit-learn's 1,797 digits, each in nine shifted copies, with ColoredMNIST's noise and colours."""

    input_shape, num_classes, classes = (2, 28, 28), 2, ("5-9", "0-4")

    def __init__(self, root: str | None, test_envs: Sequence[int], hparams: Mapping[str, Any]):
        self.datasets = [
            coloured(torch.cat([images.roll(by, (1, 2)) for by in _SHIFTS]), digits.repeat(len(_SHIFTS)), noise)
            for (images, digits), noise in zip(deal(*_enlarged_digits(), 3), COLOUR_NOISE, strict=True)
        ]
