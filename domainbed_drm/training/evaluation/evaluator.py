"""Which splits a checkpoint scores, and the scores' part of its record."""

import math
import re
import time
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from domainbed_drm.adapters.base import Sources, build_adapter
from domainbed_drm.algorithms.base import Algorithm, Predictor, Trainable, evaluating
from domainbed_drm.core.best_step import is_new_best
from domainbed_drm.core.errors import InputError
from domainbed_drm.core.hparams import Hparams
from domainbed_drm.core.processes import StopRequest
from domainbed_drm.core.registry import ADAPTERS, LOGGING_HOOKS
from domainbed_drm.core.spec.run_spec import RunSpec
from domainbed_drm.core.store.records import Record
from domainbed_drm.core.variants import Family, Variant
from domainbed_drm.runtime.device import wait_for
from domainbed_drm.runtime.module_state import plain_numbers
from domainbed_drm.runtime.randomness import side_stream
from domainbed_drm.training.batches.loader import Loader
from domainbed_drm.training.batches.run_data import RunData
from domainbed_drm.training.batches.splits import Split
from domainbed_drm.training.evaluation.head_scorer import adapter_scorers
from domainbed_drm.training.evaluation.scorers import (
    AlgorithmScorer,
    ModelScorer,
    Scorer,
    runs_foreign_code,
    variant_fields,
)
from domainbed_drm.training.evaluation.split_reader import Progress, SplitReader, eval_batch_size
from domainbed_drm.training.evaluation.tally import Evaluation
from domainbed_drm.training.evaluation.waiting import MOST_WAITING, WaitingModel, still_best
from domainbed_drm.training.learner import Learner

_LEAST_GAIN = 1e-4  # a loss on separable data falls for ever


class Evaluator:
    """Scores a run's splits. It leaves the training's random streams where they were."""

    def __init__(self, spec: RunSpec, hparams: Hparams, data: RunData, loader: Loader, learner: Learner):
        self.spec, self.hparams, self.data, self.loader, self.learner = spec, hparams, data, loader, learner
        self.algorithm = learner.algorithm
        self.batch_size = eval_batch_size(self.algorithm, data, loader.device)
        self.validation_splits = self._reader().validation_splits
        self.mode = spec.eval
        self.calibrated = False  # for an evaluation that was interrupted
        self.best_validation: dict[str, float] = {}  # by variant
        self.last_gain = 0  # the steps done when a model that may be kept last improved
        self.waiting: list[WaitingModel] = []  # the oldest first
        with side_stream(0):
            for name in spec.adapters:  # one that has nothing to adapt says so before the first step
                build_adapter(ADAPTERS[name], self.algorithm, hparams)

    def evaluate(self, models: Sequence[tuple[str, Predictor]], stop: StopRequest) -> Evaluation:
        """Of the algorithm as it is now, of these models from hooks, and of the adapters."""
        if not self.calibrated:
            self._reader().calibrate(self.algorithm)
            self.calibrated = True
        scorers = self._scorers(models, stop)
        evaluation = Evaluation(self.data.groups_digest)
        for scorer in scorers:
            certain = [s for s in self.data.splits if s in self.validation_splits or self._is_wanted(s, False)]
            with closing(Progress(certain, self.spec.info.domains)) as scorer.reader.progress:
                self._score_with(scorer, evaluation)
        evaluation.fields |= variant_fields(scorers, evaluation.fields["variants"])
        evaluation.recommended = [v.name for scorer in scorers for v in scorer.variants.values() if v.recommended]
        waiting = self._score_due(evaluation, stop) + self._new_bests(dict(models), evaluation)
        evaluation.is_last = self.is_last_step
        if evaluation.is_last:
            evaluation.fields |= self._costs()
            evaluation.add_constant(self._reader().training_splits, self.data)
        for name in evaluation.improved.keys() & {"", *evaluation.recommended, *dict(models)}:
            if evaluation.improved[name] > self.best_validation.get(name, -math.inf) + _LEAST_GAIN:
                self.last_gain = self.learner.steps_done
        self.best_validation |= evaluation.improved
        self.calibrated, self.waiting = False, waiting
        return evaluation

    def sources(self) -> Sources:
        return self._reader().sources_without(None)

    def state_dict(self) -> dict[str, Any]:
        state = {name: getattr(self, name) for name in ("mode", "calibrated", "best_validation", "last_gain")}
        return state | {"waiting": [vars(own) for own in self.waiting]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        vars(self).update(state)
        self.waiting = [WaitingModel(**own) for own in state.get("waiting", ())]

    @property
    def is_last_step(self) -> bool:
        steps_done, selection = self.learner.steps_done, self.spec.selection
        waited = steps_done - max(self.last_gain, self._begins_at(), selection.earliest)
        if selection.patience and waited >= selection.patience:
            return True
        return steps_done >= self.spec.steps

    @property
    def _test_can_wait(self) -> bool:
        is_pause = self.spec.pauses_after(self.learner.steps_done)
        if self.mode != "selected" or self.is_last_step or is_pause:  # a paused run may never go on
            return False
        if set(self.spec.hooks) & set(LOGGING_HOOKS):  # their logs can't be amended
            return False
        return not runs_foreign_code(self.spec)  # whose models may be more than their weights

    def _begins_at(self) -> int:
        return self.algorithm.begins_at(self.hparams) if isinstance(self.algorithm, Algorithm) else 0

    def _reader(self) -> SplitReader:
        return SplitReader(self.spec, self.data, self.loader, self.batch_size, self.learner.steps_done - 1)

    def _scorers(self, models: Sequence[tuple[str, Predictor]], stop: StopRequest) -> list[Scorer]:
        reader = replace(self._reader(), stop=stop)
        scorers: list[Scorer] = [AlgorithmScorer(reader, self.algorithm)]
        # A copy of a transductive algorithm is transductive too.
        own = scorers[0].variants.get("", Variant(""))
        for name, model in models:
            if not isinstance(name, str) or not re.fullmatch(r"\w[\w.-]*", name):
                raise InputError(f"a hook's model needs a name of letters, digits, _, . and -; got {name!r}")
            if isinstance(model, Trainable) and model is not self.algorithm:
                self._reader().calibrate(model)
                if model.RECOMMENDED_VARIANTS and not self.spec.test_envs:  # a model for use must be able to adapt
                    AlgorithmScorer(reader, model).validate(self.validation_splits)
            variant = replace(own, name=name, family=Family.HOOK, shown=True, summary="")
            scorers.append(ModelScorer(reader, variant, model))
        return scorers + adapter_scorers(
            reader, {name: name for name in self.spec.adapters}, self.algorithm, self.hparams
        )

    def _score_with(self, scorer: Scorer, evaluation: Evaluation) -> None:
        validated = scorer.validate(self.validation_splits)
        names = validated[0].variants
        if taken := [name for name in names if name in evaluation.fields["variants"]]:
            raise InputError(f"two of this run's variants are named {taken[0]!r}; rename the hook's or the adapter's")
        for split, scores in zip(self.validation_splits, validated, strict=True):
            evaluation.add(split, scores)

        selection, step = self.spec.selection, scorer.reader.step
        validation = {name: selection.merit(evaluation.fields, step, name, self.spec.sources) for name in names}
        improved = {name: v for name, v in validation.items() if is_new_best(v, self.best_validation.get(name))}
        evaluation.improved |= improved
        for split in self.data.splits:
            if split not in self.validation_splits and self._is_wanted(split, bool(improved)):
                evaluation.add(split, scorer.score(split))
        scorer.finish()

    def _is_wanted(self, split: Split, has_improved: bool) -> bool:
        if self.mode == "all" or (self.mode == "needed" and self.is_last_step):
            return True
        if split.domain not in self.spec.test_envs or split.part == "uda":
            return False
        if self.mode == "needed" or self.is_last_step:
            return True
        return has_improved and split.part == "in" and not self._test_can_wait

    def _new_bests(self, of_hooks: Mapping[str, Predictor], evaluation: Evaluation) -> list[WaitingModel]:
        if not (self.spec.test_envs and self._test_can_wait):
            return []
        waiting, step = [], self.learner.steps_done - 1
        chosen = evaluation.fields.get("chosen_by_validation", {})
        for hook, model in {"": self.algorithm, **of_hooks}.items():
            variants = [name for name in evaluation.improved if (name if name in of_hooks else "") == hook]
            if variants:
                assert isinstance(model, nn.Module)
                weights = evaluation.weights_of(model)
                waiting.append(WaitingModel(step, hook, variants, weights, plain_numbers(model), chosen))
        return waiting

    def _score_due(self, evaluation: Evaluation, stop: StopRequest) -> list[WaitingModel]:
        """Scores the earlier models that can't wait any longer, and returns the others."""
        waiting = still_best(self.waiting, evaluation.improved)
        due = max(0, len(waiting) - MOST_WAITING) if self._test_can_wait else len(waiting)
        for model in waiting[:due]:
            test = self.data.split(self.spec.test_envs[0], "in")
            for scorer in model.scorers(replace(self._reader(), stop=stop), self.algorithm, self.hparams):
                with closing(Progress([test], self.spec.info.domains)) as scorer.reader.progress:
                    evaluation.of_earlier_steps.append((model.step, test, scorer.score(test)))
        return waiting[due:]

    def _costs(self) -> Record:
        x = self._reader().probe(64)
        with side_stream(0), evaluating(self.algorithm):
            seconds = inference_time(self.algorithm, x)
        if self.algorithm.FITS_ONCE:  # trees and the like have no parameters to count
            return {"inference_time": seconds}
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
