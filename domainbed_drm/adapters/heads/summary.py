"""What a model keeps of its sources, so that a target can get a head later."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from domainbed_drm.adapters.heads.blocks import Block, balancing_weights, joined

TEMPERATURES = (0.01, 100.0)
FEWEST_IN_MEAN = 3  # the mean of fewer would give a sample away


class Summary(NamedTuple):
    temperature: float  # it multiplies the logits
    separation: float
    frequencies: Tensor  # π
    centre: Tensor
    radius: float  # the root mean square of ‖z − centre‖
    class_means: Tensor  # m
    spread: float  # σ², the mean of ‖z − m‖²
    offsets: Tensor  # each source's mean of z − m
    samples: int


def summarise(training: Sequence[Block], validation: Sequence[Block]) -> Summary:
    """From a block for each source. Without validation samples, the classes count as not separate at all."""
    classes = training[0].logits.shape[-1]
    frequencies = torch.zeros(classes).index_add(0, torch.cat([own.labels for own in training]), _shares(training))
    training = _without_exposed(training)
    (z, _, y), share = joined(training), _shares(training)
    centre = share @ z
    radius = float(share @ (z - centre).square().sum(dim=1)) ** 0.5

    sums = torch.zeros(classes, z.shape[1]).index_add(0, y, share[:, None] * z)
    is_common = y.bincount(minlength=classes) >= FEWEST_IN_MEAN
    class_means = torch.where(is_common[:, None], sums / torch.zeros(classes).index_add(0, y, share)[:, None], centre)
    within = z - class_means[y]
    spread = float(share @ within.square().sum(dim=1))
    by_source = within.split([len(own.z) for own in training])
    offsets = torch.stack([own.mean(dim=0) if len(own) >= FEWEST_IN_MEAN else 0 * centre for own in by_source])

    temperature, separation = 1.0, 0.0
    if any(len(own.z) for own in validation):
        (_, logits, y), share = joined(validation), _shares(validation)
        logits = logits.mean(dim=1)
        temperature = _likeliest_temperature(logits, y, share)
        if frequencies.count_nonzero() > 1:
            error = share[logits.argmax(dim=1) != y].sum()
            separation = max(0.0, float(1 - error / (1 - frequencies.max())))
    return Summary(temperature, separation, frequencies, centre, radius or 1.0, class_means, spread, offsets, len(z))


def _without_exposed(training: Sequence[Block]) -> list[Block]:
    """A rare class or source gets no mean, but the mean of all rare ones follows from the centre and the others'."""
    sizes = [len(own.z) for own in training]
    is_kept = torch.ones(sum(sizes), dtype=torch.bool)
    for groups in (torch.repeat_interleave(torch.tensor(sizes)), torch.cat([own.labels for own in training])):
        is_rare = is_kept & (groups.bincount(is_kept.float())[groups] < FEWEST_IN_MEAN)
        if is_rare.sum() < FEWEST_IN_MEAN:
            is_kept &= ~is_rare
    return [own.where(kept) for own, kept in zip(training, is_kept.split(sizes), strict=True)]


def wanted_probabilities(logits: Tensor, labels: Tensor) -> Tensor:
    """What a temperature is fitted to. Without an error the likelihood rises for ever, so Laplace's rule adds doubt."""
    samples, classes = logits.shape
    doubt = 1 / (samples + 2) if (logits.argmax(dim=1) == labels).all() else 0
    return (1 - doubt) * F.one_hot(labels, classes).double() + doubt / classes


def _likeliest_temperature(logits: Tensor, labels: Tensor, share: Tensor) -> float:
    logits, wanted = logits.double(), wanted_probabilities(logits, labels)

    def slope(temperature: float) -> float:
        return float(share.double() @ (((temperature * logits).softmax(dim=1) - wanted) * logits).sum(dim=1))

    return root(slope, *TEMPERATURES)


def root(rising: Callable[[float], float], low: float, high: float) -> float:
    """Where a rising function of a positive number is 0, or else the nearer end."""
    for _ in range(20):
        middle = math.sqrt(low * high)
        low, high = (middle, high) if rising(middle) < 0 else (low, middle)
    return high


def _shares(sources: Sequence[Block]) -> Tensor:
    weights = balancing_weights(sources)
    return weights / weights.sum()
