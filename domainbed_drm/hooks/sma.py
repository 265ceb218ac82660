"""The simple moving average of weights."""

import copy
from collections.abc import Mapping
from typing import Any

import torch

from domainbed_drm.algorithms.base import Predictor, Trainable, UpdateCounter
from domainbed_drm.core.hparams import Hparam, at_least
from domainbed_drm.hooks.base import Hook
from domainbed_drm.runtime.averaging import averaged_tensors
from domainbed_drm.runtime.run_view import RunView


class SimpleMovingAverage(Hook):
    """The mean of the weights and BatchNorm statistics since step `sma_start` (Arpit et al., 2022)."""

    HPARAMS = {"sma_start": Hparam(100, check=at_least(0))}

    def __init__(self, algorithm: Trainable, hparams: Mapping[str, Any]):
        super().__init__(algorithm, hparams)
        self.averaged = UpdateCounter()
        for index, tensor in enumerate(averaged_tensors(algorithm)):
            self.register_buffer(f"mean{index}", torch.zeros_like(tensor))

    @torch.no_grad()
    def after_step(self, run: RunView) -> None:
        if run.step < self.hparams["sma_start"]:
            return
        self.averaged.value += 1
        torch._foreach_lerp_(list(self.buffers()), averaged_tensors(self.algorithm), 1 / self.averaged.value)

    @torch.no_grad()
    def models(self) -> dict[str, Predictor]:
        average = copy.deepcopy(self.algorithm)
        if self.averaged.value:
            torch._foreach_copy_(averaged_tensors(average), list(self.buffers()))
        return {"sma": average}
