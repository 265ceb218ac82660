"""Methods that pull the source domains' feature distributions together."""

from collections.abc import Sequence
from itertools import combinations

import torch
from torch import Tensor

from domainbed_drm.algorithms.base import Metrics, Minibatches, Unlabeled
from domainbed_drm.algorithms.erm import ERM
from domainbed_drm.algorithms.parts import descend, domain_losses, forward_apart
from domainbed_drm.core.hparams import Hparam, at_least

MMD_GAMMA = Hparam(1.0, lambda r: 10 ** r.uniform(-1, 1), check=at_least(0))


def _mean_squared_gap(items: Sequence[Tensor]) -> Tensor:
    """Over all pairs, which is twice the variance. So the work grows with the domains, and not with their pairs."""
    stacked = torch.stack(list(items))
    return 2 * (stacked - stacked.mean(dim=0)).square().sum(dim=0).mean() / (len(items) - 1)


def coral_penalty(features: Sequence[Tensor]) -> Tensor:
    """The mean squared gap between two domains' feature means plus that between their covariances."""
    if len(features) < 2:
        return features[0].new_zeros(())
    means = [f.mean(dim=0) for f in features]
    # Scaled so that rootᵀ·root is the covariance.
    roots = [(f - mean) / (len(f) - 1) ** 0.5 for f, mean in zip(features, means, strict=True)]
    sizes, width = [len(f) for f in features], features[0].shape[1]
    if sum(sizes) ** 2 >= len(features) * width**2:
        return _mean_squared_gap(means) + _mean_squared_gap([root.T @ root for root in roots])
    # ⟨AᵀA, BᵀB⟩ = ‖ABᵀ‖², so small batches need no width × width matrix.
    joined = torch.cat(roots)
    squares = (joined @ joined.T).square()
    within = (squares * torch.block_diag(*(squares.new_ones(size, size) for size in sizes))).sum()
    spread = 2 * (within - squares.sum() / len(features)) / (len(features) - 1)
    return _mean_squared_gap(means) + spread / width**2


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
    pairs = combinations(range(len(features)), 2)
    return torch.stack([within[i] + within[j] - 2 * similarity(i, j) for i, j in pairs]).mean()


class MMD(FeatureAlignment):
    """Matches features by their maximum mean discrepancy (Li et al., 2018)."""

    def penalty(self, features: Sequence[Tensor]) -> Tensor:
        return mmd_penalty(features)
