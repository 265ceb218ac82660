"""Adapters that act on BatchNorm layers."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from domainbed_drm.adapters.base import Adapter
from domainbed_drm.algorithms.base import Trainable
from domainbed_drm.algorithms.parts import adam, descend
from domainbed_drm.core.errors import InputError
from domainbed_drm.core.hparams import Hparam, above, between
from domainbed_drm.runtime.averaging import batch_norms


class BatchStatistics(Adapter):
    """Normalises each batch by its own statistics, in place of those from training."""

    NEEDS_BATCH_NORM = True

    def __init__(self, model: Trainable, hparams: Mapping[str, Any]):
        super().__init__(model, hparams)
        self.norms = batch_norms(model)
        if not self.norms:
            raise InputError(
                "bn and tent adapt BatchNorm layers, and this model has none. The MLP, the CNN and ViTs don't use "
                "them, and a frozen backbone's can't change. Fine-tune a ResNet, or use t3a"
            )
        for norm in self.norms:
            norm.track_running_stats = False

    def predict(self, x: Tensor) -> Tensor:
        for norm in self.norms:
            norm.train(len(x) > 1)  # a split's last sample, if it is alone, gets the statistics from training
        return self.model.predict(x)


class Tent(BatchStatistics):
    """Also trains BatchNorm's scales and shifts to lower the predictions' entropy (Wang et al., 2021)."""

    HPARAMS = {
        "tent_lr_factor": Hparam(1.0, candidates=(0.1, 1.0, 10.0), check=above(0)),
        "tent_steps": Hparam(1, candidates=(1, 3), check=between(1, 100)),
    }

    def __init__(self, model: Trainable, hparams: Mapping[str, Any]):
        super().__init__(model, hparams)
        model.requires_grad_(False)
        trained = [parameter for norm in self.norms for parameter in norm.requires_grad_(True).parameters()]
        if not trained:
            raise InputError("tent trains BatchNorm's scales and shifts, and this model's layers have none; use bn")
        self.optimizer = adam(trained, self.hparams["lr"] * self.hparams["tent_lr_factor"])

    @torch.enable_grad()
    def predict(self, x: Tensor) -> Tensor:
        for _ in range(self.hparams["tent_steps"]):
            logits = super().predict(x)
            log_probabilities = logits.log_softmax(dim=1)
            descend(self.optimizer, -(log_probabilities.exp() * log_probabilities).sum(dim=1).mean())
        return logits.detach()
