"""Samples as a head sees them: what the last linear layer gets, the model's logits, and any labels."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

UNKNOWN = -1


class Block(NamedTuple):
    """Some samples. A large target is a list of these, so that nothing copies all of it."""

    z: Tensor
    logits: Tensor  # the model's; for sources, as (samples, heads, classes)
    labels: Tensor  # UNKNOWN where there is none

    def where(self, wanted: Tensor) -> "Block":
        return self if wanted.all() else Block(*(own[wanted] for own in self))

    def finite(self) -> "Block":
        return self.where(self.z.isfinite().all(dim=1) & self.logits.isfinite().flatten(1).all(dim=1))

    def labelled(self) -> "Block":
        return self.where(self.labels != UNKNOWN)


def joined(blocks: Sequence[Block]) -> Block:
    return Block(*map(torch.cat, zip(*blocks, strict=True)))


def labelled_among(blocks: Sequence[Block]) -> Block:
    return joined([block.labelled() for block in blocks])


def thinned(blocks: Sequence[Block], most: int) -> Block:
    """At most so many samples with a label, and as many without. They are chosen by content, whatever their order."""
    order = torch.cat([block.z.sum(dim=1) for block in blocks]).argsort()
    has_label = torch.cat([block.labels != UNKNOWN for block in blocks])[order]
    is_kept = torch.zeros_like(has_label)
    for places in (order[has_label], order[~has_label]):
        count = min(most, len(places))
        is_kept[places[torch.arange(count) * len(places) // max(1, count)]] = True
    by_block = is_kept.split([len(block.z) for block in blocks])
    return joined([block.where(own) for block, own in zip(blocks, by_block, strict=True)])


def balancing_weights(domains: Sequence[Block]) -> Tensor:
    """A weight for each sample, with which each domain counts alike."""
    return torch.cat([torch.ones(len(own.z)) / len(own.z) for own in domains])
