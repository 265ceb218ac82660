"""Steps that most algorithms share."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from domainbed_drm.algorithms.base import Minibatches
from domainbed_drm.runtime.averaging import batch_norms


def adam(parameters: Iterable[nn.Parameter], lr: float, weight_decay: float = 0.0, **options: Any) -> torch.optim.Adam:
    optimizer = torch.optim.Adam(parameters, lr=lr, weight_decay=weight_decay, fused=True, **options)
    optimizer.register_step_pre_hook(_align_gradients)
    return optimizer


def make_optimizer(
    parameters: Iterable[nn.Parameter], hparams: Mapping[str, Any], **adam_options: Any
) -> torch.optim.Optimizer:
    """The one that the hyperparameters `optimizer`, `lr` and `weight_decay` ask for."""
    rates = {"lr": hparams["lr"], "weight_decay": hparams["weight_decay"]}
    if hparams["optimizer"] == "sgd":
        return torch.optim.SGD(parameters, momentum=0.9, **rates)
    if hparams["optimizer"] == "adamw":
        optimizer = torch.optim.AdamW(parameters, fused=True, **rates, **adam_options)
        optimizer.register_step_pre_hook(_align_gradients)
        return optimizer
    return adam(parameters, **rates, **adam_options)


def _align_gradients(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    """The fused kernel pairs elements by address, and a gradient that was set by hand may be laid out otherwise."""
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if parameter.grad is not None and parameter.grad.stride() != parameter.stride():
                parameter.grad = torch.empty_like(parameter).copy_(parameter.grad)


def descend(optimizer: torch.optim.Optimizer, loss: Tensor) -> None:
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def pooled(minibatches: Minibatches) -> tuple[Tensor, Tensor]:
    inputs, labels = zip(*minibatches, strict=True)
    return torch.cat(inputs), torch.cat(labels)


def forward_together(network: nn.Module, minibatches: Minibatches) -> Sequence[Tensor]:
    """Each domain's outputs, from one pass in which live BatchNorm would see all domains."""
    inputs = [x for x, _ in minibatches]
    return network(torch.cat(inputs)).split([len(x) for x in inputs])


def forward_apart(network: nn.Module, minibatches: Minibatches) -> Sequence[Tensor]:
    """Each domain's outputs, with live BatchNorm seeing one domain at a time."""
    if any(norm.training for norm in batch_norms(network)):
        return [network(x) for x, _ in minibatches]
    return forward_together(network, minibatches)


def domain_losses(logits: Iterable[Tensor], minibatches: Minibatches) -> Tensor:
    """The cross-entropy on each domain."""
    return torch.stack([F.cross_entropy(z, y) for z, (_, y) in zip(logits, minibatches, strict=True)])
