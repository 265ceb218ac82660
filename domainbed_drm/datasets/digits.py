"""A stand-in for ColoredMNIST that needs no download. It is a demonstration, not a benchmark."""

from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from domainbed_drm.core.warm import kept_warm
from domainbed_drm.datasets.base import MultipleDomainDataset
from domainbed_drm.datasets.mnist import COLOUR_NOISE, coloured, deal

_SHIFTS = list(product((-1, 0, 1), repeat=2))


@kept_warm
def _enlarged_digits() -> tuple[Tensor, Tensor]:
    # The file that load_digits reads. Importing scikit-learn for it would take each process longer than a short job.
    package = find_spec("sklearn")
    assert package and package.origin
    rows = torch.from_numpy(np.loadtxt(Path(package.origin).parent / "datasets/data/digits.csv.gz", delimiter=","))
    small = rows[:, :-1].reshape(-1, 1, 8, 8) * (255 / 16)
    large = F.pad(F.interpolate(small, size=24, mode="bilinear"), (2, 2, 2, 2))  # a margin to shift into
    return large[:, 0].round().to(torch.uint8), rows[:, -1].long()


class ColoredDigits(MultipleDomainDataset, catalogued=True):
    """scikit-learn's 1,797 digits, each in nine shifted copies, with ColoredMNIST's noise and colours."""

    input_shape, num_classes, classes = (2, 28, 28), 2, ("5-9", "0-4")

    def __init__(self, root: str | None, test_envs: Sequence[int], hparams: Mapping[str, Any]):
        self.datasets = [
            coloured(torch.cat([images.roll(by, (1, 2)) for by in _SHIFTS]), digits.repeat(len(_SHIFTS)), noise)
            for (images, digits), noise in zip(deal(*_enlarged_digits(), 3), COLOUR_NOISE, strict=True)
        ]
