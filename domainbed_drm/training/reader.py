"""A run's splits, as one evaluation reads them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import Tensor

from domainbed_drm.algorithms.base import Trainable, evaluating
from domainbed_drm.core.console import progress_bar
from domainbed_drm.core.processes import StopRequest
from domainbed_drm.core.seeding import seed_hash
from domainbed_drm.core.spec import RunSpec
from domainbed_drm.datasets.base import Batch
from domainbed_drm.runtime.randomness import side_stream
from domainbed_drm.training.data import RunData
from domainbed_drm.training.loader import Loader
from domainbed_drm.training.splits import Split

CALIBRATION_SAMPLES = 4096
PROBE_SAMPLES = 8


class Interrupted(Exception):
    """The run was told to stop."""


class Inputs:
    """Batches without their labels, loaded only when asked for, and as often."""

    def __init__(self, batches: Callable[[], Iterable[Batch]]):
        self._batches = batches

    def __iter__(self) -> Iterator[Tensor]:
        return (x for x, _ in self._batches())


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

    @property
    def validation_splits(self) -> list[Split]:
        return [self.data.split(domain, "out") for domain in self.spec.sources]

    def batches(self, split: Split, size: int | None = None, most: int | None = None) -> Iterator[Batch]:
        key = (self.spec.seed, self.step, split.name)
        position = 0
        for batch in self.loader.in_order(split.domain, split.indices[:most], size or self.batch_size, key):
            if self.stop:
                raise Interrupted
            yield batch
            position += len(batch[1])
            if self.progress:
                self.progress.reach(split, position)

    def probe(self, samples: int = PROBE_SAMPLES) -> Tensor:
        """A few validation inputs."""
        unstoppable = replace(self, stop=StopRequest())
        return next(unstoppable.batches(self.validation_splits[0], most=samples))[0]

    def own_stream(self, split: Split) -> AbstractContextManager[None]:
        return side_stream(seed_hash(self.spec.seed, self.step, split.name))

    def source_index(self, split: Split) -> int | None:
        return self.spec.sources.index(split.domain) if split.domain in self.spec.sources else None

    def calibrate(self, model: Trainable) -> None:
        splits = [self.data.split(domain, "in") for domain in self.spec.sources]
        sources = [Inputs(partial(self.batches, split, most=CALIBRATION_SAMPLES)) for split in splits]
        with side_stream(seed_hash(self.spec.seed, self.step, "calibrate")), evaluating(model):
            model.calibrate(sources)


def eval_batch_size(model: Trainable, data: RunData, device: torch.device) -> int:
    """A GPU wants to be filled; a CPU wants activations that fit its caches."""
    if torch.Size(data.input_shape).numel() > 3 * 64 * 64:
        return model.eval_batch_size(128 if device.type == "cuda" else 16)
    return model.eval_batch_size(1024 if device.type == "cuda" or data.is_light else 64)
