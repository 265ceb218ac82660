"""The jobs of `sweep evaluate`: one for each selected model and each thing that it hasn't been scored with."""

import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from domainbed_drm.core.errors import InputError, abridged, counted, log, unknown
from domainbed_drm.core.hparams import checked_value, declared_hparams, typed_value
from domainbed_drm.core.metrics import ACCURACY
from domainbed_drm.core.plugins.loading import entry_digest, has_changed_since
from domainbed_drm.core.registry import ADAPTERS, METRICS, SELECTORS, is_own_data
from domainbed_drm.core.spec.identity import describe_setting, identity_of
from domainbed_drm.core.spec.options import JSON, NAME, PATH, Affects, Several, choice, option, whole
from domainbed_drm.core.spec.run_spec import (
    LABELS_HELP,
    RUN_OPTIONS,
    check_target_labels,
    note_unsuitable_adapters,
    suitable_adapters,
)
from domainbed_drm.core.spec.scoring_spec import ENSEMBLES, ScoringSpec
from domainbed_drm.core.store.files import digest_of
from domainbed_drm.core.variants import Family, adapter_rows
from domainbed_drm.results.reading.run_scores import RunScores
from domainbed_drm.results.selection.experiments import Experiment
from domainbed_drm.results.selection.rules import RULES
from domainbed_drm.sweep.finished.moved_files import Places
from domainbed_drm.sweep.finished.saved_models import SweepModels, Winner, best_model_of, winners_of
from domainbed_drm.sweep.planning.jobs import Job

# A run's own options say which data it had. These may differ now, since they say only where and how it is read.
MACHINE_OPTIONS = ("data_dir", "cache_dir", "image_cache_gb", "device", "loader_workers", "plugin")
_FROM_THE_RUN = [
    *(name for name, declared in RUN_OPTIONS.items() if declared.affects is Affects.PLACE),
    *("steps", "holdout_fraction", "uda_holdout_fraction", "task", "precision", "shared_start"),
    "data_dir",
]


@dataclass(frozen=True, kw_only=True)
class EvaluationOptions:
    adapters: Sequence[str] = option((), Several(NAME), "test-time methods to score, such as t3a")
    target_labels: Sequence[int] = option((), Several(whole(1)), LABELS_HELP)
    hparams: Mapping[str, Any] = option({}, JSON, "adapters' hyperparameters to fix, as a JSON object")
    ensembles: Sequence[str] = option((), Several(choice(*ENSEMBLES)), "ways to take the draws of a cell together")
    selection: Sequence[str] = option(tuple(RULES), Several(choice(*RULES)), "the rules whose models are scored")
    datasets: Sequence[str] = option(
        (), Several(NAME), "only these of the sweep's; table:FILE and the like also say where one has moved to"
    )
    algorithms: Sequence[str] = option((), Several(NAME), "only these of the sweep's")
    backbone_weights: Sequence[str] = option((), Several(PATH), "where the runs' backbone_weights have moved to")
    dataset_options: Mapping[str, Any] = option({}, JSON, "a manifest's new pattern, if its images have moved")


class EvaluationPlan:
    def __init__(self, models: SweepModels, wanted: EvaluationOptions, machine: Mapping[str, Any], output_dir: Path):
        self.models, self.wanted = models, wanted
        self.machine = {name: os.path.abspath(v) if name.endswith("_dir") else v for name, v in machine.items()}
        self.output_dir = os.path.abspath(output_dir)
        self._places = Places(
            wanted.datasets, wanted.dataset_options, wanted.backbone_weights, self.machine.get("data_dir")
        )
        check_target_labels(wanted.adapters, wanted.target_labels)
        self._fixed = _fixed_by_adapter(wanted)
        self._not_kept: dict[str, set[object]] = {rule: set() for rule in wanted.selection}
        self.experiment_of: dict[str, Experiment] = {}  # by job id
        self._selected = Counter[str]()
        self._kept: dict[str, set[object]] = {rule: set() for rule in wanted.selection}

    def jobs(self) -> list[Job]:
        """Warns of each rule that selects models which weren't kept."""
        found = {}
        for experiment in self._experiments():
            for job in self._jobs_of(experiment):
                found[job.id], self.experiment_of[job.id] = job, experiment
        reasons = [self._shortfall(rule) for rule in self._not_kept if self._not_kept[rule]]
        if reasons and not found:
            raise InputError(f"nothing can be scored. {' '.join(reasons)}")
        if not found and (self.wanted.adapters or self.wanted.ensembles) and not any(self._selected.values()):
            raise InputError(f"{abridged(self.wanted.selection)} selects no model in this sweep; see collect_results")
        for reason in reasons:
            log.warning("%s", reason)
        return list(found.values())

    def _experiments(self) -> list[Experiment]:
        experiments = [experiment for experiment in self.models.experiments if experiment.runs]
        if self.wanted.datasets:
            named = {e: self._places.named(next(iter(e.runs.values()))) for e in experiments}
            for name in set(self.wanted.datasets) - set(named.values()):
                if is_own_data(name):
                    raise InputError(f"{name} has neither the name nor the content of a dataset of this sweep")
                raise unknown("dataset of this sweep", name, [e.dataset for e in experiments])
            experiments = [experiment for experiment in experiments if named[experiment]]
        present = [experiment.algorithm for experiment in experiments]
        for name in set(self.wanted.algorithms) - set(present):
            raise unknown("algorithm of this sweep", name, present)
        return _of_this_code([e for e in experiments if e.algorithm in (self.wanted.algorithms or present)])

    def _jobs_of(self, experiment: Experiment) -> Iterator[Job]:
        of_adapters = list(self._adapter_scorings(experiment))
        for won in winners_of(experiment, self.wanted.selection):
            run = won.selected.run
            self._selected[won.rule] += 1
            if len(run.test_envs) > 1 and len(experiment.domains) == 3 and not run.single_source:
                continue  # a pair of held-out domains, which only leave-one-out reads
            new_selectors, lacks_metrics = _new_selectors(run), _lacks_metrics(run)
            is_own = not won.variant
            if won.model.hook and lacks_metrics:
                yield from self._on_model(won, "", hook=won.model.hook)
            elif not won.model.hook and (lacks_metrics or (is_own and new_selectors)):
                yield from self._on_model(won, {name: entry_digest("selectors", name) for name in new_selectors})
            for own in of_adapters:
                if won.variant == own.get("follows", ""):
                    yield from self._on_model(won, entry_digest("adapters", own["adapters"][0]), **own)
            if is_own and won.rule == "training_domain":
                yield from self._ensembles(experiment, won)

    def _adapter_scorings(self, experiment: Experiment) -> Iterator[dict[str, Any]]:
        """What sets apart the spec of each job that a selected model gets for the adapters."""
        if not self._fixed:
            return
        from domainbed_drm.training.evaluation.head_scorer import fits_a_head, shares_a_pass

        trained = {name for name, variant in experiment.described.items() if not variant.afterwards}
        counts = tuple(sorted(set(self.wanted.target_labels)))
        note_unsuitable_adapters(experiment.algorithm, self.wanted.adapters)
        alone: list[dict[str, Any]] = []
        together = []
        for name in suitable_adapters(experiment.algorithm, list(self._fixed)):
            fixed = self._fixed[name]
            variant = f"{name} [{describe_setting(fixed, list(fixed))}]" if fixed else name
            if {row.name for row in adapter_rows(variant, ADAPTERS[name], counts)} <= trained:
                log.warning("the runs of %s scored %s as they trained, and those rows stand", experiment.name, name)
            elif shares_a_pass(name) and not fixed:
                together.append(name)
            else:
                alone.append({"adapters": (name,), "variant": variant, "hparams": fixed})
        for own in alone + [{"adapters": tuple(sorted(together))}] * bool(together):
            if counts and any(ADAPTERS[name].TAKES_LABELS for name in own["adapters"]):
                own["target_labels"] = counts
            # A head starts from mix wherever the algorithm's own predict weighs the sources' heads.
            if fits_a_head(own["adapters"][0]) and experiment.predict_variant and "mix" in trained:
                own["follows"] = "mix"
            yield own

    def _on_model(self, won: Winner, version: object, **own: Any) -> Iterator[Job]:
        file = self.models.file_of(won.model)
        if won.variant == own.get("follows", ""):
            (self._kept if file else self._not_kept)[won.rule].add(won.model)
        if file:
            yield self._job(won, [file], version, **own)

    def _ensembles(self, experiment: Experiment, won: Winner) -> Iterator[Job]:
        chosen = won.selected.run
        runs = [run for slot, run in sorted(experiment.runs.items()) if slot[:2] == (chosen.test_envs, chosen.trial)]
        runs.sort(key=lambda run: run is not chosen)
        hooks = [variant.name for variant in chosen.described if variant.family == Family.HOOK]
        for ensemble in dict.fromkeys(self.wanted.ensembles):
            _refuse_unfit_members(experiment, ensemble, runs)
            # EoA is the ensemble of averaged models, so a hook's models get an ensemble too.
            for hook in ["", *hooks] if ensemble == "eoa" else [""]:
                files = [hook in run.variants and self.models.file_of(best_model_of(run, hook)) for run in runs]
                own = {
                    "ensemble": ensemble,
                    "variant": f"{hook}+{ensemble}" if hook else ensemble,
                    "hook": hook or None,
                }
                job = self._job(won, list(filter(None, files)), [[run.draw, run.outcome] for run in runs], **own)
                if all(files) or job.folder.is_done():
                    yield job
                elif not hook:
                    raise InputError(
                        f"{ensemble} needs the best model of every draw, and some of {experiment.name} have none. "
                        "They were trimmed, or the sweep didn't keep them"
                    )

    def _job(self, won: Winner, files: Sequence[Any], version: object, **own: Any) -> Job:
        run, step = won.selected.run, won.model.step
        args = run.details.last["args"]
        options = {name: args.get(name) for name in _FROM_THE_RUN}
        options |= {"dataset": self._places.dataset_of(run), "dataset_options": self._places.options_of(run)}
        spec = ScoringSpec.from_options(options | self.machine | {"output_dir": self.output_dir})
        models = tuple(map(os.path.abspath, files))
        spec = replace(spec, models=models, run_dir=os.path.abspath(run.path), step=step, **own)
        spec = replace(spec, backbone=run.hparams.get("backbone"), backbone_weights=self._places.weights_of(run))
        metrics = {name: entry_digest("metrics", name) for name in METRICS}
        name = digest_of([identity_of(args), run.outcome, step, own, version, metrics])
        batch_size = run.hparams.get("batch_size", 1)
        return Job(name, spec, run.dataset, run.test_envs, run.draw, run.trial, spec.seed, batch_size)

    def _shortfall(self, rule: str) -> str:
        lost, kept = len(self._not_kept[rule]), len(self._kept[rule])
        remedies = {
            "training_domain": "It needs model_best.pkl, which sweeps of version 0.1 kept only on request",
            "oracle": "It needs model.pkl",
            "leave_one_out": "It may choose any step, so it needs a sweep with --save_model_every_checkpoint",
        }
        return f"Of the {counted(lost + kept, 'model')} that {rule} selects, {lost:,} weren't kept. {remedies[rule]}."


def _fixed_by_adapter(wanted: EvaluationOptions) -> dict[str, dict[str, Any]]:
    declared = {name: declared_hparams(ADAPTERS[name]) for name in wanted.adapters}
    fixed: dict[str, dict[str, Any]] = {name: {} for name in declared}
    for key, value in wanted.hparams.items():
        owners = [name for name in declared if key in declared[name]]
        if not owners:
            raise unknown(
                "hyperparameter of these adapters", key, [k for own in declared.values() for k in own] or ["none"]
            )
        for name in owners:
            hparam = declared[name][key]
            fixed[name][key] = checked_value(key, hparam, typed_value(key, hparam, value))
    return fixed


def _of_this_code(experiments: Sequence[Experiment]) -> list[Experiment]:
    """A model that other code has trained would be scored under a version that didn't score it."""
    changed = [e for e in experiments if any(has_changed_since(run.details.last) for run in e.runs.values())]
    names = abridged([experiment.name for experiment in changed])
    if changed and len(changed) == len(experiments):
        raise InputError(f"the code of {names} has changed since its runs trained; score them with the code as it was")
    if changed:
        log.warning("left out %s, whose runs other code has trained", names)
    return [experiment for experiment in experiments if experiment not in changed]


def _lacks_metrics(run: RunScores) -> bool:
    return not set(METRICS) <= {ACCURACY, *run.details.metrics}


def _new_selectors(run: RunScores) -> list[str]:
    """Those that are registered now, and that a run with selectors didn't score."""
    known = {v.settings["selector"] for v in run.described if v.family == Family.SELECTOR and not v.afterwards}
    new = [name for name in SELECTORS.added() if known and name not in known]
    if new:
        from domainbed_drm.algorithms.drm.selectors import learns_in_training

        if late := [name for name in new if learns_in_training(SELECTORS[name])]:
            raise InputError(f"the selector {abridged(late)} learns in observe, so only training again can score it")
    return new


def _refuse_unfit_members(experiment: Experiment, ensemble: str, runs: Sequence[RunScores]) -> None:
    if "" in experiment.halved_variants(runs[0].test_envs):
        raise InputError(f"{ensemble} needs every draw, and halving stopped some; launch again without --halving")
    if len(runs) < 2:
        raise InputError(f"{ensemble} takes the draws of a cell together, and {experiment.name} has a cell with one")
    if ensemble != "eoa" and runs[0].details.last["args"].get("fits_once"):
        raise InputError(f"{ensemble} averages weights that share a start, and {experiment.name} fits once; use eoa")
    starts = {run.start for run in runs}
    if ensemble != "eoa" and (None in starts or len(starts) > 1):
        cause = "launch the sweep with --shared_start" if None in starts else "fix the sizes of its layers in --hparams"
        raise InputError(
            f"{ensemble} can average only runs that began with the same weights, and those of {experiment.name} "
            f"didn't; {cause}"
        )
