"""DomainBed's augmentation on whole batches, on any device. Each image has its own parameters.

Parameters are drawn on the host, so nothing here waits for a GPU.
"""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

CROP_SCALE = (0.7, 1.0)
CROP_RATIO = (3 / 4, 4 / 3)
JITTER = 0.3
GREY_CHANCE = 0.1
BRIGHTNESS, CONTRAST, SATURATION, HUE = range(4)

_CROP_TRIES = 10
_DRAWS = {"area": _CROP_TRIES, "ratio": _CROP_TRIES, "corner": 2, "flip": 1, "jitter": 4, "order": 4, "grey": 1}
_LUMA = (0.299, 0.587, 0.114)
_PIXELS_AT_ONCE_ON_CPU = 2**18  # what stays in its caches


@dataclass(frozen=True)
class Augmentation:
    """A row for each image."""

    box: np.ndarray  # left, top, width, height, as shares of the side
    flip: np.ndarray
    jitter: np.ndarray  # three factors, and the hue's shift in turns
    order: np.ndarray  # in which the four are applied
    grey: np.ndarray

    @classmethod
    def drawn(cls, seed: int, start: int, count: int) -> "Augmentation":
        """Images `start` onwards of the seed's stream, so an image's draw doesn't depend on its batch."""
        ends = np.cumsum(list(_DRAWS.values()))
        stream = np.random.Generator(np.random.PCG64(seed).advance(start * int(ends[-1])))
        uniform = dict(zip(_DRAWS, np.split(stream.random((count, ends[-1])), ends[:-1], axis=1), strict=True))

        area = np.interp(uniform["area"], (0, 1), CROP_SCALE)
        ratio = np.exp(np.interp(uniform["ratio"], (0, 1), np.log(CROP_RATIO)))
        tries = np.sqrt(np.stack([area * ratio, area / ratio], axis=2))
        tries = np.concatenate([tries, np.ones((count, 1, 2))], axis=1)  # the whole image, if no try fits
        size = tries[np.arange(count), (tries <= 1).all(axis=2).argmax(axis=1)]
        return cls(
            box=np.concatenate([uniform["corner"] * (1 - size), size], axis=1),
            flip=uniform["flip"][:, 0] < 0.5,
            jitter=(2 * uniform["jitter"] - 1) * JITTER + [1, 1, 1, 0],
            order=uniform["order"].argsort(axis=1),
            grey=uniform["grey"][:, 0] < GREY_CHANCE,
        )

    def __getitem__(self, rows: slice) -> "Augmentation":
        return Augmentation(*(column[rows] for column in vars(self).values()))

    def apply(self, pixels: Tensor) -> Tensor:
        """From uint8 (images, 3, side, side) to floats, still from 0 to 255."""
        if pixels.device.type != "cpu":
            return self._apply(pixels)
        step = max(1, _PIXELS_AT_ONCE_ON_CPU // pixels[0, 0].numel())
        return torch.cat([self[i : i + step]._apply(pixels[i : i + step]) for i in range(0, len(pixels), step)])

    def _apply(self, pixels: Tensor) -> Tensor:
        x = self._cropped(pixels.float())
        hue_turn = (self.order == HUE).argmax(axis=1)
        blends = self.order[self.order != HUE].reshape(-1, 3)
        for turn in range(4):
            if len(rows := np.flatnonzero(hue_turn == turn)):
                chosen = _placed(rows, x.device)
                x.index_copy_(0, chosen, _hue_shifted(x.index_select(0, chosen), self.jitter[rows, HUE]))
            if turn < 3:
                _blend(x, blends[:, turn], self.jitter[np.arange(len(x)), blends[:, turn]])
        if len(rows := np.flatnonzero(self.grey)):
            chosen = _placed(rows, x.device)
            x.index_copy_(0, chosen, _luma(x.index_select(0, chosen)).expand(-1, 3, -1, -1))
        return x

    def _cropped(self, x: Tensor) -> Tensor:
        side = x.shape[-1]
        corner, size = self.box[:, :2, None], self.box[:, 2:, None]
        centres = 2 * (corner + size * (np.arange(side) + 0.5) / side) - 1
        centres[self.flip, 0] = centres[self.flip, 0, ::-1]
        across, down = _placed(centres, x.device).unbind(1)
        grid = torch.stack(torch.broadcast_tensors(across[:, None, :], down[:, :, None]), dim=3)
        return F.grid_sample(x, grid, padding_mode="border", align_corners=False)


def _placed(values: np.ndarray, device: torch.device) -> Tensor:
    tensor = torch.from_numpy(values.astype(np.float32) if values.dtype == np.float64 else values)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def _luma(x: Tensor) -> Tensor:
    return (x[:, :1] * _LUMA[0]).add_(x[:, 1:2], alpha=_LUMA[1]).add_(x[:, 2:], alpha=_LUMA[2])


def _blend(x: Tensor, kinds: np.ndarray, factors: np.ndarray) -> None:
    """Brightness blends an image with black, contrast with its mean grey, and saturation with its grey."""
    shares = np.stack([factors, (1 - factors) * (kinds == CONTRAST), (1 - factors) * (kinds == SATURATION)])
    own, of_mean, of_grey = _placed(shares, x.device)[:, :, None, None, None]
    grey = _luma(x)
    mean = grey.mean(dim=(1, 2, 3), keepdim=True)
    x.mul_(own).add_(grey.mul_(of_grey).add_(mean * of_mean)).clamp_(0, 255)


def _hue_shifted(x: Tensor, turns: np.ndarray) -> Tensor:
    """A turn of the hue keeps each pixel's smallest and largest channel values."""
    red, green, blue = x.split(1, dim=1)
    low = red.minimum(green).minimum(blue)
    chroma = red.maximum(green).maximum(blue).sub_(low)
    # The hue in sixths of a turn from red, −3 to 3, found without a branch for each sixth.
    hue = (green + blue).sub_(red).sub_(low).div_(chroma.clamp_min(1e-6)).add_(1).copysign_(green - blue)
    to_primaries = (6 * turns[:, None] - [0, 2, 4] + 3) % 6 - 3
    nearness = (hue + _placed(to_primaries, x.device)[:, :, None, None]).abs_().sub_(3).abs_()
    return nearness.sub_(1).clamp_(0, 1).mul_(chroma).add_(low)
