"""The three things that a run scores: its algorithm, a hook's model, and an adapter."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, closing
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor

from domainbed_drm.adapters.base import Adapter
from domainbed_drm.algorithms.base import Predictor, Trainable, entropy, evaluating
from domainbed_drm.core.errors import InputError, abridged, log
from domainbed_drm.core.hparams import Hparams
from domainbed_drm.core.variants import Family, Variant
from domainbed_drm.datasets.base import Batch
from domainbed_drm.runtime.fingerprints import differences, fingerprints
from domainbed_drm.training.guard import PredictGuard
from domainbed_drm.training.kept import KeptBatches
from domainbed_drm.training.splits import Split


class SplitReader(Protocol):
    """A run's splits, at one step."""

    n_classes: int

    def batches(self, split: Split, size: int | None = None, most: int | None = None) -> Iterator[Batch]: ...

    def own_stream(self, split: Split) -> AbstractContextManager[None]: ...

    def source_index(self, split: Split) -> int | None: ...


class Inputs:
    """Batches without their labels, loaded only when asked for, and as often."""

    def __init__(self, batches: Callable[[], Iterable[Batch]]):
        self._batches = batches

    def __iter__(self) -> Iterator[Tensor]:
        return (x for x, _ in self._batches())


@dataclass
class Scores:
    """Of one split. Totals stay on the device until they are read."""

    samples: int = 0
    correct: dict[str, Any] = field(default_factory=dict)  # by variant
    sums: dict[str, Any] = field(default_factory=dict)  # of each diagnostic

    def count(self, logits: Mapping[str, Tensor], labels: Tensor) -> None:
        if not logits:
            return
        stacked = as_class_logits(torch.stack(list(logits.values())), len(labels))
        is_right = stacked.max(dim=2).indices == labels
        for name, count in zip(logits, is_right.sum(dim=1), strict=True):
            self.correct[name] = self.correct.get(name, 0) + count

    def accuracies(self) -> dict[str, float]:
        return {name: int(count) / self.samples for name, count in self.correct.items()}

    def diagnostics(self) -> dict[str, float]:
        return {name: float(total) / self.samples for name, total in self.sums.items()}


def as_class_logits(logits: Tensor, samples: int) -> Tensor:
    """Checks the shape (variants, samples, classes). One logit for two classes becomes two."""
    if logits.dim() != 3 or logits.shape[1] != samples:
        raise ValueError(f"predict must give (samples, classes), and gave {tuple(logits.shape[1:])}")
    return torch.cat([torch.zeros_like(logits), logits], dim=2) if logits.shape[2] == 1 else logits


class Scorer:
    """Lives for one evaluation."""

    same_as = ""  # the variant that the algorithm's own predict equals

    def __init__(self, reader: SplitReader, variants: Sequence[Variant]):
        self.reader, self.variants = reader, {variant.name: variant for variant in variants}

    def validate(self, splits: Sequence[Split]) -> list[Scores]:
        """Scores the sources' validation splits, which come before all others."""
        return [self.score(split) for split in splits]

    def score(self, split: Split) -> Scores:
        raise NotImplementedError

    def finish(self) -> None:
        """Raise InputError if the scores can't be trusted."""

    def _score_with(self, predictor: Predictor, batches: Iterable[Batch]) -> Scores:
        scores, (name,) = Scores(), self.variants
        is_finite: Any = True
        for x, y in batches:
            logits, wanted = predictor.predict(x), (len(y), self.reader.n_classes)
            found = tuple(logits.shape) if isinstance(logits, Tensor) else logits
            if found != wanted and (found, wanted[1]) != ((len(y), 1), 2):
                raise InputError(f"predict of {name} must give logits of the shape {wanted}, and gave {found}")
            scores.count({name: logits}, y)
            scores.samples += len(y)
            is_finite = logits.isfinite().all() & is_finite
        if not is_finite:
            log.warning("some logits of %s aren't finite, so its accuracy there means nothing", name)
        return scores


class ModelScorer(Scorer):
    def __init__(self, reader: SplitReader, variant: Variant, model: Predictor, probe: Tensor):
        super().__init__(reader, [variant])
        self.model = model
        self._guard = PredictGuard(model, model.predict, probe)

    def score(self, split: Split) -> Scores:
        with self.reader.own_stream(split), evaluating(self.model):
            return self._score_with(self.model, self.reader.batches(split))

    def finish(self) -> None:
        self._guard.check()


class AdapterScorer(Scorer):
    def __init__(self, reader: SplitReader, name: str, cls: type[Adapter], algorithm: Trainable, hparams: Hparams):
        super().__init__(reader, [Variant(name, Family.ADAPTER, transductive=True, shown=True)])
        self.cls, self.algorithm, self.hparams = cls, algorithm, hparams

    def validate(self, splits: Sequence[Split]) -> list[Scores]:
        self._before = fingerprints(self.algorithm)  # not earlier: the algorithm may have observed the validation data
        return super().validate(splits)

    def score(self, split: Split) -> Scores:
        batches = partial(self.reader.batches, split, self.cls.BATCH_SIZE)
        with self.reader.own_stream(split), torch.no_grad():
            adapter = fitted_adapter(self.cls, self.algorithm, self.hparams, Inputs(batches))
            return self._score_with(adapter, batches())

    def finish(self) -> None:
        if changed := differences(self._before, fingerprints(self.algorithm)):
            raise InputError(
                f"the adapter {self.cls.__name__} changed the algorithm's {abridged(changed, 3)}, and not only its "
                "copy's. Does the algorithm reach its layers through a global or a class attribute?"
            )


def fitted_adapter(cls: type[Adapter], algorithm: Trainable, hparams: Hparams, inputs: Iterable[Tensor]) -> Adapter:
    model = copy.deepcopy(algorithm)
    model.eval()
    adapter = cls(model, copy.deepcopy(hparams))
    adapter.fit(inputs)
    return adapter


class AlgorithmScorer(Scorer):
    """One forward pass for each batch gives all of an algorithm's variants."""

    def __init__(self, reader: SplitReader, algorithm: Trainable, probe: Tensor, folder: Path):
        super().__init__(reader, algorithm.describe_variants())
        self.algorithm, self.folder = algorithm, folder
        self._new_guard = partial(PredictGuard, algorithm, lambda x: algorithm.infer(x).logits, probe)
        self._guard = self._new_guard()

    def validate(self, splits: Sequence[Split]) -> list[Scores]:
        with ExitStack() as files:
            kept = [files.enter_context(closing(KeptBatches(self.folder))) for _ in splits]
            passes = [self._forward(split, own) for split, own in zip(splits, kept, strict=True)]
            if any(kept):
                self._guard.check()
                with self.reader.own_stream(splits[0]), evaluating(self.algorithm):
                    self.algorithm.observe_validation(kept)
                self._guard = self._new_guard()
            for split, own, (scores, labels) in zip(splits, kept, passes, strict=True):
                self._add_whole_split(scores, split, own, labels)
        return [scores for scores, _ in passes]

    def score(self, split: Split) -> Scores:
        with closing(KeptBatches(self.folder)) as kept:
            scores, labels = self._forward(split, kept)
            self._add_whole_split(scores, split, kept, labels)
        return scores

    def finish(self) -> None:
        self._guard.check()

    def _forward(self, split: Split, kept: KeptBatches) -> tuple[Scores, list[Tensor]]:
        scores, labels = Scores(), []
        with self.reader.own_stream(split), evaluating(self.algorithm):
            for x, y in self.reader.batches(split):
                prediction = self.algorithm.infer(x)
                scores.count({"": prediction.logits} | prediction.variants, y)
                scores.samples += len(y)
                own_entropy = entropy(as_class_logits(prediction.logits[None], len(y))[0])
                for name, values in ({"entropy": own_entropy} | prediction.diagnostics).items():
                    scores.sums[name] = scores.sums.get(name, 0) + values.double().sum()
                if prediction.kept is not None and len(prediction.kept) == len(y):
                    kept.append(prediction.kept)
                    labels.append(y)
                elif prediction.kept is not None:  # as in a subclass whose infer changes the batch
                    log.warning("whole-split variants are left out, since Prediction.kept lacks a row for each sample")
                self.same_as = prediction.same_as
        return scores, labels

    def _add_whole_split(self, scores: Scores, split: Split, kept: KeptBatches, labels: Sequence[Tensor]) -> None:
        if not kept:
            return
        whole = Scores()
        with self.reader.own_stream(split), evaluating(self.algorithm):
            rule = self.algorithm.infer_split(kept, self.reader.source_index(split))
            for batch, y in zip(kept, labels, strict=True):
                whole.count(rule.variants(batch), y)
        if clashing := whole.correct.keys() & scores.correct.keys():
            raise InputError(f"infer and infer_split both give the variant {clashing.pop()!r}")
        scores.correct |= whole.correct
        scores.sums |= {name: value * scores.samples for name, value in rule.diagnostics.items()}
        for name in whole.correct:  # they are transductive, whatever the algorithm says of them
            self.variants[name] = replace(self.variants.get(name, Variant(name, shown=True)), transductive=True)
