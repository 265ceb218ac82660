"""A dataset in one file. Try: --plugin datasets/rotated_moons.py --datasets RotatedMoons"""

import math

import torch
from torch.utils.data import TensorDataset

from domainbed_drm import register_dataset
from domainbed_drm.datasets import MultipleDomainDataset


@register_dataset
class RotatedMoons(MultipleDomainDataset):
    """Two half circles in the plane, turned further in each domain."""

    ENVIRONMENTS = ["0", "20", "40"]
    SMALL_IMAGES = True  # the search space for networks that are trained from scratch
    N_STEPS = 501
    input_shape, num_classes = (2,), 2

    def __init__(self, root, test_envs, hparams):
        self.datasets = [moons(1000, math.radians(int(angle))) for angle in self.ENVIRONMENTS]


def moons(count, turn):
    # torch's stream is seeded by the run's seed.
    y = torch.randint(2, (count,))
    arc = torch.polar(torch.ones(count), math.pi * torch.rand(count)) - complex(0.5, 0.25)
    points = arc * (1 - 2 * y) * complex(math.cos(turn), math.sin(turn))
    return TensorDataset(torch.view_as_real(points) + 0.1 * torch.randn(count, 2), y)
