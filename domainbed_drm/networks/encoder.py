"""What every featurizer has in common."""

from collections.abc import Callable

import torch
from torch import Tensor, nn


class Encoder(nn.Module):
    n_outputs: int
    autocast: torch.dtype | None = None  # features leave in full precision, for heads, penalties and selectors
    compiled: Callable[["Encoder", Tensor], Tensor] | None = None  # `encode`, for the fixed shapes of training

    def encode(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def forward(self, x: Tensor) -> Tensor:
        if self.autocast is None:
            return self._features(x)
        with torch.autocast(x.device.type, self.autocast):
            return self._features(x).float()

    def _features(self, x: Tensor) -> Tensor:
        if self.compiled and self.training:
            return self.compiled(self, x).clone()  # a CUDA graph writes over its output at the next step
        return self.encode(x)


def encoders_of(algorithm: nn.Module) -> list[Encoder]:
    return [module for module in algorithm.modules() if isinstance(module, Encoder)]
