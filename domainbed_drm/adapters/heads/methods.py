"""`target_head`, and its four rivals."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from domainbed_drm.adapters.base import Adapter, Sources
from domainbed_drm.adapters.heads.blocks import Block, balancing_weights, joined, labelled_among
from domainbed_drm.adapters.heads.formulas import Head, fitted_samples, minimize, target_head
from domainbed_drm.adapters.heads.readout import (
    SourceSample,
    Target,
    check_readable,
    read,
    read_sources,
    read_target,
    weighed,
    with_labelled,
)
from domainbed_drm.algorithms.base import Trainable

EM_ROUNDS = 100


class HeadAdapter(Adapter):
    """Subclasses write `head`. A run calls only that for the built-in ones, which so share one pass over a split."""

    NEEDS_LINEAR_HEAD = True

    def __init__(self, model: Trainable, hparams: Mapping[str, Any]):
        super().__init__(model, hparams)
        check_readable(model)
        self.labelled: Iterable[tuple[Tensor, Tensor]] = ()

    @staticmethod
    def head(sources: SourceSample, target: Target) -> Head:
        """All the target's samples are finite, and there is at least one."""
        raise NotImplementedError

    @classmethod
    def fitted_head(cls, sources: SourceSample, target: Target) -> Head:
        blocks = [block.finite() for block in target.blocks]
        if not any(len(block.z) for block in blocks) or (cls.NEEDS_LABELS and not len(labelled_among(blocks).z)):
            return Head.of_sources(sources.summary)
        return cls.head(sources, target._replace(blocks=blocks))

    def observe_sources(self, sources: Sources) -> None:
        self.sources = read_sources(self.model, sources)

    def observe_labels(self, batches: Iterable[tuple[Tensor, Tensor]]) -> None:
        self.labelled = batches

    def fit(self, batches: Iterable[Tensor]) -> None:
        target = with_labelled(self.model, read_target(self.model, batches), self.labelled)
        self.weights, self.fitted = target.weights, self.fitted_head(self.sources, target)

    def predict(self, x: Tensor) -> Tensor:
        z, logits, _ = weighed(read(self.model, x), self.weights)
        return self.fitted(z, logits).to(x.device)


class TargetHead(HeadAdapter):
    """Fits a head to the clusters of the test inputs, and to a few labels if it is given any."""

    TAKES_LABELS = True

    @staticmethod
    def head(sources: SourceSample, target: Target) -> Head:
        return target_head(sources.summary, fitted_samples(target.blocks))


class LabelShift(HeadAdapter):
    """Estimates how common each class is among the test inputs, by EM, and corrects the model for that."""

    @staticmethod
    def head(sources: SourceSample, target: Target) -> Head:
        summary = sources.summary
        logits = summary.temperature * torch.cat([block.logits for block in target.blocks])
        log_ratios = torch.zeros_like(summary.frequencies)
        for _ in range(EM_ROUNDS):
            frequencies = (logits + log_ratios).softmax(dim=1).mean(dim=0).clamp_min(torch.finfo().tiny)
            log_ratios = torch.where(summary.frequencies > 0, (frequencies / summary.frequencies).log(), 0)
        return Head.of_sources(summary)._replace(bias=log_ratios)


class Recentre(HeadAdapter):
    """Moves the mean of the test inputs' features onto that of the sources."""

    @staticmethod
    def head(sources: SourceSample, target: Target) -> Head:
        # The last layer is linear, so moving the features' mean is moving the logits' mean.
        theirs = torch.stack([weighed(own, target.weights).logits.mean(dim=0) for own in sources.training])
        ours = torch.cat([block.logits for block in target.blocks]).mean(dim=0)
        bias = sources.summary.temperature * (theirs.nanmean(dim=0) - ours)
        return Head.of_sources(sources.summary)._replace(bias=bias)


class LabelsOnly(HeadAdapter):
    """A new head, fitted to the few labels of the held-out domain alone."""

    TAKES_LABELS = NEEDS_LABELS = True

    @staticmethod
    def head(sources: SourceSample, target: Target) -> Head:
        labelled = labelled_among(target.blocks)
        return _new_head(sources, labelled, torch.ones(len(labelled.z)))


class Refit(HeadAdapter):
    """A new head, fitted to the sources and to the held-out domain's few labels, which count as one more source."""

    TAKES_LABELS = NEEDS_LABELS = True

    @staticmethod
    def head(sources: SourceSample, target: Target) -> Head:
        domains = [*(weighed(own, target.weights) for own in sources.training), labelled_among(target.blocks)]
        weights = balancing_weights(domains)
        return _new_head(sources, joined(domains), weights / weights.mean())


def _new_head(sources: SourceSample, labelled: Block, weights: Tensor) -> Head:
    """A logistic regression with C = 1, on features with a mean square of 1."""
    summary, width = sources.summary, labelled.z.shape[1]
    scale = width**0.5 / summary.radius
    x = F.pad(scale * (labelled.z - summary.centre).double(), (0, 1), value=1)
    # Features are highly correlated. In the coordinates of about the loss's curvature, far fewer steps are needed.
    curvature = x.T @ (weights[:, None] * x) / 50 + torch.eye(width + 1)
    basis = torch.linalg.inv(torch.linalg.cholesky(curvature)).T
    coordinates = x.new_zeros(width + 1, len(summary.frequencies), requires_grad=True)

    def objective() -> Tensor:
        W = basis @ coordinates
        return weights.double() @ F.cross_entropy(x @ W, labelled.labels, reduction="none") + W.square().sum() / 2

    minimize(objective, [coordinates])
    W = (basis @ coordinates.detach()).float()
    return Head.of_sources(summary)._replace(temperature=0.0, on_offset=scale * W[:-1], bias=W[-1])
