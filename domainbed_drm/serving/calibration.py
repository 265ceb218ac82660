"""Makes a model's probabilities agree with how often it is right on validation data."""

import copy
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from domainbed_drm.adapters.heads.readout import has_heads
from domainbed_drm.adapters.heads.summary import TEMPERATURES, wanted_probabilities
from domainbed_drm.algorithms.base import Trainable, as_class_logits


class Calibration(NamedTuple):
    """temperature · (logits + shift)"""

    temperature: float = 1.0
    shift: Tensor = torch.zeros(())  # for each class

    @classmethod
    def stored_in(cls, saved: Mapping[str, Any], *, is_mixed: bool) -> Self:
        """DRM's heads are less sure in a mixture than the one that a selector picks, so each has its own."""
        return cls(**saved.get("mixed_calibration" if is_mixed else "calibration", {}))

    def __call__(self, logits: Tensor) -> Tensor:
        return self.temperature * self._plus_shift(logits) if self.shift.dim() else logits

    def shifted(self, algorithm: Trainable) -> Trainable:
        """The algorithm as `target_head` reads it. That has the temperature itself, so this adds only the shift."""
        if not self.shift.dim():  # none was fitted
            return algorithm
        view: Any = copy.copy(algorithm)
        if has_heads(algorithm):
            view.head_logits = lambda x: algorithm.head_logits(x) + self.shift.to(x.device)
            view.mixture_weights = lambda batches: algorithm.mixture_weights(own - self.shift for own in batches)
        else:
            view.predict = lambda x: self._plus_shift(algorithm.predict(x))
        return view

    def _plus_shift(self, logits: Tensor) -> Tensor:
        return as_class_logits(logits[None], len(logits))[0] + self.shift.to(logits)


def fitted_calibration(logits: Tensor, labels: Tensor, known_shift: Tensor) -> Calibration:
    """First the temperature, and then a bias for each class with it: many classes' noise mustn't drown one number."""
    is_finite = logits.isfinite().all(dim=1)
    scores, y = (logits + known_shift)[is_finite].double(), labels[is_finite].long()
    wanted = wanted_probabilities(scores, y).numpy()
    values = np.append(1.0, np.zeros(scores.shape[1]))
    for with_biases in (False, True) if len(y) else ():
        values = _improved(values, scores.numpy(), wanted, with_biases)
    return Calibration(float(values[0]), known_shift + torch.from_numpy(values[1:] / values[0]).float())


def _improved(start: np.ndarray, scores: np.ndarray, wanted: np.ndarray, with_biases: bool) -> np.ndarray:
    """The temperature and then the biases, moved towards the likeliest as far as the gain is beyond chance."""
    from scipy.optimize import minimize
    from scipy.special import log_softmax

    classes = scores.shape[1]

    def loss(values: np.ndarray) -> tuple[float, np.ndarray]:
        """With a standard normal prior on the biases, since validation may lack a class."""
        temperature, biases = values[0], values[1:]
        logs = log_softmax(temperature * scores + biases, axis=1)
        errors = np.exp(logs) - wanted
        slopes = np.append((errors * scores).sum(), errors.sum(axis=0) + biases)
        return biases @ biases / 2 - (wanted * logs).sum(), slopes

    bounds = [TEMPERATURES, *[(None, None) if with_biases else (0, 0)] * classes]
    best = minimize(loss, start, jac=True, method="L-BFGS-B", bounds=bounds)
    # Chance alone gains a half for each free number, so on few samples a calibrated model mostly stays as it is.
    gain, by_chance = loss(start)[0] - best.fun, (classes if with_biases else 1) / 2
    return start + (1 - by_chance / max(gain, by_chance)) * (best.x - start)
