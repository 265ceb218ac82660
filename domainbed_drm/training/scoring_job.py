"""One job of `sweep evaluate`: it scores saved models, trains nothing, and writes one record in a folder of its own."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Self

import numpy as np
import torch

from domainbed_drm import __version__
from domainbed_drm.adapters.base import build_adapter
from domainbed_drm.algorithms.base import Predictor, Trainable
from domainbed_drm.core.best_step import source_validation
from domainbed_drm.core.errors import InputError, abridged
from domainbed_drm.core.hparams import Hparams, declared_hparams
from domainbed_drm.core.plugins.loading import entry_digest, plugin_digests
from domainbed_drm.core.processes import StopRequest
from domainbed_drm.core.registry import ADAPTERS
from domainbed_drm.core.run_folder import RunFolder
from domainbed_drm.core.spec.scoring_spec import ScoringSpec
from domainbed_drm.core.store.records import FORMAT_VERSION, Record, append_record, outcome_of, read_records
from domainbed_drm.core.summaries import plugin_summaries
from domainbed_drm.core.variants import Family, Variant
from domainbed_drm.core.warm import keep_warm
from domainbed_drm.runtime.device import choose_device, torch_settings
from domainbed_drm.runtime.randomness import side_stream
from domainbed_drm.serving.model_file import build_algorithm, read_model_file
from domainbed_drm.training.batches.preparing import prepare_data
from domainbed_drm.training.batches.run_data import RunData, open_data, refuse_other_copy
from domainbed_drm.training.evaluation.ensembles import LogitEnsemble, restricted_members, weight_average
from domainbed_drm.training.evaluation.head_scorer import adapter_scorers
from domainbed_drm.training.evaluation.scorers import (
    AlgorithmScorer,
    ModelScorer,
    Scorer,
    variant_fields,
)
from domainbed_drm.training.evaluation.split_reader import Interrupted, SplitReader, eval_batch_size
from domainbed_drm.training.evaluation.tally import Evaluation
from domainbed_drm.training.numerics import set_precision

TOLERANCE = 0.01  # of accuracy, beside one sample; other hardware rounds differently


class Scoring:
    """Entering it loads the data and the models. It is short, so a stopped one starts again."""

    is_paused = False

    def __init__(self, spec: ScoringSpec, cores: int | None = None):
        self.spec, self.folder = spec, RunFolder(Path(spec.output_dir))
        self.device = choose_device(spec.device)
        self.cores = cores or torch.get_num_threads()

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            stack.enter_context(keep_warm())
            stack.enter_context(torch_settings(self.device))
            saved = [_read(self.spec, file) for file in self.spec.models]
            self.hparams = _hparams_of(self.spec, saved[0])
            self.data, self.loader = prepare_data(self.spec, self.hparams, self.device, self.cores)
            stack.callback(self.loader.close)
            _refuse_other_data(self.spec, saved[0], self.data)
            _refuse_leaking_ensemble(self.spec, self.hparams)
            self.first_step = saved[0]["step"]
            self.draws = sorted(own["args"]["hparams_seed"] for own in saved)
            self.models: list[Trainable] = [build_algorithm(own, self.device) for own in saved]
            for model in self.models:
                set_precision(model, self.spec.precision)
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def work(self, stop: StopRequest, at_full_size: Callable[[], None] = lambda: None) -> bool:
        """False if told to stop. The caller holds the folder's claim."""
        spec = self.spec
        self.folder.clear_failure()
        self.folder.start_anew(spec.args(), plugin_digests(spec))
        batch_size = eval_batch_size(self.models[0], self.data, self.device)
        reader = SplitReader(spec, self.data, self.loader, batch_size, spec.step, stop)
        evaluation = Evaluation(self.data.groups_digest)
        try:
            self._refuse_changed_model(reader)
            scorer = self._scorer(reader)
            for split, scores in zip(reader.validation_splits, scorer.validate(reader.validation_splits), strict=True):
                evaluation.add(split, scores)
            for split in (self.data.split(domain, "in") for domain in spec.test_envs):
                evaluation.add(split, scorer.score(split))
            scorer.finish()
        except Interrupted:
            return False
        fields = evaluation.fields | variant_fields([scorer], evaluation.fields["variants"])
        fields |= plugin_summaries(spec.algorithm, (), spec.adapters)
        append_record(self.folder.results, fields | self._facts(scorer))
        self.folder.mark_done()
        return True

    def _refuse_changed_model(self, reader: SplitReader) -> None:
        """With other code or other data, a new row would differ from the algorithm's for the wrong reason."""
        spec, hook = self.spec, self.spec.hook or ""
        reader = replace(reader, step=self.first_step)
        records = read_records(RunFolder(Path(spec.models[0]).parent).results)
        record = next((record for record in records if record["step"] == self.first_step), None)
        if record is None or (self.first_step != spec.step and not spec.ensemble):
            raise InputError(f"{spec.models[0]} is from step {self.first_step}, which doesn't fit its run's records")
        then = source_validation(record["variants"][hook] if hook else record, spec.sources)
        scored = ModelScorer(reader, Variant("model"), self.models[0]).validate(reader.validation_splits)
        now = fmean(scores.accuracies()["model"] for scores in scored)
        if abs(now - then) > TOLERANCE + 1 / min(map(len, reader.validation_splits)):
            raise InputError(
                f"{spec.models[0]} scores {now:.1%} on its validation data, where its run recorded {then:.1%}. "
                f"Has the code of {spec.algorithm} or the data changed since?"
            )

    def _scorer(self, reader: SplitReader) -> Scorer:
        spec, model = self.spec, self.models[0]
        if spec.adapters:
            names = {spec.variant or name: name for name in spec.adapters}
            (scorer,) = adapter_scorers(reader, names, model, self.hparams)
            scorer.variants = {name: replace(v, follows=spec.follows or "") for name, v in scorer.variants.items()}
            return scorer
        is_transductive = any(v.transductive for v in model.describe_variants() if not v.name)
        if spec.ensemble:
            variant = Variant(spec.variant or spec.ensemble, Family.RUNS, is_transductive, shown=True)
            return ModelScorer(reader, variant, self._ensemble(reader))
        if spec.hook:
            return ModelScorer(reader, Variant(spec.hook, Family.HOOK, is_transductive, shown=True), model)
        model.adopt_new_variants()
        reader.calibrate(model)
        return AlgorithmScorer(reader, model)

    def _ensemble(self, reader: SplitReader) -> Predictor:
        if self.spec.ensemble == "eoa":
            return LogitEnsemble(self.models)
        members = self.models
        if self.spec.ensemble == "diwa-restricted":
            members = restricted_members(members, _pooled_validation(reader))
        reader.calibrate(average := weight_average(members))
        return average

    def _facts(self, scorer: Scorer) -> Record:
        spec = self.spec
        *_, last = read_records(RunFolder(Path(spec.run_dir)).results)
        versions = {}
        for name, variant in scorer.variants.items():
            if spec.adapters:
                versions[name] = entry_digest("adapters", spec.adapters[0])
            elif variant.family == Family.SELECTOR:
                versions[name] = entry_digest("selectors", variant.settings["selector"])
        evaluation = {
            "outcome": outcome_of(last),
            "hparams": spec.hparams,
            "draws": self.draws if spec.ensemble else [],
            "versions": {name: digest[:6] for name, digest in versions.items() if digest},
        }
        return {
            "format_version": FORMAT_VERSION,
            "args": last["args"],
            "step": spec.step,
            "domains": spec.info.domains,
            "evaluation": evaluation,
            "plugins": plugin_digests(spec),
            "versions": {"domainbed_drm": __version__, "torch": str(torch.__version__)},
        }


def check_scoring(spec: ScoringSpec) -> None:
    """Raise InputError for data that is missing, a model that can't be built, or an adapter that doesn't suit it."""
    saved = _read(spec, spec.models[0])
    hparams = _hparams_of(spec, saved)
    with side_stream(spec.seed):
        _refuse_other_data(spec, saved, open_data(spec, hparams))
        _refuse_leaking_ensemble(spec, hparams)
        model = build_algorithm(saved)
        for name in spec.adapters:
            build_adapter(ADAPTERS[name], model, hparams)


def _read(spec: ScoringSpec, file: str) -> Record:
    saved = read_model_file(file)
    if spec.backbone_weights:
        saved["model_hparams"]["backbone_weights"] = spec.backbone_weights
    return saved


def _hparams_of(spec: ScoringSpec, saved: Record) -> Hparams:
    for name in set(spec.adapters) - set(saved["args"].get("adapters", ())):
        if taken := sorted(declared_hparams(ADAPTERS[name]).keys() & saved["model_hparams"].keys()):
            raise InputError(f"the adapter {name} declares {taken[0]}, which this run has already; rename it")
    return saved["model_hparams"] | dict(spec.hparams)


def _refuse_other_data(spec: ScoringSpec, saved: Record, data: RunData) -> None:
    if (sources := [spec.info.domains[domain] for domain in spec.sources]) != list(saved["sources"]):
        raise InputError(
            f"{spec.models[0]} was trained on {abridged(saved['sources'])}, but in {spec.dataset} those indices "
            f"are {abridged(sources)}. Its domains have changed, or their order has"
        )
    is_same = saved["args"].get("dataset_digest", "") == spec.info.digest and saved["classes"] == data.classes
    if not is_same:
        raise InputError(f"{spec.dataset} is no longer the data that {spec.models[0]} was trained on")
    refuse_other_copy(spec, RunFolder(Path(spec.models[0]).parent).data_of_work(), spec.models[0])


def _refuse_leaking_ensemble(spec: ScoringSpec, hparams: Hparams) -> None:
    """Where each run deals the samples to the domains anew, one's test samples are another's training samples."""

    def first_labels(seed: int) -> list[list[int]]:
        with side_stream(seed):
            domains = open_data(spec, hparams).domains
        return [domain.labels_at(np.arange(min(len(domain), 256))).tolist() for domain in domains]

    if spec.ensemble and not spec.shared_start and first_labels(0) != first_labels(1):
        raise InputError(
            f"each run deals {spec.info.name} into domains in its own way, so an ensemble's members have trained on "
            "each other's test samples. Launch the sweep with --shared_start"
        )


def _pooled_validation(reader: SplitReader) -> Callable[[Trainable], float]:
    def accuracy(model: Trainable) -> float:
        reader.calibrate(model)
        scored = ModelScorer(reader, Variant("average"), model).validate(reader.validation_splits)
        correct = sum(round(scores.accuracies()["average"] * scores.samples) for scores in scored)
        return correct / sum(scores.samples for scores in scored)

    return accuracy
