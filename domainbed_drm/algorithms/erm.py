"""Empirical risk minimization."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from domainbed_drm.algorithms.base import Algorithm, Metrics, Minibatches, Unlabeled
from domainbed_drm.algorithms.parts import descend, make_optimizer, pooled
from domainbed_drm.core.catalogue import DatasetInfo
from domainbed_drm.core.errors import InputError
from domainbed_drm.networks import Classifier, Featurizer


class ERM(Algorithm):
    """Ordinary training of one classifier on all source domains together."""

    def __init__(self, input_shape: Sequence[int], num_classes: int, num_domains: int, hparams: Mapping[str, Any]):
        super().__init__(input_shape, num_classes, num_domains, hparams)
        self.featurizer = Featurizer(input_shape, self.hparams)
        self.classifier = Classifier(self.featurizer.n_outputs, num_classes, self.hparams["nonlinear_classifier"])
        self.network = nn.Sequential(self.featurizer, self.classifier)
        self.optimizer = self.new_optimizer()

    def new_optimizer(self) -> torch.optim.Optimizer:
        return make_optimizer(self.network.parameters(), self.hparams)

    def update(self, minibatches: Minibatches, unlabeled: Unlabeled = None) -> Metrics:
        x, y = pooled(minibatches)
        loss = F.cross_entropy(self.predict(x), y)
        descend(self.optimizer, loss)
        return {"loss": loss.detach()}

    def predict(self, x: Tensor) -> Tensor:
        return self.network(x)


class ERM_Gray(ERM):
    """ERM that can't see colour: each channel is replaced by the mean of all."""

    def predict(self, x: Tensor) -> Tensor:
        return self.network(x.mean(dim=1, keepdim=True).expand_as(x))

    @classmethod
    def check_hparams(cls, hparams: Mapping[str, Any], dataset: DatasetInfo) -> None:
        super().check_hparams(hparams, dataset)
        if hparams["freeze_backbone"]:
            raise InputError(f"{cls.__name__} needs pixels, and freeze_backbone would give it colour features")
