"""A run's splits, as one evaluation reads them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import partial
from statistics import fmean
from typing import Any, TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from domainbed_drm.adapters.base import Sources
from domainbed_drm.algorithms.base import Trainable, as_class_logits, evaluating
from domainbed_drm.core.console import progress_bar
from domainbed_drm.core.processes import StopRequest
from domainbed_drm.core.seeding import seed_hash
from domainbed_drm.core.spec.run_spec import RunSpec
from domainbed_drm.datasets.base import Batch
from domainbed_drm.runtime.randomness import side_stream
from domainbed_drm.training.batches.loader import Loader
from domainbed_drm.training.batches.run_data import RunData
from domainbed_drm.training.batches.splits import Split

CALIBRATION_SAMPLES = 4096
PROBE_SAMPLES = 8
T = TypeVar("T")


class Interrupted(Exception):
    """The run was told to stop."""


class _OnDemand(Iterable[T]):
    """Batches that are loaded only when asked for, and as often."""

    def __init__(self, load: Callable[[], Iterator[T]]):
        self._load = load

    def __iter__(self) -> Iterator[T]:
        return self._load()


class Progress:
    """Shows how far the scoring of some splits is, if it takes long. A split that is read again counts once."""

    def __init__(self, splits: Iterable[Split], domains: Sequence[str]):
        self._domains = domains
        self._reached = dict.fromkeys(splits, 0)
        self._bar = progress_bar(sum(map(len, self._reached)), "sample", delay=2)

    def reach(self, split: Split, position: int) -> None:
        before = self._reached.setdefault(split, 0)
        self._bar.total = sum(map(len, self._reached))
        self._reached[split] = max(before, position)
        self._bar.set_description_str(f"Scoring {self._domains[split.domain]} ({split.part})", refresh=False)
        self._bar.update(self._reached[split] - before)

    def close(self) -> None:
        self._bar.close()


@dataclass
class SplitReader:
    spec: RunSpec
    data: RunData
    loader: Loader
    batch_size: int
    step: int
    stop: StopRequest = field(default_factory=StopRequest)
    progress: Progress | None = None
    augmented: bool = True  # DomainBed scores a source's images as it trains on them

    @property
    def training_splits(self) -> list[Split]:
        return [self.data.split(domain, "in") for domain in self.spec.sources]

    @property
    def validation_splits(self) -> list[Split]:
        return [self.data.split(domain, "out") for domain in self.spec.sources]

    def batches(self, split: Split, size: int | None = None, most: int | None = None) -> Iterator[Batch]:
        key = (self.spec.seed, self.step, split.name)
        position, size = 0, size or self.batch_size
        for batch in self.loader.in_order(split.domain, split.indices[:most], size, key, self.augmented):
            if self.stop:
                raise Interrupted
            yield batch
            position += len(batch[1])
            if self.progress:
                self.progress.reach(split, position)

    def inputs(self, split: Split, size: int | None = None, most: int | None = None) -> Iterable[Tensor]:
        return _OnDemand(lambda: (x for x, _ in self.batches(split, size, most)))

    def sources_without(self, scored: Split | None) -> Sources:
        """Where a source's training split is scored, its validation split stands in for it."""
        batches = replace(self, augmented=False, progress=None).batches
        pairs = zip(self.training_splits, self.validation_splits, strict=True)
        training = [other if own is scored else own for own, other in pairs]
        validation = [own for own in self.validation_splits if own is not scored]
        return Sources(
            training=[_OnDemand(partial(batches, split)) for split in training],
            validation=[_OnDemand(partial(batches, split)) for split in validation],
            num_classes=len(self.data.classes),
        )

    def target_labels(self, scored: Split, count: int) -> list[Batch] | None:
        """Labelled samples from the held-out domain's `out` split. None if that has too few.

        The splits that select a model get none. A trial's runs all get the same, and a larger count adds to them.
        """
        if not count or scored.domain in self.spec.sources or scored.part == "out":
            return []
        pool = self.data.split(scored.domain, "out")
        if len(pool) < count:
            return None
        stream = np.random.RandomState(seed_hash(self.spec.trial_seed, scored.domain, "target_labels"))
        drawn = Split(pool.domain, pool.part, stream.permutation(pool.indices)[:count])
        return list(replace(self, augmented=False, progress=None).batches(drawn))

    def probe(self, samples: int = PROBE_SAMPLES) -> Tensor:
        """A few validation inputs."""
        unstoppable = replace(self, stop=StopRequest())
        return next(unstoppable.batches(self.validation_splits[0], most=samples))[0]

    def own_stream(self, split: Split) -> AbstractContextManager[None]:
        return side_stream(seed_hash(self.spec.seed, self.step, split.name))

    def source_index(self, split: Split) -> int | None:
        return self.spec.sources.index(split.domain) if split.domain in self.spec.sources else None

    def calibrate(self, model: Trainable) -> None:
        sources = [self.inputs(split, most=CALIBRATION_SAMPLES) for split in self.training_splits]
        with side_stream(seed_hash(self.spec.seed, self.step, "calibrate")), evaluating(model):
            model.calibrate(sources)

    def validation_loss(self, model: Trainable) -> float:
        losses = []
        for split in self.validation_splits:
            total: Any = 0
            with self.own_stream(split), evaluating(model):
                for x, y in self.batches(split):
                    (logits,) = as_class_logits(model.predict(x)[None], len(y))
                    total += F.cross_entropy(logits, y, reduction="sum").double()
            losses.append(float(total) / len(split))
        return fmean(losses)


def eval_batch_size(model: Trainable, data: RunData, device: torch.device) -> int:
    """A GPU wants to be filled; a CPU wants activations that fit its caches."""
    if torch.Size(data.input_shape).numel() > 3 * 64 * 64:
        return model.eval_batch_size(128 if device.type == "cuda" else 16)
    return model.eval_batch_size(1024 if device.type == "cuda" or data.is_light else 64)
