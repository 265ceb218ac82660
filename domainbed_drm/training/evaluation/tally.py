"""From logits to a record's accuracies and metrics."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from domainbed_drm.algorithms.base import as_class_logits
from domainbed_drm.core.errors import InputError, describe
from domainbed_drm.core.metrics import ACCURACY, MOST_RANKED, Accuracy, Metric, MetricInfo, Predictions
from domainbed_drm.core.plugins.loading import entry_digest
from domainbed_drm.core.registry import METRICS
from domainbed_drm.core.store.records import Record, accuracy_key
from domainbed_drm.runtime.module_state import cpu_copy
from domainbed_drm.training.batches.run_data import RunData
from domainbed_drm.training.batches.splits import Split

DECIMALS = 6  # of a metric in a record; accuracies are stored in full


class _Columns:
    """Tensors whose last axis has a place for each sample of a split, and which fill up batch by batch.

    They are made whole at once: a small tensor for each batch would keep the allocator from using the batches' memory
    again, which took gigabytes at DomainNet's size.
    """

    def __init__(self, first: Sequence[Tensor], samples: int):
        self.tensors = [part.new_empty(*part.shape[:-1], samples) for part in first]
        self.filled = 0

    def append(self, parts: Sequence[Tensor]) -> None:
        end = self.filled + parts[0].shape[-1]
        for whole, part in zip(self.tensors, parts, strict=True):
            whole[..., self.filled : end] = part
        self.filled = end


class Scores:
    """Of one split. What is kept of each batch stays on the device until it is read."""

    def __init__(self, samples: int):
        self.samples = samples
        self.sums: dict[str, Any] = {}  # of each diagnostic
        # For the variants that come together: the labels, and then Predictions' further arrays by variant.
        self._columns: dict[tuple[str, ...], _Columns] = {}

    @property
    def labels(self) -> Tensor:
        return next(iter(self._columns.values())).tensors[0]

    def count(self, logits: Mapping[str, Tensor], labels: Tensor) -> None:
        if not logits:
            return
        # With the samples along the last axis, a few classes don't leave the CPU's vector units idle.
        by_class = torch.stack([own.transpose(0, -1) for own in logits.values()])
        stacked = as_class_logits(by_class.transpose(1, -1), len(labels)).transpose(1, 2).contiguous()
        highest, predicted = stacked.max(dim=1)
        below_highest = stacked.float() - highest[:, None]
        weights = below_highest.exp()
        total = weights.sum(dim=1)
        of_label = below_highest.gather(1, labels.expand(len(logits), 1, -1)).squeeze(1)
        kept = [labels, predicted, 1 / total, of_label - total.log()]
        is_ranked = self.samples * stacked.shape[1] <= MOST_RANKED
        if is_ranked or any(metric.NEEDS_PROBABILITIES for metric in METRICS.added().values()):
            others = weights.scatter_(1, predicted[:, None], 0).sum(dim=1, keepdim=True)
            kept.append((below_highest - others.log1p()).cpu())
        if tuple(logits) not in self._columns:
            self._columns[tuple(logits)] = _Columns(kept, self.samples)
        self._columns[tuple(logits)].append(kept)

    @property
    def variants(self) -> list[str]:
        return [name for names in self._columns for name in names]

    def predictions(self, groups: np.ndarray | None = None) -> Iterator[tuple[str, Predictions]]:
        for names, columns in self._columns.items():
            if columns.filled != self.samples:
                raise InputError("an algorithm must give the same variants for every batch of a split")
            labels, *arrays = (tensor.cpu().numpy() for tensor in columns.tensors)
            for name, *own in zip(names, *arrays, strict=True):
                yield name, Predictions(labels, labels if groups is None else groups, *(array.T for array in own))

    def accuracies(self) -> dict[str, float]:
        return {name: Accuracy().compute(predictions) for name, predictions in self.predictions()}

    def diagnostics(self) -> dict[str, float]:
        return {name: float(total) / self.samples for name, total in self.sums.items()}


class Evaluation:
    """One evaluation's part of a record."""

    def __init__(self, groups_digest: str = "") -> None:
        self._metrics: dict[str, Metric] = {name: METRICS[name]() for name in METRICS if name != ACCURACY}
        metrics: Record = {"info": [metric_info(name).stored() for name in self._metrics], "values": {}}
        metrics |= {"groups": groups_digest} if groups_digest else {}
        self.fields: Record = {"variants": {}, "diagnostics": {}, "metrics": metrics}
        self.improved: dict[str, float] = {}  # the variants at their best validation so far
        self.recommended: list[str] = []
        self.is_last = False
        self.of_earlier_steps: list[tuple[int, Split, Scores]] = []  # they belong in those steps' records
        self._labels: dict[Split, Tensor] = {}
        self._weights: dict[nn.Module, dict[str, Any]] = {}

    @classmethod
    def within(cls, record: Record) -> "Evaluation":
        """One that adds its scores to this record."""
        evaluation = cls()
        evaluation.fields = record
        return evaluation

    def weights_of(self, model: nn.Module) -> dict[str, Any]:
        """A copy on the CPU. All who keep this step's model share it, in memory and in the checkpoint."""
        if model not in self._weights:
            self._weights[model] = cpu_copy(model.state_dict())
        return self._weights[model]

    def add(self, split: Split, scores: Scores) -> None:
        if scores.variants:  # none, where a domain has too few labels for all of them
            self._labels[split] = scores.labels
        for variant, predictions in scores.predictions(split.groups):
            self.accuracies_of(variant)[accuracy_key(split.domain, split.part)] = Accuracy().compute(predictions)
            if np.isnan(predictions.confidence).any():
                self.fields.setdefault("not_finite", {}).setdefault(variant, []).append(split.name)
            values = [self._computed(name, predictions) for name in self._metrics]
            self.fields["metrics"]["values"].setdefault(variant, {})[split.name] = values
        for name, mean in scores.diagnostics().items():
            self.fields["diagnostics"].setdefault(name, {})[split.name] = mean

    def add_constant(self, training: Sequence[Split], data: RunData) -> None:
        """The scores of always predicting the classes' frequencies in training, on the splits that have been added."""
        counts = torch.ones(len(data.classes), dtype=torch.int64)  # so that no class is impossible
        for split in training:
            labels = self._labels[split].cpu() if split in self._labels else torch.tensor(data.labels(split))
            counts += labels.bincount(minlength=len(counts))
        self.fields["constant"] = {}
        for split, labels in self._labels.items():
            scores = Scores(len(labels))
            for batch in labels.cpu().split(4096):
                scores.count({"": counts.log().expand(len(batch), -1)}, batch)
            ((_, predictions),) = scores.predictions(split.groups)
            values = {name: self._computed(name, predictions) for name in self._metrics}
            self.fields["constant"][split.name] = {ACCURACY: Accuracy().compute(predictions)} | values

    def accuracies_of(self, variant: str) -> dict[str, Any]:
        return self.fields["variants"].setdefault(variant, {}) if variant else self.fields

    def _computed(self, name: str, predictions: Predictions) -> float:
        try:
            return round(float(self._metrics[name].compute(predictions)), DECIMALS)
        except Exception as error:
            raise InputError(f"the metric {name} failed: {describe(error)}") from error


def metric_info(name: str) -> MetricInfo:
    version = entry_digest("metrics", name)[:12]
    return MetricInfo.of(name, METRICS[name], version)
