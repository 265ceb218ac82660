"""Sorts runs into experiments: those of one dataset, algorithm and setting, which may be compared and averaged."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import product

import numpy as np

from domainbed_drm.core.errors import abridged, counted, log
from domainbed_drm.core.hparams import BACKBONE_HPARAMS
from domainbed_drm.core.identity import Setting, canonical, describe_setting, differing_keys, hparam_key, hparam_name
from domainbed_drm.core.registry import ALGORITHMS, DATASETS
from domainbed_drm.core.seeding import run_seed
from domainbed_drm.core.variants import Variant, merge_variants
from domainbed_drm.results.evaluations import with_evaluations
from domainbed_drm.results.loading import RunScores
from domainbed_drm.results.versions import CODE, SWEEP, by_code, by_search_space, with_copies_apart
from domainbed_drm.results.yardstick import Yardstick

Slot = tuple[tuple[int, ...], int, int]  # held-out domains, trial, draw


@dataclass(eq=False)
class Experiment:
    dataset: str
    algorithm: str
    domains: tuple[str, ...]
    setting: Setting
    yardstick: Yardstick
    runs: dict[Slot, RunScores] = field(default_factory=dict)
    begun: set[Slot] = field(default_factory=set)  # unfinished runs too
    stopped: dict[Slot, RunScores] = field(default_factory=dict)  # by halving, and finished in no other input
    predict_variant: str = ""
    hparam_names: frozenset[str] = frozenset()
    label: str = ""  # how its setting differs from that of others of its dataset and algorithm

    @property
    def name(self) -> str:
        return f"{self.algorithm} on {self.dataset}" + (f" [{self.label}]" if self.label else "")

    @property
    def labelled_algorithm(self) -> str:
        return f"{self.algorithm} [{self.label}]" if self.label else self.algorithm

    @cached_property
    def plugins(self) -> set[tuple[str, str]]:
        """The name and the hash of each."""
        return {pair for run in self.runs.values() for pair in run.plugins.items()}

    @cached_property
    def data_differences(self) -> list[str]:
        """Of its copy of the dataset from the published one."""
        return next((run.data["differences"] for run in self.runs.values() if run.data), [])

    @cached_property
    def trials(self) -> list[int]:
        return sorted({trial for _, trial, _ in self.begun})

    @cached_property
    def draws(self) -> list[int]:
        return sorted({draw for _, _, draw in self.begun})

    @cached_property
    def described(self) -> dict[str, Variant]:
        """The variants of all its runs, by name, in the order of the tables."""
        descriptions = _distinct_descriptions(self.runs.values())
        descriptions.sort(key=lambda variants: (-len(variants), [variant.name for variant in variants]))
        variants = merge_variants([*descriptions, [Variant("")]]).values()
        # Those of sweep evaluate come last, and not in the order in which they were scored.
        return {v.name: v for v in sorted(variants, key=lambda v: (v.family, v.name) if v.afterwards else ("", ""))}

    @cached_property
    def variants(self) -> list[str]:
        """The names of those that were scored."""
        return [name for name, variant in self.described.items() if not variant.picks_from]

    @cached_property
    def incomparable(self) -> set[str]:
        """The variants for which the runs that hold out pairs can't validate."""
        pairs = (run for run in self.runs.values() if len(run.test_envs) == 2)
        return {v.name for variants in _distinct_descriptions(pairs) for v in variants if not v.comparable}

    def is_halved(self, test_envs: tuple[int, ...]) -> bool:
        return any(slot[0] == test_envs for slot in self.stopped)

    def holds_out(self, count: int) -> bool:
        return any(len(test_envs) == count for test_envs, _, _ in self.begun)

    def missing(self, held_out: Iterable[tuple[int, ...]]) -> list[str]:
        """Which of the runs that hold out these domains are absent or unfinished."""
        return [
            f"{'+'.join(self.domains[d] for d in test_envs)} (trial {trial}, draw {draw})"
            for test_envs, trial, draw in product(held_out, self.trials, self.draws)
            if (test_envs, trial, draw) not in self.runs and (test_envs, trial, draw) not in self.stopped
        ]


def _distinct_descriptions(runs: Iterable[RunScores]) -> list[tuple[Variant, ...]]:
    return list({id(run.described): run.described for run in runs}.values())


def group_runs(runs: Sequence[RunScores], unrecorded: Sequence[str], include_incomplete: bool) -> list[Experiment]:
    """Experiments in the order of the tables. Warns of every run that is left out."""
    runs = with_copies_apart(with_evaluations(runs))
    groups = defaultdict(list)
    for run in runs:
        groups[run.dataset, run.algorithm, run.domains, json.dumps(run.setting, sort_keys=True)].append(run)
    versions = [version for group in groups.values() for code in by_code(group) for version in by_search_space(code)]
    experiments = [e for version in versions for e in _experiments_of(version, include_incomplete)]
    _label(experiments)
    if edited := edited_plugins(experiments):
        log.warning("the runs used different versions of the plugin %s", abridged(edited))

    unfinished = [run.path for run in runs if not (run.finished or run.stopped)]
    if include_incomplete and unfinished:
        log.warning(
            "counted %s as if finished: %s", counted(len(unfinished), "incomplete run"), abridged(unfinished, 20)
        )
    elif unfinished:
        left_out = counted(len(unfinished), "incomplete run")
        log.warning("left out %s (--include_incomplete counts them): %s", left_out, abridged(unfinished, 20))
    if unrecorded:
        log.warning(
            "left out %s with no record: %s", counted(len(unrecorded), "incomplete run"), abridged(unrecorded, 20)
        )
    if cut := [run.path for run in runs if not run.has_last_step]:
        log.warning("the oracle leaves out runs whose last record is damaged: %s", abridged(cut, 20))

    return sorted(experiments, key=lambda e: (DATASETS.rank(e.dataset), ALGORITHMS.rank(e.algorithm), e.label))


def by_dataset(experiments: Sequence[Experiment]) -> list[list[Experiment]]:
    groups = defaultdict(list)
    for experiment in experiments:
        groups[experiment.dataset, experiment.domains].append(experiment)
    return list(groups.values())


def baseline_of(experiment: Experiment, group: Sequence[Experiment], name: str) -> Experiment | None:
    """The nearest one of that algorithm, or with that label, whose setting differs at most in hyperparameters."""
    named = [other for other in group if name in (other.algorithm, other.labelled_algorithm)]
    if experiment in named and len(named) == 1:
        return experiment
    comparable = []
    for other in named:
        if all(key in (CODE, SWEEP) or hparam_name(key) for key in differing_keys([experiment.setting, other.setting])):
            comparable.append(other)
    if experiment in named:  # an ablation of the baseline itself is set against its plainest row
        return min(comparable, key=lambda other: len(other.setting))

    # Another backbone makes another benchmark.
    comparable = [other for other in comparable if not set(shared_differences(experiment, other)) & {*BACKBONE_HPARAMS}]

    def distance(other: Experiment) -> tuple[int, ...]:
        differences = edited_plugins([experiment, other]), shared_differences(experiment, other)
        return *map(len, differences), len(differing_keys([experiment.setting, other.setting]))

    return min(comparable, key=distance, default=None)


def edited_plugins(experiments: Iterable[Experiment]) -> list[str]:
    """Those of which these experiments used more than one version."""
    versions = Counter(name for name, _ in set().union(*(experiment.plugins for experiment in experiments)))
    return sorted(name for name, count in versions.items() if count > 1)


def shared_differences(one: Experiment, other: Experiment) -> list[str]:
    """The hyperparameters that both have, and set differently."""
    shared = {hparam_key(name): name for name in one.hparam_names & other.hparam_names}
    return [shared[key] for key in differing_keys([one.setting, other.setting]) if key in shared]


def _precedence(run: RunScores) -> tuple[object, ...]:
    """Among runs that fill one slot. It doesn't depend on the order of the inputs."""
    return (
        not run.finished,
        run.attempt,
        sorted(run.add_ons.items()),
        str(run.outcome),
        run.diverged,
        run.scores.tobytes(),
    )


def _experiments_of(runs: list[RunScores], include_incomplete: bool) -> list[Experiment]:
    # Seeds normally differ from run to run. They tell experiments apart only where two fill the same slot.
    seeds_clash = len({(_slot(run), run.seed) for run in runs}) > len({_slot(run) for run in runs})
    has_twins = len({_slot(run) for run in runs}) < len(runs)
    experiments: dict[object, Experiment] = {}
    repeated = []
    for run in sorted(runs, key=_precedence) if has_twins else runs:
        by_hand = seeds_clash and run.seed != run_seed(run.dataset, run.algorithm, run.test_envs, run.draw, run.trial)
        seed = run.seed if by_hand else None
        if seed not in experiments:
            setting = run.setting | ({"seed": seed} if by_hand else {})
            experiments[seed] = Experiment(run.dataset, run.algorithm, run.domains, setting, run.yardstick)
            experiments[seed].predict_variant = run.predict_variant
            experiments[seed].hparam_names = frozenset(run.hparams)
        experiment = experiments[seed]
        experiment.begun.add(_slot(run))
        if run.stopped and _slot(run) not in experiment.runs:  # finished twins come first
            experiment.stopped.setdefault(_slot(run), run)
        if run.stopped or not (run.finished or include_incomplete):
            continue
        first = experiment.runs.setdefault(_slot(run), run)
        if first.add_ons != run.add_ons and np.array_equal(first.steps, run.steps):
            experiment.runs[_slot(run)] = first.joined_with(run)
        elif first is not run and run.finished:
            repeated.append(run.path)
    if repeated:
        log.warning("counted once %s that came twice: %s", counted(len(repeated), "run"), abridged(repeated))
    return list(experiments.values())


def _slot(run: RunScores) -> Slot:
    return run.test_envs, run.trial, run.draw


def _label(experiments: Sequence[Experiment]) -> None:
    siblings = defaultdict(list)
    for experiment in experiments:
        siblings[experiment.dataset, experiment.algorithm].append(experiment)
    for group in siblings.values():
        settings = [e.setting | {"domains": "/".join(e.domains)} for e in group]
        keys = differing_keys(settings)
        for experiment, setting in zip(group, settings, strict=True):
            unset = [key for key in keys if key not in setting and hparam_name(key) in experiment.hparam_names]
            used = {key: _used_value(experiments, experiment.algorithm, key) for key in unset}
            experiment.label = describe_setting(setting | used, keys)


def _used_value(experiments: Sequence[Experiment], algorithm: str, key: str) -> object:
    """Of a hyperparameter that nothing fixed. It is one word for all datasets, so that their averages share a row."""
    unfixed = [e for e in experiments if e.algorithm == algorithm and key not in e.setting]
    name = hparam_name(key) or ""
    values = [{json.dumps(canonical(run.hparams.get(name))) for run in e.runs.values()} for e in unfixed]
    if any(len(of_one) > 1 for of_one in values):
        return "searched"
    distinct = set().union(*values)
    return json.loads(distinct.pop()) if len(distinct) == 1 else "default"
