"""Networks that are trained from scratch."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from domainbed_drm.networks.encoder import Encoder


class SmallCNN(Encoder):
    """The architecture of DomainBed's MNIST results."""

    n_outputs = 128

    def __init__(self, channels: int):
        super().__init__()
        layers = [(channels, 64, 1), (64, 128, 2), (128, 128, 1), (128, 128, 1)]
        self.convolutions = nn.ModuleList(nn.Conv2d(i, o, 3, stride, padding=1) for i, o, stride in layers)
        self.norms = nn.ModuleList(nn.GroupNorm(8, width) for _, width, _ in layers)

    def encode(self, x: Tensor) -> Tensor:
        x = x.to(memory_format=torch.channels_last)
        for convolution, norm in zip(self.convolutions, self.norms, strict=True):
            x = norm(convolution(x).relu_())
        return x.mean(dim=(2, 3))


class SmallMLP(Encoder):
    """Two hidden layers on a 14×14 thumbnail, or on a vector as it is. Fast enough for a sweep on a CPU."""

    n_outputs = 256
    SIDE = 14

    def __init__(self, input_shape: Sequence[int]):
        super().__init__()
        n_inputs = input_shape[0] * self.SIDE**2 if len(input_shape) == 3 else torch.Size(input_shape).numel()
        self.layers = nn.Sequential(nn.Linear(n_inputs, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU())

    def encode(self, x: Tensor) -> Tensor:
        if x.shape[2:] == (2 * self.SIDE, 2 * self.SIDE):  # on a CPU, several times faster than pooling
            rows = x[:, :, 0::2] + x[:, :, 1::2]
            x = (rows[..., 0::2] + rows[..., 1::2]) / 4
        elif x.dim() == 4:
            x = F.adaptive_avg_pool2d(x, self.SIDE)
        return self.layers(x.flatten(1))


class MLP(nn.Sequential):
    """`mlp_depth` linear layers, `mlp_width` wide, with `mlp_dropout` between them."""

    def __init__(self, n_inputs: int, n_outputs: int, hparams: Mapping[str, Any]):
        width = hparams["mlp_width"]
        hidden: list[nn.Module] = []
        for fan_in in [n_inputs] + [width] * (hparams["mlp_depth"] - 2):
            hidden += [nn.Linear(fan_in, width), nn.Dropout(hparams["mlp_dropout"]), nn.ReLU()]
        super().__init__(*hidden, nn.Linear(width, n_outputs))
        self.n_outputs = n_outputs
