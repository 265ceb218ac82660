"""Modules that `take` a fitted estimator of scikit-learn, and give its logits for all of a dataset's classes.

Each has a `bias`, which is set before: 0 for the classes that the estimator has seen, and UNSEEN for the others.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from domainbed_drm.core.errors import InputError, import_extra

UNSEEN = -30.0  # a logit that is never the highest, and leaves the log-likelihood finite


def _for_each_class(scores: np.ndarray) -> np.ndarray:
    """Along the first axis. For two classes scikit-learn has one score, the difference of their logits."""
    return np.concatenate([-scores / 2, scores / 2]) if len(scores) == 1 else scores


class LinearHead(nn.Linear):
    def reset_parameters(self) -> None:
        for parameter in self.parameters():
            nn.init.zeros_(parameter)

    def take(self, fitted: Any) -> None:
        for ours, theirs in ((self.weight, fitted.coef_), (self.bias, fitted.intercept_)):
            ours[fitted.classes_] = torch.from_numpy(_for_each_class(theirs)).to(ours)


class TreesHead(nn.Module):
    """The trees of a HistGradientBoostingClassifier, as one table of nodes in which a leaf leads to itself."""

    roots: Tensor  # (rounds, trees in a round)
    scored: Tensor  # the class that each tree of a round adds to
    columns: Tensor
    thresholds: Tensor
    successors: Tensor  # for a value up to the threshold, above it, and missing
    values: Tensor

    def __init__(self, num_classes: int):
        super().__init__()
        self.bias = nn.Parameter(torch.zeros(num_classes))
        self.depth = 0
        for name in ("roots", "scored", "columns", "thresholds", "successors", "values"):
            self.register_buffer(name, torch.zeros(0))

    def take(self, fitted: Any) -> None:
        # scikit-learn has no public way to its trees. A test compares our probabilities with its own.
        trees = [tree.nodes for of_round in fitted._predictors for tree in of_round]
        nodes, sizes = np.concatenate(trees), [len(tree) for tree in trees]
        roots = np.cumsum([0, *sizes[:-1]])
        missing = np.where(nodes["missing_go_to_left"], nodes["left"], nodes["right"])
        successors = np.stack([nodes["left"], nodes["right"], missing], axis=1) + roots.repeat(sizes)[:, None]
        leaves = np.flatnonzero(nodes["is_leaf"])
        successors[leaves] = leaves[:, None]
        scored = fitted.classes_[-fitted.n_trees_per_iteration_ :]  # of two classes, only the second has trees
        arrays = {
            "roots": roots.reshape(-1, len(scored)),
            "scored": scored,
            "columns": nodes["feature_idx"],
            "thresholds": nodes["num_threshold"],
            "successors": successors,
            "values": nodes["value"],
        }
        for name, array in arrays.items():
            setattr(self, name, torch.from_numpy(array.copy()).to(self.bias.device))
        self.bias[self.scored] = torch.from_numpy(fitted._baseline_prediction[0]).to(self.bias)
        self.depth = int(nodes["depth"].max())

    def forward(self, features: Tensor) -> Tensor:
        logits = self.bias.expand(features.shape[0], -1)
        if not len(self.roots):
            return logits
        nodes = self.roots.flatten().expand(features.shape[0], -1)
        for _ in range(self.depth):
            asked = features.gather(1, self.columns[nodes])
            nodes = self.successors[nodes, (asked > self.thresholds[nodes]) + 2 * asked.isnan()]
        sums = self.values[nodes].unflatten(1, self.roots.shape).sum(dim=1)
        adds_to = self.scored[:, None] == torch.arange(len(self.bias), device=sums.device)
        return logits + (sums @ adds_to.to(sums)).to(logits)  # index_add gives wrong numbers once it is in ONNX

    def get_extra_state(self) -> Tensor:
        return torch.tensor(self.depth)

    def set_extra_state(self, state: Tensor) -> None:
        self.depth = int(state)


class StoredEstimator(nn.Module):
    """Any estimator. skops stores it without pickle, and builds only the types that it or `trusted` allows."""

    def __init__(self, num_classes: int, trusted: Sequence[str]):
        super().__init__()
        import_extra("skops.io", "skops")
        self.bias = nn.Parameter(torch.zeros(num_classes))
        self.trusted = list(trusted)
        self.fitted: Any = None

    def take(self, fitted: Any) -> None:
        self.fitted = fitted
        self.set_extra_state(self.get_extra_state())  # so that what is scored is what a model file will give

    def forward(self, features: Tensor) -> Tensor:
        logits = self.bias.expand(len(features), -1)
        if self.fitted is None:
            return logits
        rows = features.detach().double().cpu().numpy()
        if hasattr(self.fitted, "predict_proba"):
            scores = torch.from_numpy(self.fitted.predict_proba(rows)).log().clamp_min(UNSEEN)
        else:
            by_class = _for_each_class(self.fitted.decision_function(rows).reshape(len(rows), -1).T)
            scores = torch.from_numpy(by_class.T).log_softmax(dim=1)
        return logits.index_add(1, torch.tensor(self.fitted.classes_, device=logits.device), scores.to(logits))

    def get_extra_state(self) -> Tensor:
        from skops.io import dumps

        return torch.frombuffer(bytearray(dumps(self.fitted)), dtype=torch.uint8)

    def set_extra_state(self, state: Tensor) -> None:
        from skops.io import get_untrusted_types, loads

        stored = state.numpy().tobytes()
        if others := [name for name in get_untrusted_types(data=stored) if name not in self.trusted]:
            raise InputError(
                f"the estimator holds types that skops doesn't trust. If you do, give the class TRUSTED = {others}"
            )
        self.fitted = loads(stored, trusted=self.trusted)
