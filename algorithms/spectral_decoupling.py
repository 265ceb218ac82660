"""A baseline in one file. Try: --plugin algorithms/spectral_decoupling.py --algorithms ERM Decoupled"""

import torch
import torch.nn.functional as F

from domainbed_drm import Hparam, register_algorithm
from domainbed_drm.algorithms import ERM
from domainbed_drm.core.hparams import at_least


@register_algorithm
class Decoupled(ERM):
    """ERM with a penalty on large logits (Pezeshki et al., 2021)."""

    HPARAMS = {"logit_penalty": Hparam(0.1, lambda r: 10 ** r.uniform(-5, -1), check=at_least(0))}

    def update(self, minibatches, unlabeled=None):
        x, y = map(torch.cat, zip(*minibatches, strict=True))
        logits = self.predict(x)
        loss = F.cross_entropy(logits, y) + self.hparams["logit_penalty"] * logits.square().mean()
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        return {"loss": loss.detach()}
