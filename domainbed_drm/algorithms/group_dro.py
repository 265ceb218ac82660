"""Group distributionally robust optimization."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from domainbed_drm.algorithms.base import Metrics, Minibatches, Unlabeled
from domainbed_drm.algorithms.erm import ERM
from domainbed_drm.algorithms.parts import descend, domain_losses, forward_apart
from domainbed_drm.core.hparams import Hparam, at_least


class GroupDRO(ERM):
    """Weighs each domain exponentially in its past losses (Sagawa et al., 2020)."""

    HPARAMS = {"groupdro_eta": Hparam(0.01, lambda r: 10 ** r.uniform(-3, -1), check=at_least(0))}
    domain_weights: Tensor

    def __init__(self, input_shape: Sequence[int], num_classes: int, num_domains: int, hparams: Mapping[str, Any]):
        super().__init__(input_shape, num_classes, num_domains, hparams)
        self.register_buffer("domain_weights", torch.ones(num_domains))

    def update(self, minibatches: Minibatches, unlabeled: Unlabeled = None) -> Metrics:
        losses = domain_losses(forward_apart(self.network, minibatches), minibatches)
        raised = self.domain_weights * (self.hparams["groupdro_eta"] * losses.detach()).exp()
        self.domain_weights = raised / raised.sum()
        loss = losses @ self.domain_weights
        descend(self.optimizer, loss)
        return {"loss": loss.detach()}
