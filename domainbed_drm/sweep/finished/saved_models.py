"""A finished sweep's model files, and which of them its tables select."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import combinations
from pathlib import Path
from typing import NamedTuple

from domainbed_drm.core.best_step import best_steps
from domainbed_drm.core.errors import InputError
from domainbed_drm.core.spec.identity import setting_of
from domainbed_drm.core.store.files import digest_of
from domainbed_drm.core.variants import Family
from domainbed_drm.results.reading.loading import load_runs
from domainbed_drm.results.reading.run_scores import RunScores
from domainbed_drm.results.selection.experiments import Experiment
from domainbed_drm.results.selection.grouping import group_runs
from domainbed_drm.results.selection.rules import RULES, Selected, source_merit, winners
from domainbed_drm.sweep.state.sweep_folder import SweepFolder

_FILE = re.compile(r"model(?:_(?P<best>best)|_step(?P<step>\d+))?(?:\+(?P<variant>.+))?\.pkl")


class ModelId(NamedTuple):
    run: tuple[object, ...]  # its key
    hook: str  # the variant of a hook's model; empty for the algorithm's own weights
    step: int


class Winner(NamedTuple):
    rule: str
    variant: str
    selected: Selected

    @property
    def model(self) -> ModelId:
        run = self.selected.run
        return _model_id(run, run.variants[self.selected.variant], self.selected.step)


class SweepModels:
    def __init__(self, sweep: SweepFolder):
        loaded, unrecorded = load_runs([sweep.path], details=True)
        depth = len(sweep.path.parts) + 1
        if nested := [run.path for run in loaded if run.evaluation is None and len(Path(run.path).parts) > depth]:
            raise InputError(f"{sweep.path} is no sweep, but holds some. Name one, such as {Path(nested[0]).parent}")
        self.experiments = group_runs(loaded, unrecorded, include_incomplete=False)
        self.runs = [run for run in loaded if run.finished and run.evaluation is None]
        self.files: dict[ModelId, list[Path]] = defaultdict(list)
        for run in self.runs:
            if run.details.last.get("format_version"):  # DomainBed's files are neither ours to read nor to remove
                for model, file in _files_of(run):
                    self.files[model].append(file)

    def file_of(self, model: ModelId) -> Path | None:
        return min(self.files.get(model, ()), default=None)

    def unselected(self) -> list[Path]:
        """The files of the models that no cell of any table selects, under any rule and for any variant."""
        selected = {won.model for experiment in self.experiments for won in winners_of(experiment, list(RULES))}
        undecided = {_key(run) for experiment in self.experiments for run in _awaiting_pairs(experiment)}
        # Once the stopped draws have been finished, any rule may select any of these.
        undecided |= {
            _key(run) for e in self.experiments for run in e.runs.values() if e.halved_variants(run.test_envs)
        }
        models = [model for model in self.files if model not in selected and model.run not in undecided]
        return sorted(file for model in models for file in self.files[model])


def winners_of(experiment: Experiment, rules: Sequence[str]) -> Iterator[Winner]:
    """In the benchmark's tables, and in that of single sources."""
    for test_envs in sorted({slot[0] for slot in experiment.runs}):
        if len(test_envs) not in (1, len(experiment.domains) - 1):
            continue
        for rule in rules if len(test_envs) == 1 else [rule for rule in rules if rule != "leave_one_out"]:
            for target in test_envs:
                yield from (Winner(rule, name, won) for _, name, won in winners(experiment, rule, test_envs, target))


def _awaiting_pairs(experiment: Experiment) -> Iterator[RunScores]:
    """Leave-one-out may yet select these runs, once those that hold out their pairs of domains have finished."""
    pairs = list(combinations(range(len(experiment.domains)), 2)) if experiment.holds_out(2) else []
    for (test_envs, trial, draw), run in experiment.runs.items():
        needed = [pair for pair in pairs if len(test_envs) == 1 and test_envs[0] in pair]
        if any((pair, trial, draw) not in experiment.runs for pair in needed):
            yield run


def best_model_of(run: RunScores, variant: str) -> ModelId:
    """By the sources' validation accuracy."""
    return _model_id(run, variant, int(best_steps(source_merit(run)[run.variants.index(variant)])))


def _key(run: RunScores) -> tuple[object, ...]:
    """Not `run.key`, which changes as the tables set versions of code or data apart."""
    setting = digest_of(setting_of(run.details.last["args"]))
    return run.dataset, run.algorithm, setting, run.test_envs, run.trial, run.draw, run.seed, str(run.outcome)


def _model_id(run: RunScores, variant: str, position: int) -> ModelId:
    is_hooks = any(own.name == variant and own.family == Family.HOOK for own in run.described)
    return ModelId(_key(run), variant if is_hooks else "", int(run.steps[position]))


def _files_of(run: RunScores) -> Iterator[tuple[ModelId, Path]]:
    for found in filter(None, map(_FILE.fullmatch, sorted(os.listdir(run.path)))):
        variant = found["variant"] or ""
        if variant not in run.variants:
            continue
        model = best_model_of(run, variant) if found["best"] else _model_id(run, variant, -1)
        yield model._replace(step=int(found["step"] or model.step)), Path(run.path, found[0])
