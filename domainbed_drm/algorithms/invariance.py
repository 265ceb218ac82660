"""Methods whose penalty asks for one predictor that suits every domain, and is raised in mid-run."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from domainbed_drm.algorithms.base import Metrics, Minibatches, Unlabeled, UpdateCounter
from domainbed_drm.algorithms.erm import ERM
from domainbed_drm.algorithms.parts import descend, domain_losses, forward_together
from domainbed_drm.core.hparams import Hparam, at_least

_ANNEAL_ITERS = Hparam(500, lambda r: int(10 ** r.uniform(0, 4)), check=at_least(0))


class AnnealedPenalty(ERM):
    """The penalty weighs 1 for the first `PREFIX_penalty_anneal_iters` updates, then `PREFIX_lambda`."""

    PREFIX: ClassVar[str]

    def __init__(self, input_shape: Sequence[int], num_classes: int, num_domains: int, hparams: Mapping[str, Any]):
        super().__init__(input_shape, num_classes, num_domains, hparams)
        self.updates = UpdateCounter()

    @classmethod
    def begins_at(cls, hparams: Mapping[str, Any]) -> int:
        return hparams[f"{cls.PREFIX}_penalty_anneal_iters"]

    def penalty(self, logits: Sequence[Tensor], labels: Sequence[Tensor], losses: Tensor) -> Tensor:
        raise NotImplementedError

    def update(self, minibatches: Minibatches, unlabeled: Unlabeled = None) -> Metrics:
        raised_at = self.begins_at(self.hparams)
        weight = self.hparams[f"{self.PREFIX}_lambda"] if self.updates.value >= raised_at else 1.0
        if self.updates.value == raised_at:
            self.optimizer = self.new_optimizer()  # the old moments are on the scale of the old weight
        self.updates.value += 1

        logits = forward_together(self.network, minibatches)
        losses = domain_losses(logits, minibatches)
        nll = losses.mean()
        penalty = self.penalty(logits, [y for _, y in minibatches], losses)
        loss = nll + weight * penalty
        descend(self.optimizer, loss)
        return {"loss": loss.detach(), "nll": nll.detach(), "penalty": penalty.detach()}


def irm_penalty(logits: Tensor, labels: Tensor) -> Tensor:
    """The product of the loss's slopes in a logit scale, on the even and on the odd samples.

    At scale 1 a sample's slope is its expected logit less its label's, so no second backward pass is needed.
    """
    relative = logits - logits.gather(1, labels[:, None])
    slopes = (logits.softmax(dim=1) * relative).sum(dim=1)
    return slopes[0::2].mean() * slopes[1::2].mean()


class IRM(AnnealedPenalty):
    """Invariant risk minimization: asks one classifier to be the best in every domain (Arjovsky et al., 2019)."""

    PREFIX = "irm"
    HPARAMS = {
        "irm_lambda": Hparam(100.0, lambda r: 10 ** r.uniform(-1, 5), check=at_least(0)),
        "irm_penalty_anneal_iters": _ANNEAL_ITERS,
    }
    MIN_BATCH_SIZE = 2

    def penalty(self, logits: Sequence[Tensor], labels: Sequence[Tensor], losses: Tensor) -> Tensor:
        return torch.stack([irm_penalty(z, y) for z, y in zip(logits, labels, strict=True)]).mean()


class VREx(AnnealedPenalty):
    """Risk extrapolation: penalises the variance of the domains' losses (Krueger et al., 2021)."""

    PREFIX = "vrex"
    HPARAMS = {
        "vrex_lambda": Hparam(10.0, lambda r: 10 ** r.uniform(-1, 5), check=at_least(0)),
        "vrex_penalty_anneal_iters": _ANNEAL_ITERS,
    }

    def penalty(self, logits: Sequence[Tensor], labels: Sequence[Tensor], losses: Tensor) -> Tensor:
        return losses.var(correction=0)
