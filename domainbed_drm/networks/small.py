"""Networks that are trained from scratch."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from domainbed_drm.core.errors import InputError
from domainbed_drm.core.spec.input_kinds import IMAGES, InputShape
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


class SeriesCNN(Encoder):
    """Convolutions along time, and then the mean over it. The longer the series, the more often it is halved."""

    n_outputs = 128
    FEWEST_BLOCKS, MOST_LAST_STEPS = 3, 16

    def __init__(self, input_shape: Sequence[int]):
        super().__init__()
        if len(input_shape) != 2:
            raise InputError(f"the backbone cnn1d needs series of (channels, time), not inputs of shape {input_shape}")
        channels, steps = input_shape
        halvings = ((steps - 1) // self.MOST_LAST_STEPS).bit_length()
        widths = [32, *[64] * (max(self.FEWEST_BLOCKS, halvings + 1) - 2), self.n_outputs]
        self.layers = nn.Sequential()
        for block, (fan_in, width) in enumerate(zip([channels, *widths], widths, strict=False)):
            self.layers.extend([nn.Conv1d(fan_in, width, 7, padding=3, bias=False), nn.BatchNorm1d(width), nn.ReLU()])
            if block < halvings:
                self.layers.append(nn.MaxPool1d(2, ceil_mode=True))

    def encode(self, x: Tensor) -> Tensor:
        return self.layers(x).mean(dim=2)


class SmallMLP(Encoder):
    """Two hidden layers on a 14×14 thumbnail, or on a vector as it is. Fast enough for a sweep on a CPU."""

    n_outputs = 256
    SIDE = 14

    def __init__(self, input_shape: Sequence[int], is_linear: bool = False):
        super().__init__()
        self.reads_images = InputShape.of(input_shape).kind is IMAGES
        n_inputs = input_shape[0] * self.SIDE**2 if self.reads_images else torch.Size(input_shape).numel()
        self.layers = nn.Sequential(nn.Linear(n_inputs, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU())
        if is_linear:  # with a head, it is a logistic regression
            self.layers = self.layers[:1]

    def encode(self, x: Tensor) -> Tensor:
        if not x.is_floating_point():
            raise InputError(
                f"the MLP takes floats, and these inputs are {x.dtype}. Convert them in the dataset or, if they are "
                "ids, register a backbone that embeds them"
            )
        if self.reads_images and x.shape[2:] == (2 * self.SIDE, 2 * self.SIDE):  # several times faster than pooling
            rows = x[:, :, 0::2] + x[:, :, 1::2]
            x = (rows[..., 0::2] + rows[..., 1::2]) / 4
        elif self.reads_images and x.dim() == 4:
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
