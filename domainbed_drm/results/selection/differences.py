"""A row's difference from its baseline, paired by trial and held-out domain, with a 95% interval over trials."""

import math
from collections.abc import Iterator, Sequence
from statistics import fmean

import numpy as np

from domainbed_drm.core.hparams import BACKBONE_HPARAMS
from domainbed_drm.core.spec.identity import differing_keys, hparam_key, hparam_name
from domainbed_drm.results.selection.cells import Difference, Measure, whole_trials
from domainbed_drm.results.selection.experiments import CORRECTIONS, Experiment, edited_plugins
from domainbed_drm.results.selection.rows import Row, rows_of
from domainbed_drm.results.selection.versions import CODE, SWEEP

RESAMPLES = 10_000
FEWEST_TRIALS = 3  # for the bootstrap
ENOUGH_TRIALS = 10


def baseline_of(experiment: Experiment, group: Sequence[Experiment], name: str) -> Experiment | None:
    """The nearest one of that algorithm, or with that label, whose setting differs at most in hyperparameters."""
    named = [other for other in group if other.is_called(name)]
    if experiment in named and len(named) == 1:
        return experiment
    comparable = []
    for other in named:
        differing = differing_keys([experiment.setting, other.setting])
        if all(key in (CODE, SWEEP, CORRECTIONS) or hparam_name(key) for key in differing):
            comparable.append(other)
    if experiment in named or all(other.algorithm != experiment.algorithm for other in named):  # else labels tell
        comparable = [other for other in comparable if other.corrections == experiment.corrections]
    if experiment in named:  # an ablation of the baseline itself is set against its plainest row
        return min(comparable, key=lambda other: len(other.setting))

    # Another backbone makes another benchmark.
    comparable = [other for other in comparable if not set(shared_differences(experiment, other)) & {*BACKBONE_HPARAMS}]

    def distance(other: Experiment) -> tuple[int, ...]:
        differences = edited_plugins([experiment, other]), shared_differences(experiment, other)
        n_differing = len(differing_keys([experiment.setting, other.setting]))
        return *map(len, differences), n_differing, -(other.setting.get("steps") or 0)  # rather not a trial run

    return min(comparable, key=distance, default=None)


def shared_differences(one: Experiment, other: Experiment) -> list[str]:
    """The hyperparameters that both have, and set differently."""
    shared = {hparam_key(name): name for name in one.hparam_names & other.hparam_names}
    return [shared[key] for key in differing_keys([one.setting, other.setting]) if key in shared]


def paired_rows(experiment: Experiment, baseline: Experiment, rule: str, wanted: str) -> Iterator[tuple[Row, Row]]:
    """Like with like, where the baseline has that variant too. A hook or an adapter meets the plain baseline."""
    theirs = {row.variant: row for row in rows_of(baseline, rule)}
    for row in rows_of(experiment, rule):
        has_like = row.variant in theirs and not row.described.is_add_on
        other = theirs.get(wanted or (row.variant if has_like else ""))
        if other and not (experiment is baseline and row.predicts_as == other.predicts_as):
            yield row, other


def differences_of(row: Row, baseline: Row, measure: Measure, interval: str = "t") -> list[Difference | None]:
    """For each domain, then for the average within the trials that have every domain."""
    by_domain, diverged = [], []
    for ours, theirs in zip(row.by_domain, baseline.by_domain, strict=True):
        paired = [trial for trial in ours if trial in theirs]
        by_domain.append({trial: 100 * (measure(ours[trial]) - measure(theirs[trial])) for trial in paired})
        diverged.append(any(selected.diverged for selected in (*ours.values(), *theirs.values())))
    averages = [fmean(gains[trial] for gains in by_domain) for trial in whole_trials(by_domain)]
    cells = [
        _difference(list(gains.values()), marked, interval) for gains, marked in zip(by_domain, diverged, strict=True)
    ]
    return [*cells, _difference(averages, any(diverged), interval)]


def _difference(gains: Sequence[float], diverged: bool, interval: str) -> Difference | None:
    if not gains or any(map(math.isnan, gains)):
        return None
    return Difference(fmean(gains), None, len(gains), diverged, INTERVALS[interval](gains))


def t_interval(values: Sequence[float]) -> tuple[float, float] | None:
    """Student's. None for a single value."""
    from scipy.special import stdtrit

    if len(values) < 2:
        return None
    half = stdtrit(len(values) - 1, 0.975) * np.std(values, ddof=1) / np.sqrt(len(values))
    return float(np.mean(values) - half), float(np.mean(values) + half)


def bootstrap_interval(values: Sequence[float]) -> tuple[float, float] | None:
    """The 95% percentile interval of the mean. None for too few values."""
    if len(values) < FEWEST_TRIALS:
        return None
    picks = np.random.RandomState(0).randint(len(values), size=(RESAMPLES, len(values)))  # a frozen stream
    low, high = np.percentile(np.asarray(values)[picks].mean(axis=1), [2.5, 97.5])
    return float(low), float(high)


INTERVALS = {"t": t_interval, "bootstrap": bootstrap_interval}
