"""Test-time template adjustment."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from domainbed_drm.adapters.base import Adapter
from domainbed_drm.algorithms.base import Trainable, entropy, output_layer_inputs
from domainbed_drm.core.hparams import Hparam

ALL = -1


def _check_supports(count: int) -> None:
    if count < 1 and count != ALL:
        raise ValueError(f"must be at least 1, or {ALL} for all")


class T3A(Adapter):
    """Classifies by the means of the surest test features of each class (Iwasawa and Matsuo, 2021)."""

    NEEDS_LINEAR_HEAD = True
    HPARAMS = {"t3a_supports": Hparam(100, candidates=(1, 5, 20, 50, 100, ALL), check=_check_supports)}

    @torch.no_grad()
    def __init__(self, model: Trainable, hparams: Mapping[str, Any]):
        super().__init__(model, hparams)
        # The mean of several layers is one layer on their joined inputs.
        layers = model.output_layers()
        self.weight = torch.cat([layer.weight for layer in layers], dim=1) / len(layers)
        self.bias = sum(layer.bias for layer in layers if layer.bias is not None) / len(layers)

        self.supports = self.weight[:0]  # of unit length
        self.labels = torch.zeros(0, dtype=torch.long, device=self.weight.device)
        self.entropies = self.labels.double()
        self.sums = torch.zeros_like(self.weight)  # of each class's supports
        self._add_supports(self.weight)

    @torch.no_grad()
    def predict(self, x: Tensor) -> Tensor:
        features = torch.cat(output_layer_inputs(self.model, x), dim=1)
        self._add_supports(features)
        return features @ F.normalize(self.sums, dim=1).T

    def _add_supports(self, features: Tensor) -> None:
        logits = features @ self.weight.T + self.bias
        supports, labels = F.normalize(features, dim=1), logits.argmax(dim=1)
        if self.hparams["t3a_supports"] != ALL:  # with all, the sums are enough
            supports, labels = self._keep_surest(supports, labels, entropy(logits))
            self.sums.zero_()
        self.sums += F.one_hot(labels, len(self.sums)).T.to(supports) @ supports  # index_add_ doesn't repeat on a GPU

    def _keep_surest(self, supports: Tensor, labels: Tensor, entropies: Tensor) -> tuple[Tensor, Tensor]:
        supports = torch.cat([self.supports, supports])
        labels = torch.cat([self.labels, labels])
        entropies = torch.cat([self.entropies, entropies])
        order = entropies.argsort(stable=True)
        classes, within = labels[order].sort(stable=True)
        rank_in_class = torch.arange(len(classes), device=classes.device) - torch.searchsorted(classes, classes)
        kept = order[within][rank_in_class < self.hparams["t3a_supports"]]
        self.supports, self.labels, self.entropies = supports[kept], labels[kept], entropies[kept]
        return self.supports, self.labels
