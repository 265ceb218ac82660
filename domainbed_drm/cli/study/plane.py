"""The four Gaussian domains of the paper's Figure 1, and the models that are trained on two of them."""

from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from domainbed_drm.algorithms import DRM, ERM
from domainbed_drm.algorithms.base import Algorithm, Metrics, Minibatches, Unlabeled
from domainbed_drm.networks import Encoder

STEPS, BATCH_SIZE = 1500, 256
A = TypeVar("A", bound=Algorithm)


class Domain(NamedTuple):
    """A Gaussian of unit variance."""

    name: str
    mean: tuple[float, float]

    def sample(self, count: int) -> Tensor:
        return torch.randn(count, 2) + torch.tensor(self.mean)

    def label(self, x: Tensor) -> Tensor:
        """1 on the side of the domain's mean that faces the middle of the plane. Defined everywhere."""
        centre = self.mean[0]
        return (x[:, 0] > centre if centre < 0 else x[:, 0] < centre).long()

    def masses(self, grid: Tensor) -> Tensor:
        """Its probability for each point of an even grid."""
        return (-(grid.double() - torch.tensor(self.mean)).square().sum(dim=1) / 2).softmax(dim=0)


SOURCES = (Domain("red", (-3, -3)), Domain("blue", (3, -3)))
TARGETS = (Domain("orange", (-3, 3)), Domain("green", (3, 3)))


def invariant_map(x: Tensor) -> Tensor:
    """Moves each half of the plane to the middle, which makes the sources' distributions equal."""
    return torch.stack([x[:, 0] - 3 * x[:, 0].sign(), x[:, 1]], dim=1)


def even_grid(reach: float, spacing: float) -> Tensor:
    """The centres of square cells, so that no point lies on a labelling boundary."""
    ticks = torch.arange(-reach + spacing / 2, reach, spacing)
    return torch.cartesian_prod(ticks, ticks)


class _Unchanged(Encoder):
    n_outputs = 2

    def encode(self, x: Tensor) -> Tensor:
        return x


class LinearDRM(DRM):
    """Linear heads on the plane itself, as the paper draws them."""

    def make_encoder(self, input_shape: Sequence[int]) -> Encoder:
        return _Unchanged()


class InvariantClassifier(ERM):
    """An MLP on the invariant representation."""

    def update(self, minibatches: Minibatches, unlabeled: Unlabeled = None) -> Metrics:
        return super().update([(invariant_map(x), y) for x, y in minibatches])

    def predict(self, x: Tensor) -> Tensor:
        return super().predict(invariant_map(x))


def train_models(seed: int) -> tuple[InvariantClassifier, LinearDRM]:
    torch.manual_seed(seed)
    return _train(InvariantClassifier, lr=1e-3), _train(LinearDRM, lr=0.1)


def _train(cls: type[A], lr: float) -> A:
    model = cls((2,), 2, len(SOURCES), {"backbone": "mlp", "lr": lr})
    for _ in range(STEPS):
        inputs = [source.sample(BATCH_SIZE) for source in SOURCES]
        model.update([(x, source.label(x)) for x, source in zip(inputs, SOURCES, strict=True)])
    model.calibrate([[source.sample(4096)] for source in SOURCES])
    return model.eval().requires_grad_(False)
