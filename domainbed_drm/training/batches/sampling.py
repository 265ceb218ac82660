"""Training batches. They are a function of the seed and the step, so a resumed run needs only its step."""

from collections.abc import Iterator, Sequence
from itertools import chain, islice, starmap

import numpy as np
import torch

from domainbed_drm.algorithms.base import Minibatches, Unlabeled
from domainbed_drm.core.errors import InputError
from domainbed_drm.core.hparams import Hparams
from domainbed_drm.core.spec.run_spec import RunSpec
from domainbed_drm.datasets.base import Batch, Domain
from domainbed_drm.training.batches.loader import Loader, Request
from domainbed_drm.training.batches.run_data import RunData
from domainbed_drm.training.batches.splits import Split

_STEPS_PER_DRAW = 100  # indices reach the device a block at a time
_MOST_VIEWS = 64
_SAMPLES_TRIED = 64  # an augmentation may leave most samples as they are


def update_arguments(
    spec: RunSpec, hparams: Hparams, data: RunData, loader: Loader, steps: range, views: int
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
    # Each split's minibatch is drawn with replacement. A held-out domain isn't augmented, so it has one view.
    counts = [views if split.part == "in" else 1 for split in splits]
    requests = [_requests(loader, split, n, balanced, spec.seed, steps) for split, n in zip(splits, sizes, strict=True)]
    in_turn = (pair for of_step in zip(*requests, strict=True) for pair in zip(of_step, counts, strict=True))
    loaded = loader.batches(chain.from_iterable(starmap(_views_of, in_turn)))
    for _ in steps:
        batches = [_stacked(list(islice(loaded, count))) for count in counts]
        unlabelled = [x for x, _ in batches[n_sources:]]
        yield batches[:n_sources], unlabelled if is_adapting else None


def whole_sources(spec: RunSpec, data: RunData, loader: Loader) -> Minibatches:
    """What `fit` gets."""
    splits = [data.split(domain, "in") for domain in spec.sources]
    return [next(loader.in_order(own.domain, own.indices, len(own), (spec.seed, own.name, "fit"))) for own in splits]


def refuse_equal_views(spec: RunSpec, hparams: Hparams, data: RunData, views: int) -> None:
    """A plugin's dataset may augment in any way, so the sources are tried."""
    if type(views) is not int or not 1 <= views <= _MOST_VIEWS:
        raise InputError(f"{spec.algorithm}.VIEWS must be a whole number from 1 to {_MOST_VIEWS}, not {views!r}")
    if views == 1:
        return
    if data.frozen:
        reason = "freeze_backbone computes a sample's features once, without augmentation"
    elif all(_is_augmented(data.domains[domain], data.split(domain, "in")) for domain in spec.sources):
        return
    elif not hparams.get("data_augmentation", True):
        reason = "data_augmentation is false"
    else:
        reason = f"{spec.info.name} isn't augmented. Use image files, or a dataset with a random transform"
    raise InputError(f"{spec.algorithm} asks for {views} views of each sample, and they would be equal: {reason}")


def _is_augmented(domain: Domain, split: Split) -> bool:
    loader = Loader([domain], torch.device("cpu"), workers=0)
    for position, sample in enumerate(np.resize(split.indices, (_SAMPLES_TRIED, 1))):
        (first, _), (second, _) = loader.batches(_views_of(Request(0, loader.place(0, sample), (position,)), 2))
        if not torch.allclose(first, second, rtol=0, atol=0, equal_nan=True):
            return True
    return False


def _views_of(request: Request, count: int) -> list[Request]:
    """The same samples under other seeds. The first view is the batch of an algorithm that asks for no more."""
    return [request, *(request._replace(key=(*request.key, f"view {view}")) for view in range(1, count))]


def _stacked(views: Sequence[Batch]) -> Batch:
    if len(views) == 1:
        return views[0]
    return torch.stack([x for x, _ in views], dim=1), views[0][1]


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
