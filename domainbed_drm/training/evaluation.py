"""Accuracies and diagnostics."""

import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from domainbed_drm.algorithms.base import Prediction, entropy, evaluating
from domainbed_drm.processes import StopRequest
from domainbed_drm.randomness import side_stream
from domainbed_drm.records import Record
from domainbed_drm.seeding import seed_hash
from domainbed_drm.spec import RunSpec
from domainbed_drm.training.data import RunData
from domainbed_drm.training.device import wait_for
from domainbed_drm.training.loader import Batch, Loader
from domainbed_drm.training.report import source_validation
from domainbed_drm.training.splits import Split

CALIBRATION_SAMPLES = 4096


class Interrupted(Exception):
    """The run was told to stop."""


@dataclass(frozen=True)
class Scores:
    accuracy: float
    variants: dict[str, float]
    diagnostics: dict[str, float]
    same_as: str


def infer(algorithm: Any, x: Tensor) -> Prediction:
    """Works on any class with `predict`, whether or not it derives from ours."""
    return algorithm.infer(x) if hasattr(algorithm, "infer") else Prediction(algorithm.predict(x))


def score(algorithm: Any, batches: Iterable[Batch]) -> Scores:
    """One forward pass for each batch. Totals stay on the device until the end."""
    correct: Any = 0
    sums: Any = 0
    samples = 0
    for x, y in batches:
        prediction = infer(algorithm, x)
        logits = torch.stack([prediction.logits, *prediction.variants.values()])
        if logits.dim() != 3 or logits.shape[1] != len(x):
            raise ValueError(f"predict must give (samples, classes), and gave {tuple(logits.shape[1:])}")
        if logits.shape[2] == 1:  # one logit for two classes
            logits = torch.cat([torch.zeros_like(logits), logits], dim=2)
        diagnostics = {"entropy": entropy(logits[0])} | prediction.diagnostics
        correct = correct + (logits.max(dim=2).indices == y).sum(dim=1)
        sums = sums + torch.stack([values.double().sum() for values in diagnostics.values()])
        samples += len(x)
    own, *others = (count / samples for count in correct.tolist())
    means = (total / samples for total in sums.tolist())
    return Scores(
        own,
        dict(zip(prediction.variants, others, strict=True)),
        dict(zip(diagnostics, means, strict=True)),
        prediction.same_as,
    )


def inference_time(algorithm: Any, x: Tensor) -> float:
    """Seconds for each sample of `predict`: the best of up to five passes, or of those that fit in 0.1 s."""
    times: list[float] = []
    while len(times) < 5 and sum(times) < 0.1:
        wait_for(x.device)
        start = time.perf_counter()
        algorithm.predict(x)
        wait_for(x.device)
        times.append(time.perf_counter() - start)
    return min(times) / len(x)


class Evaluator:
    """Scores a run's splits. It leaves the training's random streams where they were."""

    def __init__(self, spec: RunSpec, algorithm: Any, data: RunData, loader: Loader, is_light: bool, stop: StopRequest):
        self.spec, self.algorithm, self.data, self.loader, self.stop = spec, algorithm, data, loader, stop
        proposed = _batch_size(data.input_shape, loader.device, is_light)
        self.batch_size = algorithm.eval_batch_size(proposed) if hasattr(algorithm, "eval_batch_size") else 64

    def calibrate(self, step: int) -> None:
        if not hasattr(self.algorithm, "calibrate"):
            return
        splits = [self.data.split(domain, "in") for domain in self.spec.sources]
        sources = [_Inputs(partial(self._batches, split, step, CALIBRATION_SAMPLES)) for split in splits]
        with side_stream(seed_hash(self.spec.seed, step, "calibrate")), evaluating(self.algorithm):
            self.algorithm.calibrate(sources)

    def evaluate(self, step: int, mode: str, best: dict[str, float]) -> tuple[Record, dict[str, float]]:
        """The scores' part of a record, and the source validation of each variant that beats its `best`."""
        spec = self.spec
        record: Record = {"variants": {}, "diagnostics": {}}
        for domain in spec.sources:
            self._add(record, self.data.split(domain, "out"), step)
        validation = {
            name: source_validation(of, spec.sources) for name, of in ({"": record} | record["variants"]).items()
        }
        improved = {name: value for name, value in validation.items() if value > best.get(name, -1)}

        is_last = step == spec.steps - 1
        for split in self.data.splits:
            if split.domain in spec.test_envs and split.part != "uda":
                wanted = mode != "selected" or bool(improved and split.part == "in")
            else:
                wanted = mode == "all"
            if (wanted or is_last) and f"{split.name}_acc" not in record:
                self._add(record, split, step)
        if is_last:
            record["n_parameters"] = sum(parameter.numel() for parameter in self.algorithm.parameters())
            x, _ = next(self._batches(self.data.split(spec.sources[0], "out"), step, 64))
            with side_stream(0), evaluating(self.algorithm):
                record["inference_time"] = inference_time(self.algorithm, x)
        return record, improved

    def _add(self, record: Record, split: Split, step: int) -> None:
        with side_stream(seed_hash(self.spec.seed, step, split.name)), evaluating(self.algorithm):
            scores = score(self.algorithm, self._until_stopped(self._batches(split, step)))
        record[f"{split.name}_acc"] = scores.accuracy
        for name, accuracy in scores.variants.items():
            record["variants"].setdefault(name, {})[f"{split.name}_acc"] = accuracy
        for name, mean in scores.diagnostics.items():
            record["diagnostics"].setdefault(name, {})[split.name] = mean
        if scores.same_as:
            record["predict_variant"] = scores.same_as

    def _batches(self, split: Split, step: int, most: int | None = None) -> Iterator[Batch]:
        key = (self.spec.seed, step, split.name)
        return self.loader.in_order(split.domain, split.indices[:most], self.batch_size, key)

    def _until_stopped(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        for batch in batches:
            if self.stop:
                raise Interrupted
            yield batch


class _Inputs:
    """Batches without their labels, loaded only when asked for, and as often."""

    def __init__(self, batches: Callable[[], Iterator[Batch]]):
        self._batches = batches

    def __iter__(self) -> Iterator[Tensor]:
        return (x for x, _ in self._batches())


def _batch_size(input_shape: Sequence[int], device: torch.device, is_light: bool) -> int:
    """A GPU wants to be filled; a CPU wants activations that fit its caches."""
    if math.prod(input_shape) > 3 * 64 * 64:
        return 128 if device.type == "cuda" else 16
    return 1024 if device.type == "cuda" or is_light else 64
