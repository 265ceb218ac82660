"""Finds a `predict` that changes its model, which would carry one split into the next, and into training."""

from collections.abc import Callable

import torch
from torch import Tensor

from domainbed_drm.algorithms.base import evaluating
from domainbed_drm.core.errors import InputError, abridged
from domainbed_drm.runtime.fingerprints import differences, fingerprints
from domainbed_drm.runtime.randomness import side_stream


class PredictGuard:
    """Takes the model's state just after it has predicted a fixed batch, now and at each check.

    So an attribute that only holds the last batch's features is alike both times, and one that gathers them isn't.
    """

    def __init__(self, model: object, predict: Callable[[Tensor], Tensor], probe: Tensor):
        self.model, self._predict, self._probe = model, predict, probe
        self._logits, self._state = self._look()

    def check(self) -> None:
        logits, state = self._look()
        changed = differences(self._state, state)
        if not changed and not torch.allclose(logits, self._logits, rtol=1e-3, atol=1e-3, equal_nan=True):
            changed = ["its later predictions"]
        if changed:
            raise InputError(
                f"predicting with {type(self.model).__name__} changed {abridged(changed, 3)}, so test data would reach "
                "training and the other splits. Write a test-time method as an adapter (@register_adapter, "
                "--adapters), which gets a fresh copy of the model for each split"
            )

    def _look(self) -> tuple[Tensor, dict[str, int]]:
        with side_stream(0), evaluating(self.model):
            logits = self._predict(self._probe.clone()).clone()
        return logits, fingerprints(self.model)
