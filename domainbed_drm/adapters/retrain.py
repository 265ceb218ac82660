"""The DRM authors' retraining of the heads on the test inputs."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from domainbed_drm.adapters.base import Adapter
from domainbed_drm.algorithms.base import Trainable, entropy
from domainbed_drm.algorithms.drm.model import DRM, check_gamma
from domainbed_drm.algorithms.drm.weighting import combine, head_weights
from domainbed_drm.algorithms.parts import adam, descend
from domainbed_drm.core.errors import InputError
from domainbed_drm.core.hparams import Hparam, above, at_least, between, one_of


class Retrain(Adapter):
    """Trains DRM's heads on those of their own predictions that are sure enough."""

    HPARAMS = {
        "retrain_threshold": Hparam(0.75, candidates=(0.1, 0.25, 0.75, 1.1), check=at_least(0)),
        "retrain_lr_factor": Hparam(1.0, candidates=(0.1, 1.0, 10.0), check=above(0)),
        "retrain_steps": Hparam(1, check=between(1, 100)),
        "retrain_labels": Hparam("own", check=one_of("own", "pooled", "mean", "drm")),
        "retrain_gamma": Hparam("inf", check=check_gamma),
        "retrain_encoder": Hparam(False),
    }
    model: DRM

    def __init__(self, model: Trainable, hparams: Mapping[str, Any]):
        super().__init__(model, hparams)
        if not isinstance(model, DRM):
            raise InputError(f"retrain adapts the heads of a DRM algorithm, and {type(model).__name__} isn't one")
        if self.hparams["retrain_labels"] == "pooled" and not model.EXTRA_HEADS:
            raise InputError('"retrain_labels": "pooled" needs the further head of DRM_Pooled')
        model.featurizer.requires_grad_(self.hparams["retrain_encoder"])
        parameters = [*model.featurizer.parameters(), *model.heads.parameters()]
        lr = self.hparams["lr"] * self.hparams["retrain_lr_factor"]
        self.optimizer = adam([parameter for parameter in parameters if parameter.requires_grad], lr)

    @torch.enable_grad()
    def predict(self, x: Tensor) -> Tensor:
        for _ in range(self.hparams["retrain_steps"]):
            logits = self.model.head_logits(x)
            mixed = self._mixed_probabilities(logits.detach())
            self._learn(logits, self._teachers(logits.detach().softmax(dim=2), mixed))
        return mixed.clamp_min(torch.finfo(mixed.dtype).tiny).log()

    def _mixed_probabilities(self, logits: Tensor) -> Tensor:
        of_sources = logits[: self.model.layout.num_domains]
        weights = head_weights(entropy(of_sources), float(self.hparams["retrain_gamma"]))
        return combine(of_sources.softmax(dim=2), weights)

    def _teachers(self, own: Tensor, mixed: Tensor) -> Tensor:
        """The probabilities that each head takes its labels from."""
        sources = {"own": own, "pooled": own[-1], "mean": own.mean(dim=0), "drm": mixed}
        return sources[self.hparams["retrain_labels"]].expand_as(own)

    def _learn(self, logits: Tensor, teachers: Tensor) -> None:
        confidence, labels = teachers.max(dim=2)
        is_sure = confidence > self.hparams["retrain_threshold"]
        heads = zip(logits, labels, is_sure, strict=True)
        if losses := [F.cross_entropy(own[sure], theirs[sure]) for own, theirs, sure in heads if sure.any()]:
            descend(self.optimizer, torch.stack(losses).sum())
