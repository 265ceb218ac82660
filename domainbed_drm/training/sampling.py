"""Training batches. They are a function of the seed and the step, so a resumed run needs only its step."""

from collections.abc import Iterator, Sequence
from itertools import chain, islice

import numpy as np

from domainbed_drm.algorithms.base import Minibatches, Unlabeled
from domainbed_drm.core.hparams import Hparams
from domainbed_drm.core.spec import RunSpec
from domainbed_drm.datasets.base import Batch, Domain
from domainbed_drm.training.data import RunData
from domainbed_drm.training.loader import Loader, Request
from domainbed_drm.training.splits import Split

_STEPS_PER_DRAW = 100  # indices reach the device a block at a time


def update_arguments(
    spec: RunSpec, hparams: Hparams, data: RunData, loader: Loader, steps: range
) -> Iterator[tuple[Minibatches, Unlabeled]]:
    """What `update` gets at each of the steps."""
    splits = [data.split(domain, "in") for domain in spec.sources]
    n_sources, is_adapting = len(splits), spec.task == "domain_adaptation"
    if is_adapting:
        splits += [split for split in data.splits if split.part == "uda"]
    balanced = hparams.get("class_balanced", False)
    for batches in training_batches(loader, splits, hparams["batch_size"], balanced, spec.seed, steps):
        unlabelled = [x for x, _ in batches[n_sources:]]
        yield batches[:n_sources], unlabelled if is_adapting else None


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


def _class_weights(domain: Domain, split: Split) -> np.ndarray:
    labels = domain.labels_at(split.indices)
    weights = 1 / np.bincount(labels)[labels]
    return weights / weights.sum()
