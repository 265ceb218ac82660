"""The three things that a run scores: its algorithm, a hook's model, and an adapter."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from domainbed_drm.adapters.base import Adapter, fitted_adapter, settings_to_try
from domainbed_drm.algorithms.base import Predictor, Trainable, as_class_logits, entropy, evaluating
from domainbed_drm.core.errors import InputError, abridged, log
from domainbed_drm.core.hparams import Hparams
from domainbed_drm.core.plugins.loading import plugin_digests
from domainbed_drm.core.spec.run_spec import RunSpec
from domainbed_drm.core.store.records import Record
from domainbed_drm.core.variants import Variant, adapter_rows
from domainbed_drm.datasets.base import Batch
from domainbed_drm.runtime.fingerprints import differences, fingerprints
from domainbed_drm.runtime.kept_batches import KeptBatches
from domainbed_drm.training.batches.splits import Split
from domainbed_drm.training.evaluation.predict_guard import PredictGuard
from domainbed_drm.training.evaluation.split_reader import SplitReader
from domainbed_drm.training.evaluation.tally import Scores


def runs_foreign_code(spec: RunSpec) -> bool:
    """A plugin's, or an algorithm from a clone of DomainBed."""
    return ":" in spec.algorithm or bool(plugin_digests(spec))


class Scorer:
    """Lives for one evaluation."""

    same_as = ""  # the variant that the algorithm's own predict equals

    def __init__(self, reader: SplitReader, variants: Sequence[Variant]):
        self.reader, self.variants = reader, {variant.name: variant for variant in variants}
        self.chosen: dict[str, Hparams] = {}  # by variant: the values that validation has chosen
        # The tests hold our own methods to the rules, and the guards would take a tenth of a light job's evaluation.
        self._is_guarded = runs_foreign_code(reader.spec)
        self._guard: PredictGuard | None = None

    def validate(self, splits: Sequence[Split]) -> list[Scores]:
        """Scores the sources' validation splits, which come before all others."""
        return [self.score(split) for split in splits]

    def score(self, split: Split) -> Scores:
        raise NotImplementedError

    def finish(self) -> None:
        """Raise InputError if the scores can't be trusted."""
        if self._guard:
            self._guard.check()

    def _start_guard(self, model: object, predict: Callable[[Tensor], Tensor]) -> None:
        if self._is_guarded:
            self._guard = PredictGuard(model, predict, self.reader.probe())

    def _count(self, scores: Scores, names: Sequence[str], predictor: Predictor, batches: Iterable[Batch]) -> Scores:
        """The predictor's logits, as those of each of these variants."""
        name = names[0]
        is_finite: Any = True
        for x, y in batches:
            logits, wanted = predictor.predict(x), (len(y), len(self.reader.data.classes))
            found = tuple(logits.shape) if isinstance(logits, Tensor) else logits
            if found != wanted and (found, wanted[1]) != ((len(y), 1), 2):
                raise InputError(f"predict of {name} must give logits of the shape {wanted}, and gave {found}")
            scores.count(dict.fromkeys(names, logits.detach()), y)
            is_finite = logits.isfinite().all() & is_finite
        if not is_finite:
            log.warning("some logits of %s aren't finite, so its accuracy there means nothing", name)
        return scores


class ModelScorer(Scorer):
    def __init__(self, reader: SplitReader, variant: Variant, model: Predictor):
        super().__init__(reader, [variant])
        self.model = model
        self._start_guard(model, model.predict)

    def score(self, split: Split) -> Scores:
        with self.reader.own_stream(split), evaluating(self.model):
            return self._count(Scores(len(split)), list(self.variants), self.model, self.reader.batches(split))


class AdapterScorer(Scorer):
    def __init__(self, reader: SplitReader, name: str, cls: type[Adapter], algorithm: Trainable, hparams: Hparams):
        super().__init__(reader, adapter_rows(name, cls, reader.spec.target_labels))
        self.name, self.cls, self.algorithm, self.hparams = next(iter(self.variants)), cls, algorithm, hparams

    def validate(self, splits: Sequence[Split]) -> list[Scores]:
        self._before = self._fingerprints()  # not earlier: the algorithm may have observed the validation data
        settings = settings_to_try(self.cls, self.hparams)
        tried = [(setting, [self._score_under(setting, split) for split in splits]) for setting in settings]
        best, scores = max(tried, key=lambda pair: fmean(own.accuracies()[self.name] for own in pair[1]))
        self.chosen = dict.fromkeys(self.variants, best) if best else {}
        return scores

    def score(self, split: Split) -> Scores:
        return self._score_under(self.chosen.get(self.name, {}), split)

    def _score_under(self, setting: Hparams, split: Split) -> Scores:
        reader, size = self.reader, self.cls.BATCH_SIZE
        sources, inputs = reader.sources_without(split), reader.inputs(split, size)
        drawn = {name: reader.target_labels(split, variant.labels) for name, variant in self.variants.items()}
        fits = [([name], labelled) for name, labelled in drawn.items() if labelled]
        if without_labels := [name for name, labelled in drawn.items() if labelled == []]:
            fits.insert(0, (without_labels, []))
        scores = Scores(len(split))
        for names, labelled in fits:
            with reader.own_stream(split), torch.no_grad():
                adapter = fitted_adapter(self.cls, self.algorithm, self.hparams | setting, sources, inputs, labelled)
                self._count(scores, names, adapter, reader.batches(split, size))
        return scores

    def finish(self) -> None:
        if changed := differences(self._before, self._fingerprints()):
            raise InputError(
                f"the adapter {self.cls.__name__} changed the algorithm's {abridged(changed, 3)}, and not only its "
                "copy's. Does the algorithm reach its layers through a global or a class attribute?"
            )

    def _fingerprints(self) -> dict[str, int]:
        return fingerprints(self.algorithm) if self._is_guarded else {}


class AlgorithmScorer(Scorer):
    """One forward pass for each batch gives all of an algorithm's variants."""

    def __init__(self, reader: SplitReader, algorithm: Trainable):
        super().__init__(reader, algorithm.describe_variants())
        self.algorithm, self.folder = algorithm, Path(reader.spec.output_dir)
        self._start_guard(algorithm, self._logits)

    def validate(self, splits: Sequence[Split]) -> list[Scores]:
        with ExitStack() as files:
            kept = [files.enter_context(closing(KeptBatches(self.folder))) for _ in splits]
            passes = [self._forward(split, own) for split, own in zip(splits, kept, strict=True)]
            if any(kept):
                self.finish()
                with self.reader.own_stream(splits[0]), evaluating(self.algorithm):
                    self.algorithm.observe_validation(kept)
                self._start_guard(self.algorithm, self._logits)
            for split, own, scores in zip(splits, kept, passes, strict=True):
                self._add_whole_split(scores, split, own)
        return passes

    def score(self, split: Split) -> Scores:
        with closing(KeptBatches(self.folder)) as kept:
            scores = self._forward(split, kept)
            self._add_whole_split(scores, split, kept)
        return scores

    def _logits(self, x: Tensor) -> Tensor:
        return self.algorithm.infer(x).logits

    def _forward(self, split: Split, kept: KeptBatches) -> Scores:
        scores = Scores(len(split))
        with self.reader.own_stream(split), evaluating(self.algorithm):
            for x, y in self.reader.batches(split):
                prediction = self.algorithm.infer(x)
                scores.count({"": prediction.logits} | prediction.variants, y)
                own_entropy = entropy(as_class_logits(prediction.logits[None], len(y))[0])
                for name, values in ({"entropy": own_entropy} | prediction.diagnostics).items():
                    scores.sums[name] = scores.sums.get(name, 0) + values.double().sum()
                if prediction.kept is not None and len(prediction.kept) == len(y):
                    kept.append(prediction.kept)
                elif prediction.kept is not None:  # as in a subclass whose infer changes the batch
                    log.warning("whole-split variants are left out, since Prediction.kept lacks a row for each sample")
                self.same_as = prediction.same_as
        return scores

    def _add_whole_split(self, scores: Scores, split: Split, kept: KeptBatches) -> None:
        if sum(kept.sizes) < len(split):
            return
        earlier = scores.variants
        with self.reader.own_stream(split), evaluating(self.algorithm):
            rule = self.algorithm.infer_split(kept, self.reader.source_index(split))
            for batch, y in zip(kept, scores.labels.split(kept.sizes), strict=True):
                variants = rule.variants(batch)
                if clashing := variants.keys() & earlier:
                    raise InputError(f"infer and infer_split both give the variant {clashing.pop()!r}")
                scores.count(variants, y)
        scores.sums |= {name: value * scores.samples for name, value in rule.diagnostics.items()}
        for name in variants:  # they are transductive, whatever the algorithm says of them
            self.variants[name] = replace(self.variants.get(name, Variant(name, shown=True)), transductive=True)


def variant_fields(scorers: Sequence[Scorer], scored: Iterable[str]) -> Record:
    """What a record says of the variants that these scorers have scored."""
    names = {"", *scored}
    described = [variant for scorer in scorers for variant in scorer.variants.values()]
    fields: Record = {"variant_info": [v.stored() for v in described if v.name in names or v.picks_from]}
    if scorers[0].same_as:
        fields["predict_variant"] = scorers[0].same_as
    if chosen := {name: values for scorer in scorers for name, values in scorer.chosen.items()}:
        fields["chosen_by_validation"] = chosen
    return fields
