"""Metrics: each turns one split's predictions into a number. See docs/metrics.md."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

ACCURACY = "accuracy"
MOST_RANKED = 2**23  # samples × classes of a split for which auroc and auprc are computed


@dataclass(frozen=True, eq=False)
class Predictions:
    """One model's, on one split. Each array has a row for each sample."""

    labels: np.ndarray
    groups: np.ndarray  # numbered from 0; the labels, unless the dataset has groups of its own
    predicted: np.ndarray
    confidence: np.ndarray  # the predicted class's probability
    log_likelihood: np.ndarray  # of the true class
    # Of all classes, if a metric needs them. Logarithms keep apart what would all round to a probability of 1.
    log_probabilities: np.ndarray | None = None

    @cached_property
    def probabilities(self) -> np.ndarray | None:
        return None if self.log_probabilities is None else np.exp(self.log_probabilities)

    @cached_property
    def ranking_areas(self) -> tuple[float, float]:
        """Under the ROC curve and under that of precision and recall, each class against the rest."""
        scores, classes = self.log_probabilities, np.flatnonzero(self.class_sizes)
        if scores is None or scores.size > MOST_RANKED or len(classes) < 2 or np.isnan(self.confidence).any():
            return np.nan, np.nan
        if scores.shape[1] == 2:
            return _areas(scores[:, 1] - scores[:, 0], self.labels == 1)
        roc, precision = np.mean([_areas(scores[:, label], self.labels == label) for label in classes], axis=0)
        return roc, precision

    @cached_property
    def correct(self) -> np.ndarray:
        return self.predicted == self.labels

    @cached_property
    def class_sizes(self) -> np.ndarray:
        return np.bincount(self.labels)

    @cached_property
    def recalls(self) -> np.ndarray:
        return self._accuracy_by(self.labels, self.class_sizes)

    @property
    def group_accuracies(self) -> np.ndarray:
        return self.recalls if self.groups is self.labels else self._accuracy_by(self.groups, np.bincount(self.groups))

    def _accuracy_by(self, groups: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        """Of each group that has a sample."""
        return np.bincount(groups, self.correct)[sizes > 0] / sizes[sizes > 0]


def _areas(scores: np.ndarray, is_positive: np.ndarray) -> tuple[float, float]:
    positives, negatives = np.sort(scores[is_positive]), np.sort(scores[~is_positive])
    below, not_above = negatives.searchsorted(positives, "left"), negatives.searchsorted(positives, "right")
    roc = (below.sum() + not_above.sum()) / (2 * len(positives) * len(negatives))
    # With each positive's score as the threshold:
    hits = len(positives) - positives.searchsorted(positives, "left")
    false_alarms = len(negatives) - below
    return roc, (hits / (hits + false_alarms)).mean()


class Metric:
    """Subclasses write `compute`."""

    HIGHER_IS_BETTER: ClassVar[bool] = True
    IS_FRACTION: ClassVar[bool] = True  # tables then show it as a percentage
    BY_WORST_DOMAIN: ClassVar[bool] = False  # selection takes the worst source domain, and not the sources' mean
    NEEDS_PROBABILITIES: ClassVar[bool] = True  # they take 4 bytes for each sample, class and variant

    def compute(self, predictions: Predictions) -> float:
        raise NotImplementedError(f"{type(self).__name__} has no compute")


class _BuiltIn(Metric):
    NEEDS_PROBABILITIES = False


class Accuracy(_BuiltIn):
    """The share of samples that are classified rightly."""

    def compute(self, predictions: Predictions) -> float:
        return int(np.count_nonzero(predictions.correct)) / len(predictions.correct)


class BalancedAccuracy(_BuiltIn):
    """The mean accuracy of the classes that occur."""

    def compute(self, predictions: Predictions) -> float:
        return predictions.recalls.mean()


class MacroF1(_BuiltIn):
    """The mean F1 of the classes that occur, as in WILDS."""

    def compute(self, predictions: Predictions) -> float:
        true = predictions.class_sizes
        predicted = np.bincount(predictions.predicted, minlength=len(true))[: len(true)]
        hits = predictions.recalls * true[true > 0]
        return (2 * hits / (true + predicted)[true > 0]).mean()


class WorstClass(_BuiltIn):
    """The lowest accuracy of a class."""

    def compute(self, predictions: Predictions) -> float:
        return predictions.recalls.min()


class WorstGroup(_BuiltIn):
    """The lowest accuracy of a group: a class within a domain, unless the dataset has groups of its own."""

    BY_WORST_DOMAIN = True

    def compute(self, predictions: Predictions) -> float:
        return predictions.group_accuracies.min()


class CalibrationError(_BuiltIn):
    """The expected calibration error: the gap between confidence and accuracy, over 15 bins of confidence."""

    HIGHER_IS_BETTER = False
    BINS = 15

    def compute(self, predictions: Predictions) -> float:
        confidence = predictions.confidence.astype(float)
        if np.isnan(confidence).any():
            return np.nan
        bins = np.minimum(confidence * self.BINS, self.BINS - 1).astype(int)
        gaps = np.bincount(bins, predictions.correct - confidence)
        return np.abs(gaps).sum() / len(confidence)


class NegativeLogLikelihood(_BuiltIn):
    """The mean of −ln p(true class), in nats."""

    HIGHER_IS_BETTER = False
    IS_FRACTION = False

    def compute(self, predictions: Predictions) -> float:
        return -predictions.log_likelihood.mean(dtype=float)


class AreaUnderRoc(_BuiltIn):
    """The chance that a sample of a class gets a higher probability of it than a sample of another class does."""

    def compute(self, predictions: Predictions) -> float:
        return predictions.ranking_areas[0]


class AveragePrecision(_BuiltIn):
    """The area under the curve of precision and recall. Of two classes, the second is the positive one."""

    def compute(self, predictions: Predictions) -> float:
        return predictions.ranking_areas[1]


@dataclass(frozen=True)
class MetricInfo:
    """What a record says of a metric, so that tables need no plugin."""

    name: str
    higher_is_better: bool = True
    is_fraction: bool = True
    by_worst_domain: bool = False
    version: str = ""  # of a plugin's code

    @classmethod
    def of(cls, name: str, metric: type[Metric], version: str = "") -> "MetricInfo":
        return cls(name, metric.HIGHER_IS_BETTER, metric.IS_FRACTION, metric.BY_WORST_DOMAIN, version)

    def stored(self) -> Mapping[str, Any]:
        """The fields that aren't at their defaults."""
        usual = vars(MetricInfo(""))
        return {key: value for key, value in vars(self).items() if value != usual[key]}
