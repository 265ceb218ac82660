"""Training batches. They are a function of the seed and the step, so a resumed run needs only its step."""

from collections.abc import Iterator, Sequence
from itertools import chain, islice

import numpy as np

from domainbed_drm.algorithms.base import Minibatches, Unlabeled
from domainbed_drm.core.hparams import Hparams
from domainbed_drm.core.spec.run_spec import RunSpec
from domainbed_drm.datasets.base import Batch, Domain
from domainbed_drm.training.batches.loader import Loader, Request
from domainbed_drm.training.batches.run_data import RunData
from domainbed_drm.training.batches.splits import Split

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
    sizes = [hparams["batch_size"]] * len(splits)
    if spec.selection.weights and spec.algorithm == "ERM":  # other methods set whole domains against each other
        sizes = [max(1, round(sum(sizes) * len(split) / sum(map(len, splits)))) for split in splits]
    for batches in training_batches(loader, splits, sizes, balanced, spec.seed, steps):
        unlabelled = [x for x, _ in batches[n_sources:]]
        yield batches[:n_sources], unlabelled if is_adapting else None


def whole_sources(spec: RunSpec, data: RunData, loader: Loader) -> Minibatches:
    """What `fit` gets."""
    splits = [data.split(domain, "in") for domain in spec.sources]
    return [next(loader.in_order(own.domain, own.indices, len(own), (spec.seed, own.name, "fit"))) for own in splits]


def training_batches(
    loader: Loader, splits: Sequence[Split], sizes: Sequence[int], balanced: bool, seed: int, steps: range
) -> Iterator[list[Batch]]:
    """For each step, a minibatch from each split, drawn with replacement."""
    requests = [_requests(loader, split, n, balanced, seed, steps) for split, n in zip(splits, sizes, strict=True)]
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
