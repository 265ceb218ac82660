"""What methods that average a model's weights share."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase


def batch_norms(model: nn.Module) -> list[_BatchNorm]:
    return [module for module in model.modules() if isinstance(module, _BatchNorm)]


def averaged_tensors(model: nn.Module) -> list[Tensor]:
    """Parameters and BatchNorm statistics. Other buffers, such as counts and queues, have no meaningful mean."""
    tensors: list[Tensor] = list(model.parameters())
    for module in model.modules():
        if isinstance(module, _NormBase):
            tensors += [buffer for buffer in (module.running_mean, module.running_var) if buffer is not None]
    return [tensor for tensor in tensors if tensor.is_floating_point()]


@torch.no_grad()
def recompute_batch_statistics(model: Any, inputs: Iterable[Tensor]) -> None:
    """For the layers that aren't frozen, as the plain mean over these batches."""
    model.train()
    momenta = {norm: norm.momentum for norm in batch_norms(model) if norm.training and norm.track_running_stats}
    for norm in momenta:
        norm.reset_running_stats()
        norm.momentum = None
    for x in inputs if momenta else ():
        model.predict(x)
    for norm, momentum in momenta.items():
        norm.momentum = momentum
