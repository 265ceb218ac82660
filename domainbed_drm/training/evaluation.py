"""Which splits a checkpoint scores, and the scores' part of its record."""

import math
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from domainbed_drm.algorithms.base import Predictor, Trainable, evaluating
from domainbed_drm.core.errors import InputError
from domainbed_drm.core.hparams import Hparams
from domainbed_drm.core.processes import StopRequest
from domainbed_drm.core.records import Record, accuracy_key
from domainbed_drm.core.registry import ADAPTERS
from domainbed_drm.core.seeding import seed_hash
from domainbed_drm.core.selection import is_new_best, source_validation
from domainbed_drm.core.spec import RunSpec
from domainbed_drm.core.variants import Family, Variant
from domainbed_drm.datasets.base import Batch
from domainbed_drm.networks.backbone import Backbone
from domainbed_drm.runtime.device import wait_for
from domainbed_drm.runtime.randomness import side_stream
from domainbed_drm.training.data import RunData
from domainbed_drm.training.learner import Learner
from domainbed_drm.training.loader import Loader
from domainbed_drm.training.scorers import (
    AdapterScorer,
    AlgorithmScorer,
    Inputs,
    ModelScorer,
    Scorer,
    Scores,
    as_class_logits,
)
from domainbed_drm.training.splits import Split

CALIBRATION_SAMPLES = 4096
PROBE_SAMPLES = 8


class Interrupted(Exception):
    """The run was told to stop."""


@dataclass
class Evaluation:
    fields: Record = field(default_factory=lambda: {"variants": {}, "diagnostics": {}})
    improved: dict[str, float] = field(default_factory=dict)  # the variants at their best validation so far
    recommended: list[str] = field(default_factory=list)

    def add(self, split: Split, scores: Scores) -> None:
        for variant, accuracy in scores.accuracies().items():
            self.accuracies_of(variant)[accuracy_key(split.domain, split.part)] = accuracy
        for name, mean in scores.diagnostics().items():
            self.fields["diagnostics"].setdefault(name, {})[split.name] = mean

    def accuracies_of(self, variant: str) -> dict[str, Any]:
        return self.fields["variants"].setdefault(variant, {}) if variant else self.fields


@dataclass
class _Reader:
    spec: RunSpec
    loader: Loader
    n_classes: int
    batch_size: int
    step: int
    stop: StopRequest = field(default_factory=StopRequest)

    def batches(self, split: Split, size: int | None = None, most: int | None = None) -> Iterator[Batch]:
        key = (self.spec.seed, self.step, split.name)
        for batch in self.loader.in_order(split.domain, split.indices[:most], size or self.batch_size, key):
            if self.stop:
                raise Interrupted
            yield batch

    def own_stream(self, split: Split) -> AbstractContextManager[None]:
        return side_stream(seed_hash(self.spec.seed, self.step, split.name))

    def source_index(self, split: Split) -> int | None:
        return self.spec.sources.index(split.domain) if split.domain in self.spec.sources else None


class Evaluator:
    """Scores a run's splits. It leaves the training's random streams where they were."""

    def __init__(self, spec: RunSpec, hparams: Hparams, data: RunData, loader: Loader, learner: Learner):
        self.spec, self.hparams, self.data, self.loader, self.learner = spec, hparams, data, loader, learner
        self.algorithm = learner.algorithm
        is_light = Backbone.of(hparams, data.input_shape).is_light
        self.batch_size = self.algorithm.eval_batch_size(_batch_size(data.input_shape, loader.device, is_light))
        self.validation_splits = [data.split(domain, "out") for domain in spec.sources]
        self.mode = spec.eval
        self.calibrated = False  # for an evaluation that was interrupted
        self.best_validation: dict[str, float] = {}  # by variant

    def evaluate(self, models: Sequence[tuple[str, Predictor]], stop: StopRequest) -> Evaluation:
        """Of the algorithm as it is now, of these models from hooks, and of the adapters."""
        if not self.calibrated:
            self._calibrate(self.algorithm)
            self.calibrated = True
        scorers = self._scorers(models, stop)
        evaluation = Evaluation()
        for scorer in scorers:
            self._score_with(scorer, evaluation)

        described = [variant for scorer in scorers for variant in scorer.variants.values()]
        scored = {"", *evaluation.fields["variants"]}
        evaluation.fields["variant_info"] = [v.stored() for v in described if v.name in scored or v.picks_from]
        evaluation.recommended = [variant.name for variant in described if variant.recommended]
        if scorers[0].same_as:
            evaluation.fields["predict_variant"] = scorers[0].same_as
        if self._is_last_step:
            evaluation.fields |= self._costs()
        self.best_validation |= evaluation.improved
        self.calibrated = False
        return evaluation

    def validation_loss(self) -> float:
        reader, losses = self._reader(), []
        for split in self.validation_splits:
            total: Any = 0
            with reader.own_stream(split), evaluating(self.algorithm):
                for x, y in reader.batches(split):
                    (logits,) = as_class_logits(self.algorithm.predict(x)[None], len(y))
                    total += F.cross_entropy(logits, y, reduction="sum").double()
            losses.append(float(total) / len(split))
        return fmean(losses)

    def state_dict(self) -> dict[str, Any]:
        return {"mode": self.mode, "calibrated": self.calibrated, "best_validation": self.best_validation}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        vars(self).update(state)

    @property
    def _is_last_step(self) -> bool:
        return self.learner.steps_done == self.spec.steps

    def _reader(self) -> _Reader:
        return _Reader(self.spec, self.loader, len(self.data.classes), self.batch_size, self.learner.steps_done - 1)

    def _calibrate(self, model: Trainable) -> None:
        reader = self._reader()
        splits = [self.data.split(domain, "in") for domain in self.spec.sources]
        sources = [Inputs(partial(reader.batches, split, most=CALIBRATION_SAMPLES)) for split in splits]
        with side_stream(seed_hash(self.spec.seed, reader.step, "calibrate")), evaluating(model):
            model.calibrate(sources)

    def _scorers(self, models: Sequence[tuple[str, Predictor]], stop: StopRequest) -> list[Scorer]:
        probe, _ = next(self._reader().batches(self.validation_splits[0], most=PROBE_SAMPLES))
        reader = replace(self._reader(), stop=stop)
        scorers: list[Scorer] = [AlgorithmScorer(reader, self.algorithm, probe, Path(self.spec.output_dir))]
        # A copy of a transductive algorithm is transductive too.
        own = scorers[0].variants.get("", Variant(""))
        for name, model in models:
            if not isinstance(name, str) or not re.fullmatch(r"\w[\w.-]*", name):
                raise InputError(f"a hook's model needs a name of letters, digits, _, . and -; got {name!r}")
            if isinstance(model, Trainable) and model is not self.algorithm:
                self._calibrate(model)
            variant = replace(own, name=name, family=Family.HOOK, shown=True)
            scorers.append(ModelScorer(reader, variant, model, probe))
        for name in self.spec.adapters:
            scorers.append(AdapterScorer(reader, name, ADAPTERS[name], self.algorithm, self.hparams))
        return scorers

    def _score_with(self, scorer: Scorer, evaluation: Evaluation) -> None:
        validated = scorer.validate(self.validation_splits)
        names = list(validated[0].correct)
        if taken := [name for name in names if name in evaluation.fields["variants"]]:
            raise InputError(f"two of this run's variants are named {taken[0]!r}; rename the hook's or the adapter's")
        for split, scores in zip(self.validation_splits, validated, strict=True):
            evaluation.add(split, scores)

        validation = {name: source_validation(evaluation.accuracies_of(name), self.spec.sources) for name in names}
        improved = {name: v for name, v in validation.items() if is_new_best(v, self.best_validation.get(name))}
        evaluation.improved |= improved
        for split in self.data.splits:
            if split not in self.validation_splits and self._is_wanted(split, bool(improved)):
                evaluation.add(split, scorer.score(split))
        scorer.finish()

    def _is_wanted(self, split: Split, has_improved: bool) -> bool:
        if self._is_last_step or self.mode == "all":
            return True
        if split.domain not in self.spec.test_envs or split.part == "uda":
            return False
        return self.mode == "needed" or (has_improved and split.part == "in")

    def _costs(self) -> Record:
        x, _ = next(self._reader().batches(self.validation_splits[0], most=64))
        with side_stream(0), evaluating(self.algorithm):
            seconds = inference_time(self.algorithm, x)
        return {"n_parameters": sum(p.numel() for p in self.algorithm.parameters()), "inference_time": seconds}


def inference_time(algorithm: Predictor, x: Tensor) -> float:
    """Seconds for each sample of `predict`: the best of up to five passes, or of those that fit in 0.1 s."""
    times: list[float] = []
    while len(times) < 5 and sum(times) < 0.1:
        wait_for(x.device)
        start = time.perf_counter()
        algorithm.predict(x)
        wait_for(x.device)
        times.append(time.perf_counter() - start)
    return min(times) / len(x)


def _batch_size(input_shape: Sequence[int], device: torch.device, is_light: bool) -> int:
    """A GPU wants to be filled; a CPU wants activations that fit its caches."""
    if math.prod(input_shape) > 3 * 64 * 64:
        return 128 if device.type == "cuda" else 16
    return 1024 if device.type == "cuda" or is_light else 64
