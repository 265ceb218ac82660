"""Noise, for trying the machinery."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from domainbed_drm.datasets.base import MultipleDomainDataset, TensorDomain
from domainbed_drm.networks.backbone import IMAGE_SIZE


class _Noise(MultipleDomainDataset):
    def __init__(self, root: str | None, test_envs: Sequence[int], hparams: Mapping[str, Any]):
        side = 28 if self.SMALL_IMAGES else hparams.get("image_size", IMAGE_SIZE)
        self.input_shape, self.num_classes = (3, side, side), 2
        self.datasets = [
            TensorDomain(torch.randn(16, *self.input_shape), torch.randint(2, (16,))) for _ in self.ENVIRONMENTS
        ]


class Debug28(_Noise, catalogued=True):
    """Three domains of 16 small noise images."""


class Debug224(_Noise, catalogued=True):
    """Three domains of 16 large noise images."""
