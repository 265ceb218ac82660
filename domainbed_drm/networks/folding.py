"""A faster way through a ResNet with frozen BatchNorm, on a CPU.

With fixed statistics, γ (W ∗ x − μ) / σ + β is one convolution, with the weights W γ / σ and the bias β − μ γ / σ.
Both are computed anew for each batch, so the same W, γ and β are trained and stored.
"""

import copy
from collections.abc import Callable, Iterable
from functools import partial
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_RESNETS = ("torchvision.models.resnet", "timm.models.resnet")
_THEIR_LAYERS = (*_RESNETS, "torch.nn.modules.", "timm.layers.")
_PAIRS = [("conv1", "bn1"), ("conv2", "bn2"), ("conv3", "bn3")]  # in those ResNets, each feeds the other alone
SMALLEST_SIDE = 128  # on small images, scaling the weights costs more than it saves
# Eight images of 224 pixels in float32. ResNet-50's activations then stay below the 32 MB from which glibc gives a
# block back to the kernel, and has to fault it in again at the next step.
_CHANNEL_BYTES_AT_ONCE = 8 * 224 * 224 * 4


def can_fold(network: nn.Module, x: Tensor) -> bool:
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or x.device.type != "cpu":
        return False
    is_resnet = type(network).__module__ in _RESNETS
    return is_resnet and x.shape[-1] >= SMALLEST_SIDE and all(map(_is_plain, network.modules()))


def folded_forward(network: nn.Module, x: Tensor) -> Tensor:
    dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else x.dtype
    at_once = max(1, _CHANNEL_BYTES_AT_ONCE // (x.shape[2] * x.shape[3] * dtype.itemsize))
    stand_in = _folded(network)
    return torch.cat([stand_in(part) for part in x.split(at_once)])


def _is_plain(module: nn.Module) -> bool:
    """Whether it surely treats each sample on its own, and nobody watches or changes what passes through it."""
    hooks = module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks
    if any(hooks) or "forward" in vars(module) or not type(module).__module__.startswith(_THEIR_LAYERS):
        return False
    if isinstance(module, nn.modules.batchnorm._NormBase):
        return not module.training and module.running_var is not None
    return True


def _folded(module: nn.Module) -> nn.Module:
    """A shallow copy, so that the network itself never changes."""
    if not module._modules:
        return module
    parts: dict[str, Any] = {name: own if own is None else _folded(own) for name, own in module._modules.items()}
    for first, second in _neighbours(module):
        convolution, norm = parts.get(first), parts.get(second)
        if type(convolution) is nn.Conv2d and type(norm) is nn.BatchNorm2d and _fit_together(convolution, norm):
            parts[first], parts[second] = _as_one(convolution, norm), lambda x: x
    stand_in = copy.copy(module)
    stand_in._modules = parts
    return stand_in


def _neighbours(module: nn.Module) -> Iterable[tuple[str, str]]:
    if type(module) is nn.Sequential:
        return pairwise(module._modules)
    return _PAIRS if type(module).__module__ in _RESNETS else ()


def _fit_together(convolution: nn.Conv2d, norm: nn.BatchNorm2d) -> bool:
    return convolution.bias is None and convolution.padding_mode == "zeros" and norm.affine


def _as_one(convolution: nn.Conv2d, norm: Any) -> Callable[[Tensor], Tensor]:
    scale = norm.weight * torch.rsqrt(norm.running_var + norm.eps)
    weight = convolution.weight * scale[:, None, None, None]
    layout = {name: getattr(convolution, name) for name in ("stride", "padding", "dilation", "groups")}
    return partial(F.conv2d, weight=weight, bias=norm.bias - norm.running_mean * scale, **layout)
