"""Methods that pull the source domains' feature distributions together."""

from collections.abc import Callable, Sequence
from itertools import combinations
from typing import TypeVar

import torch
from torch import Tensor

from domainbed_drm.algorithms.base import Metrics, Minibatches, Unlabeled
from domainbed_drm.algorithms.erm import ERM
from domainbed_drm.algorithms.parts import descend, domain_losses, forward_apart
from domainbed_drm.core.hparams import Hparam, at_least

T = TypeVar("T")

MMD_GAMMA = Hparam(1.0, lambda r: 10 ** r.uniform(-1, 1), check=at_least(0))


def _mean_over_pairs(distance: Callable[[T, T], Tensor], items: Sequence[T]) -> Tensor:
    return torch.stack([distance(a, b) for a, b in combinations(items, 2)]).mean()


def coral_penalty(features: Sequence[Tensor]) -> Tensor:
    """The mean squared gap between two domains' feature means plus that between their covariances."""
    if len(features) < 2:
        return features[0].new_zeros(())

    def gap(a: Tensor, b: Tensor) -> Tensor:
        return (a - b).square().mean()

    means = [f.mean(dim=0) for f in features]
    # Scaled so that rootᵀ·root is the covariance.
    roots = [(f - mean) / (len(f) - 1) ** 0.5 for f, mean in zip(features, means, strict=True)]
    sizes, width = [len(f) for f in features], features[0].shape[1]
    if sum(sizes) >= width:
        return _mean_over_pairs(gap, means) + _mean_over_pairs(gap, [root.T @ root for root in roots])
    # ⟨AᵀA, BᵀB⟩ = ‖ABᵀ‖², so small batches need no width × width matrix.
    joined = torch.cat(roots)
    inner = [[block.sum() for block in row.split(sizes, dim=1)] for row in (joined @ joined.T).square().split(sizes)]
    spread = _mean_over_pairs(lambda i, j: inner[i][i] + inner[j][j] - 2 * inner[i][j], range(len(features)))
    return _mean_over_pairs(gap, means) + spread / width**2


class FeatureAlignment(ERM):
    HPARAMS = {"mmd_gamma": MMD_GAMMA}

    def penalty(self, features: Sequence[Tensor]) -> Tensor:
        raise NotImplementedError

    def update(self, minibatches: Minibatches, unlabeled: Unlabeled = None) -> Metrics:
        features = forward_apart(self.featurizer, minibatches)
        loss = domain_losses(map(self.classifier, features), minibatches).mean()
        penalty = self.penalty(features)
        descend(self.optimizer, loss + self.hparams["mmd_gamma"] * penalty)
        return {"loss": loss.detach(), "penalty": penalty.detach()}


class CORAL(FeatureAlignment):
    """Matches the means and covariances of features (Sun and Saenko, 2016)."""

    MIN_BATCH_SIZE = 2

    def penalty(self, features: Sequence[Tensor]) -> Tensor:
        return coral_penalty(features)


def mmd_penalty(features: Sequence[Tensor]) -> Tensor:
    """The squared maximum mean discrepancy between two domains, under Gaussian kernels with γ = 10⁻³ … 10³."""
    if len(features) < 2:
        return features[0].new_zeros(())
    rates = torch.logspace(-3, 3, 7, dtype=features[0].dtype, device=features[0].device)
    norms = [f.square().sum(dim=1) for f in features]

    def similarity(i: int, j: int) -> Tensor:
        distances = (norms[j] - 2 * features[i] @ features[j].T + norms[i][:, None]).clamp_min(0)
        return (-rates[:, None, None] * distances).exp().sum(dim=0).mean()

    within = [similarity(i, i) for i in range(len(features))]
    return _mean_over_pairs(lambda i, j: within[i] + within[j] - 2 * similarity(i, j), range(len(features)))


class MMD(FeatureAlignment):
    """Matches features by their maximum mean discrepancy (Li et al., 2018)."""

    def penalty(self, features: Sequence[Tensor]) -> Tensor:
        return mmd_penalty(features)
