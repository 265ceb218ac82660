"""Stand-ins for ColoredMNIST that need no download. They are demonstrations, not benchmarks."""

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
_PAINT_NOISE = (0.1, 0.3, 0.9)  # so a mixture reaches the last with the weights -3 and 4; ColoredMNIST needs -7 and 8


@kept_warm
def _enlarged_digits() -> tuple[Tensor, Tensor]:
    # The file that load_digits reads. Importing scikit-learn for it would take each process longer than a short job.
    package = find_spec("sklearn")
    assert package and package.origin
    rows = torch.from_numpy(np.loadtxt(Path(package.origin).parent / "datasets/data/digits.csv.gz", delimiter=","))
    small = rows[:, :-1].reshape(-1, 1, 8, 8) * (255 / 16)
    large = F.pad(F.interpolate(small, size=24, mode="bilinear"), (2, 2, 2, 2))  # a margin to shift into
    return large[:, 0].round().to(torch.uint8), rows[:, -1].long()


def _shifted_copies(images: Tensor, digits: Tensor) -> tuple[Tensor, Tensor]:
    return torch.cat([images.roll(by, (1, 2)) for by in _SHIFTS]), digits.repeat(len(_SHIFTS))


class ColoredDigits(MultipleDomainDataset, catalogued=True):
    """scikit-learn's 1,797 digits, each in nine shifted copies, with ColoredMNIST's noise and colours."""

    input_shape, num_classes, classes = (2, 28, 28), 2, ("5-9", "0-4")

    def __init__(self, root: str | None, test_envs: Sequence[int], hparams: Mapping[str, Any]):
        hands = deal(*_enlarged_digits(), len(COLOUR_NOISE))
        self.datasets = [
            coloured(*_shifted_copies(*hand), noise) for hand, noise in zip(hands, COLOUR_NOISE, strict=True)
        ]


class PaintedDigits(MultipleDomainDataset, catalogued=True):
    """Made up from scikit-learn's digits. Every domain has them all, and draws their noisy labels and colours anew."""

    input_shape, num_classes, classes = (2, 28, 28), 2, ("5-9", "0-4")

    def __init__(self, root: str | None, test_envs: Sequence[int], hparams: Mapping[str, Any]):
        copies = _shifted_copies(*_enlarged_digits())
        self.datasets = [coloured(*copies, noise) for noise in _PAINT_NOISE]
