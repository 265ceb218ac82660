"""Mutual information regularization with an oracle (Cha et al., 2022)."""

import copy
import math
from collections.abc import Mapping, Sequence
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from domainbed_drm.algorithms.base import Algorithm, Metrics, Minibatches, Unlabeled
from domainbed_drm.algorithms.drm.model import DRM
from domainbed_drm.algorithms.erm import ERM
from domainbed_drm.algorithms.parts import descend, pooled
from domainbed_drm.core.catalogue import DatasetInfo
from domainbed_drm.core.errors import InputError
from domainbed_drm.core.hparams import Hparam, at_least
from domainbed_drm.networks.backbone import is_from_scratch
from domainbed_drm.networks.blocks import with_block_outputs
from domainbed_drm.networks.pretrained import PretrainedEncoder, blank_batch
from domainbed_drm.runtime.averaging import batch_norms

FIRST_VARIANCE, LEAST_VARIANCE, VARIANCE_LR_FACTOR = 0.1, 1e-5, 10
_NEEDS = "MIRO keeps a pretrained ResNet or ViT near its first weights while it fine-tunes it"


class _Oracle:
    """The encoder as it began. It is no module, so it is neither trained, averaged nor saved."""

    def __init__(self, encoder: PretrainedEncoder):
        self.encoder = copy.deepcopy(encoder).eval().requires_grad_(False)
        for norm in () if encoder.freeze_bn else batch_norms(self.encoder):
            norm.train().track_running_stats = False  # it normalises by the batch, as the encoder does

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def block_outputs(self, x: Tensor, autocast: torch.dtype | None) -> list[Tensor]:
        self.encoder.autocast = autocast
        return with_block_outputs(self.encoder.to(x.device), x)[1]


class _Penalty(nn.Module):
    def __init__(self, encoder: PretrainedEncoder, input_shape: Sequence[int]):
        super().__init__()
        self.oracle = _Oracle(encoder)
        start = math.log(math.expm1(FIRST_VARIANCE - LEAST_VARIANCE))  # the inverse of softplus
        outputs = self.oracle.block_outputs(blank_batch(2, input_shape), None)
        self.betas = nn.ParameterList(torch.full(_one_for_each_channel(output), start) for output in outputs)

    def forward(self, encoder: PretrainedEncoder, x: Tensor) -> tuple[Tensor, Tensor]:
        """The encoder's features, and the penalty on its blocks."""
        features, outputs = with_block_outputs(encoder, x)
        first_outputs = self.oracle.block_outputs(x, encoder.autocast)
        penalty = features.new_zeros(())
        for output, first, beta in zip(outputs, first_outputs, self.betas, strict=True):
            variance = F.softplus(beta) + LEAST_VARIANCE
            penalty += (((output - first).square() / variance).mean() + variance.log().mean()) / 2
        return features, penalty


class _WithPenalty(Algorithm):
    """Goes before an algorithm that has a `featurizer` and an `optimizer`."""

    HPARAMS = {"miro_lambda": Hparam(0.1, lambda r: r.choice([0.001, 0.01, 0.1, 1.0]), check=at_least(0))}
    READS_BLOCKS = True
    featurizer: Any
    optimizer: torch.optim.Optimizer

    def __init__(self, input_shape: Sequence[int], num_classes: int, num_domains: int, hparams: Mapping[str, Any]):
        super().__init__(input_shape, num_classes, num_domains, hparams)
        if not isinstance(self.featurizer, PretrainedEncoder):
            raise InputError(f"{_NEEDS}, so it can't work with this backbone")
        self.penalty = _Penalty(self.featurizer, input_shape)
        lr = VARIANCE_LR_FACTOR * self.hparams["lr"]
        self.optimizer.add_param_group({"params": self.penalty.parameters(), "lr": lr})

    def step_on(self, nll: Tensor, penalty: Tensor) -> Metrics:
        loss = nll + self.hparams["miro_lambda"] * penalty
        descend(self.optimizer, loss)
        return {"loss": loss.detach(), "nll": nll.detach(), "penalty": penalty.detach()}

    @classmethod
    def check_hparams(cls, hparams: Mapping[str, Any], dataset: DatasetInfo) -> None:
        super().check_hparams(hparams, dataset)
        if hparams["freeze_backbone"] or is_from_scratch(hparams["backbone"]):
            instead = "freeze_backbone" if hparams["freeze_backbone"] else f'the backbone "{hparams["backbone"]}"'
            raise InputError(f"{_NEEDS}, so it can't work with {instead}")


class MIRO(_WithPenalty, ERM):
    """ERM whose pretrained encoder is held near its first features, block by block."""

    def update(self, minibatches: Minibatches, unlabeled: Unlabeled = None) -> Metrics:
        x, y = pooled(minibatches)
        features, penalty = self.penalty(self.featurizer, x)
        return self.step_on(F.cross_entropy(self.classifier(features), y), penalty)


class DRM_MIRO(_WithPenalty, DRM):
    """DRM with MIRO's penalty on the shared encoder."""

    def update(self, minibatches: Minibatches, unlabeled: Unlabeled = None) -> Metrics:
        features, penalty = self.penalty(self.featurizer, pooled(minibatches)[0])
        by_domain = features.split([len(x) for x, _ in minibatches])
        metrics = self.step_on(self.objective(by_domain, minibatches)[0], penalty)
        self.selectors.show("observe", [own.detach() for own in by_domain])
        return metrics


def _one_for_each_channel(output: Tensor) -> tuple[int, ...]:
    """A ResNet's output is (samples, channels, height, width), and a ViT's (samples, tokens, channels)."""
    return (output.shape[1], 1, 1) if output.dim() == 4 else (output.shape[-1],)
