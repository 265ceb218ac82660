"""Samples as a head sees them: what the last linear layer gets, the model's logits, and any labels."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

UNKNOWN = -1
_LARGEST_FEATURE = 1e12  # sums of squares must stay finite too


class Block(NamedTuple):
    """Some samples. A large target is a list of these, so that nothing copies all of it."""

    z: Tensor
    logits: Tensor  # the model's; for sources, as (samples, heads, classes)
    labels: Tensor  # UNKNOWN where there is none

    def where(self, wanted: Tensor) -> "Block":
        return self if wanted.all() else Block(*(own[wanted] for own in self))

    def finite(self) -> "Block":
        return self.where((self.z.abs() < _LARGEST_FEATURE).all(dim=1) & self.logits.isfinite().flatten(1).all(dim=1))

    def labelled(self) -> "Block":
        return self.where(self.labels != UNKNOWN)


def joined(blocks: Sequence[Block]) -> Block:
    return Block(*map(torch.cat, zip(*blocks, strict=True)))


def labelled_among(blocks: Sequence[Block]) -> Block:
    return joined([block.labelled() for block in blocks])


def thinned(blocks: Sequence[Block], most: int) -> Block:
    """At most so many samples with a label, and as many without. Their content alone chooses them, and orders them."""
    keys = torch.cat([_sort_keys(block) for block in blocks])
    order = torch.from_numpy(np.lexsort(keys.T.numpy()))
    has_label = torch.cat([block.labels != UNKNOWN for block in blocks])[order]
    chosen = torch.cat([_evenly(order[~has_label], most), _evenly(order[has_label], most)])
    is_kept = torch.zeros_like(has_label).index_fill(0, chosen, True)
    by_block = is_kept.split([len(block.z) for block in blocks])
    kept = joined([block.where(own) for block, own in zip(blocks, by_block, strict=True)])
    ranks = chosen.argsort().argsort()
    return Block(*(own[ranks] for own in kept))


def _sort_keys(block: Block) -> Tensor:
    """The last counts first. Rows of categories all have the same sum, so a weighted sum tells those apart."""
    weights = torch.rand(block.z.shape[1], generator=torch.Generator().manual_seed(0))
    return torch.stack([block.labels, (block.z * weights).sum(dim=1), block.z.sum(dim=1)], dim=1)


def _evenly(places: Tensor, most: int) -> Tensor:
    count = min(most, len(places))
    return places[torch.arange(count) * len(places) // max(1, count)]


def balancing_weights(domains: Sequence[Block]) -> Tensor:
    """A weight for each sample, with which each domain counts alike."""
    return torch.cat([torch.ones(len(own.z)) / len(own.z) for own in domains])
