"""Training batches. They are a function of the seed and the step, so a resumed run needs only its step."""

from collections.abc import Iterator, Sequence
from itertools import chain, islice
from typing import Any

import numpy as np

from domainbed_drm.randomness import side_stream
from domainbed_drm.training.loader import Batch, Loader, Request, stored_tensors
from domainbed_drm.training.splits import Split

_STEPS_PER_DRAW = 100  # indices reach the device a block at a time


def training_batches(
    loader: Loader, splits: Sequence[Split], batch_size: int, balanced: bool, seed: int, steps: range
) -> Iterator[list[Batch]]:
    """For each step, a minibatch from each split, drawn with replacement."""
    requests = [_requests(loader, split, batch_size, balanced, seed, steps) for split in splits]
    batches = loader.batches(chain.from_iterable(zip(*requests, strict=True)))
    for _ in steps:
        yield list(islice(batches, len(splits)))


def _requests(
    loader: Loader, split: Split, batch_size: int, balanced: bool, seed: int, steps: range
) -> Iterator[Request]:
    # Unlabelled samples are never balanced, since that would read their labels.
    weights = _class_weights(loader.domains[split.domain], split) if balanced and split.part == "in" else None
    block = None
    for step in steps:
        number, row = divmod(step, _STEPS_PER_DRAW)
        if block is None or row == 0:
            generator = np.random.default_rng([seed, split.domain, number])
            drawn = generator.choice(split.indices, (_STEPS_PER_DRAW, batch_size), p=weights)
            block = loader.place(split.domain, drawn)
        yield Request(split.domain, block[row], (seed, step, split.name, "train"))


def _class_weights(domain: Any, split: Split) -> np.ndarray:
    if stored := stored_tensors(domain):
        labels = stored[1].long().numpy()[split.indices]
    elif hasattr(domain, "targets"):
        labels = np.asarray(domain.targets)[split.indices]
    else:
        with side_stream(0):
            labels = np.array([int(domain[index][1]) for index in split.indices.tolist()])
    weights = 1 / np.bincount(labels)[labels]
    return weights / weights.sum()
