"""Mixup across domains."""

import numpy as np
import torch
import torch.nn.functional as F

from domainbed_drm.algorithms.base import Metrics, Minibatches, Unlabeled
from domainbed_drm.algorithms.erm import ERM
from domainbed_drm.algorithms.parts import descend
from domainbed_drm.core.hparams import Hparam, above


class Mixup(ERM):
    """Trains on blends of two domains' samples (Yan et al., 2020)."""

    HPARAMS = {"mixup_alpha": Hparam(0.2, lambda r: 10 ** r.uniform(-1, 1), check=above(0))}

    def update(self, minibatches: Minibatches, unlabeled: Unlabeled = None) -> Metrics:
        # As in DomainBed: the domains stand in a random ring, and each pair of neighbours shares one ratio.
        ring = [minibatches[domain] for domain in torch.randperm(len(minibatches)).tolist()]
        alpha = self.hparams["mixup_alpha"]
        losses = []
        for (x, y), (next_x, next_y) in zip(ring, ring[1:] + ring[:1], strict=True):
            share, n = float(np.random.beta(alpha, alpha)), min(len(x), len(next_x))
            logits = self.predict(share * x[:n] + (1 - share) * next_x[:n])
            losses.append(share * F.cross_entropy(logits, y[:n]) + (1 - share) * F.cross_entropy(logits, next_y[:n]))
        loss = torch.stack(losses).mean()
        descend(self.optimizer, loss)
        return {"loss": loss.detach()}
