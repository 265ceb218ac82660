"""scikit-learn's classifiers as algorithms. The built-in ones are kept as tensors, and predict without it."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from threadpoolctl import threadpool_limits
from torch import Tensor, nn

from domainbed_drm.algorithms.base import Metrics, Minibatches
from domainbed_drm.algorithms.fit_once import FitsOnce
from domainbed_drm.algorithms.parts import pooled
from domainbed_drm.algorithms.scikit_learn_heads import UNSEEN, LinearHead, StoredEstimator, TreesHead
from domainbed_drm.core.hparams import Hparam, above, at_least

_MOST_NODES_AT_ONCE = 2**22


class ScikitLearnClassifier(FitsOnce):
    """Subclasses write `estimator`. It is fitted to the pooled sources, and saved with skops."""

    HAS_LINEAR_HEAD = False
    TRUSTED: ClassVar[Sequence[str]] = ()  # the types that a model file may hold, beyond those that skops trusts

    def __init__(self, input_shape: Sequence[int], num_classes: int, num_domains: int, hparams: Mapping[str, Any]):
        super().__init__(input_shape, num_classes, num_domains, hparams)
        self.classifier: Any = self.make_head(num_classes)

    def estimator(self) -> Any:
        """A classifier that has yet to be fitted. Without a `random_state`, it follows the run's seed."""
        raise NotImplementedError(f"{type(self).__name__} has no estimator")

    def make_head(self, num_classes: int) -> nn.Module:
        return StoredEstimator(num_classes, self.TRUSTED)

    @torch.no_grad()
    def fit(self, sources: Minibatches) -> Metrics:
        x, y = pooled(sources)
        seen = y.unique()
        self.classifier.bias.fill_(UNSEEN)
        self.classifier.bias[seen] = 0
        if len(seen) > 1:  # most estimators refuse a single class, which the bias alone predicts
            estimator = self.estimator()  # first, since the limit reaches only the libraries that are loaded
            with threadpool_limits(torch.get_num_threads()):
                self.classifier.take(estimator.fit(self.features(x).double().cpu().numpy(), y.cpu().numpy()))
        return {}

    def predict(self, x: Tensor) -> Tensor:
        return self.classifier(self.features(x))


def _class_weight(hparams: Mapping[str, Any]) -> str | None:
    return "balanced" if hparams["class_balanced"] else None


def _log_uniform(stream: np.random.RandomState, low: float, high: float) -> float:
    return 10 ** stream.uniform(np.log10(low), np.log10(high))


class LogisticRegression(ScikitLearnClassifier):
    """A linear classifier with an L2 penalty, fitted once to the pooled sources."""

    HAS_LINEAR_HEAD = True
    HPARAMS = {
        "logistic_c": Hparam(1.0, lambda r: _log_uniform(r, 1e-3, 100), check=above(0)),
        "class_balanced": Hparam(False),
    }

    def estimator(self) -> Any:
        from sklearn import linear_model

        weight = _class_weight(self.hparams)
        return linear_model.LogisticRegression(C=self.hparams["logistic_c"], class_weight=weight, max_iter=1000)

    def make_head(self, num_classes: int) -> nn.Module:
        return LinearHead(self.n_features, num_classes)


class GradientBoosting(ScikitLearnClassifier):
    """Boosted decision trees, fitted once to the pooled sources."""

    HPARAMS = {
        "boosting_rate": Hparam(0.1, lambda r: _log_uniform(r, 0.01, 0.3), check=above(0)),
        "boosting_rounds": Hparam(100, lambda r: int(_log_uniform(r, 30, 300)), check=at_least(1)),
        "boosting_leaves": Hparam(31, lambda r: int(_log_uniform(r, 2, 64)), check=at_least(2)),
        "boosting_leaf_samples": Hparam(20, lambda r: int(_log_uniform(r, 5, 50)), check=at_least(1)),
        "class_balanced": Hparam(False),
    }

    def estimator(self) -> Any:
        from sklearn.ensemble import HistGradientBoostingClassifier

        return HistGradientBoostingClassifier(
            learning_rate=self.hparams["boosting_rate"],
            max_iter=self.hparams["boosting_rounds"],
            max_leaf_nodes=self.hparams["boosting_leaves"],
            min_samples_leaf=self.hparams["boosting_leaf_samples"],
            class_weight=_class_weight(self.hparams),
            early_stopping=False,  # it would cut a validation split of its own, across subjects
        )

    def make_head(self, num_classes: int) -> nn.Module:
        return TreesHead(num_classes)

    def eval_batch_size(self, proposed: int) -> int:
        trees = self.hparams["boosting_rounds"] * len(self.classifier.bias)
        return max(1, min(proposed, _MOST_NODES_AT_ONCE // trees))
