"""Stochastic weight averaging, densely (Cha et al., 2021)."""

import copy
import math
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

import torch
from torch import Tensor, nn

from domainbed_drm.algorithms.base import Predictor, Trainable
from domainbed_drm.core.hparams import Hparam, at_least, between
from domainbed_drm.hooks.base import Hook
from domainbed_drm.runtime.averaging import recompute_batch_statistics
from domainbed_drm.runtime.run_view import RunView

STATISTICS_BATCHES = 500


def loss_valley(losses: Sequence[float], start_patience: int, end_patience: int, tolerance: float) -> range:
    """The segments to average. Whether one is among them is settled once both patiences have passed after it."""
    count = len(losses)
    start = next(j for j in range(count) if losses[j] == min(losses[j : j + start_patience]))
    threshold = (1 + tolerance) * fmean(losses[start : start + start_patience])
    end = next((j for j in range(start + 1, count) if min(losses[j : j + end_patience]) > threshold), count)
    return range(start, end)


class SWAD(Hook):
    """The mean of the weights over the stretch of training in which the validation loss is low."""

    HPARAMS = {
        "swad_frequency": Hparam(100, check=at_least(1)),
        "swad_start_patience": Hparam(3, check=between(1, 20)),
        "swad_end_patience": Hparam(6, check=between(1, 20)),
        "swad_tolerance": Hparam(0.3, check=at_least(0)),
    }
    recent: Tensor  # the latest segments' mean weights, flattened; segment j is in row j mod the number of rows
    average: Tensor  # of the segments that are known to lie in the valley

    def __init__(self, algorithm: Trainable, hparams: Mapping[str, Any]):
        super().__init__(algorithm, hparams)
        window = max(self.hparams["swad_start_patience"], self.hparams["swad_end_patience"])
        size = sum(parameter.numel() for parameter in _weights(algorithm))
        self.register_buffer("recent", torch.zeros(window, size))
        self.register_buffer("average", torch.zeros(size))
        self.losses: list[float] = []  # at the end of each segment
        self.steps_in_segment = 0
        self.has_ended = False  # the valley has, so further steps don't matter
        self.model: Trainable | None = None

    @torch.no_grad()
    def after_step(self, run: RunView) -> None:
        is_last = run.step == run.total_steps
        if not self.has_ended:
            self.steps_in_segment += 1
            segment = _like_weights(self.recent[len(self.losses) % len(self.recent)], self.algorithm)
            torch._foreach_lerp_(segment, _weights(self.algorithm), 1 / self.steps_in_segment)
            if (run.step - 1) % self.hparams["swad_frequency"] == 0 or is_last:
                self._close_segment(run.validation_loss(augmented=False), is_last)
        if is_last:
            self.model = copy.deepcopy(self.algorithm)
            torch._foreach_copy_(_weights(self.model), _like_weights(self.average, self.algorithm))
            recompute_batch_statistics(self.model, run.training_inputs(STATISTICS_BATCHES))

    def models(self) -> dict[str, Predictor]:
        """Only at the last step, since the method selects no checkpoint."""
        return {} if self.model is None else {"swad": self.model}

    def caveats(self) -> dict[str, str]:
        """The valley begins only where a whole window of losses bears it out."""
        unconverged = self.model is not None and self._valley().start + self._patience("start") > len(self.losses)
        return {"swad": "found no loss valley, and averages only its last steps"} if unconverged else {}

    def get_extra_state(self) -> dict[str, Any]:
        return {"losses": list(self.losses), "steps_in_segment": self.steps_in_segment, "has_ended": self.has_ended}

    def set_extra_state(self, state: Mapping[str, Any]) -> None:
        vars(self).update(state)

    def _close_segment(self, loss: float, is_last: bool) -> None:
        self.losses.append(loss if math.isfinite(loss) else math.inf)
        self.steps_in_segment = 0
        valley = self._valley()
        oldest = len(self.losses) - len(self.recent)  # the next segment takes its row
        for settled in range(oldest, len(self.losses) if is_last else oldest + 1):
            if settled in valley:
                self.average.lerp_(self.recent[settled % len(self.recent)], 1 / (settled - valley.start + 1))
        self.has_ended = oldest >= valley.stop

    def _valley(self) -> range:
        return loss_valley(self.losses, self._patience("start"), self._patience("end"), self.hparams["swad_tolerance"])

    def _patience(self, side: str) -> int:
        return self.hparams[f"swad_{side}_patience"]


def _weights(model: nn.Module) -> list[Tensor]:
    return [parameter for parameter in model.parameters() if parameter.dtype == torch.float32]


def _like_weights(flat: Tensor, model: nn.Module) -> list[Tensor]:
    weights = _weights(model)
    parts = flat.split([weight.numel() for weight in weights])
    return [part.view(weight.shape) for part, weight in zip(parts, weights, strict=True)]
