"""DomainBed's three rules for choosing a step and a draw of hyperparameters."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from domainbed_drm.core.selection import best_steps, mean_validation
from domainbed_drm.results.experiments import Experiment
from domainbed_drm.results.loading import IN, OUT, RunScores


class Selected(NamedTuple):
    validation: float
    test: float
    run: RunScores
    variant: int  # these two index the run's accuracies
    step: int

    def on_sources(self, part: int) -> float:
        return float(self.run.accuracies[self.variant, self.step, self.run.sources, part].mean())


ByTrial = dict[int, Selected]
# A rule gives each variant's validation accuracy at each step of a run, and NaN where it may not choose.
Rule = Callable[[Experiment, RunScores, int], np.ndarray]


def _training_domain(experiment: Experiment, run: RunScores, target: int) -> np.ndarray:
    return mean_validation(run.accuracies[:, :, run.sources, OUT])


def _oracle(experiment: Experiment, run: RunScores, target: int) -> np.ndarray:
    validation = np.full(run.accuracies.shape[:2], np.nan)
    if run.has_last_step:
        validation[:, -1] = run.accuracies[:, -1, target, OUT]
    return validation


def _leave_one_out(experiment: Experiment, run: RunScores, target: int) -> np.ndarray:
    sources = run.sources
    validation = np.full((*run.accuracies.shape[:2], len(sources)), np.nan)
    for column, domain in enumerate(sources):
        pair = experiment.runs.get(((min(target, domain), max(target, domain)), run.trial, run.draw))
        if pair is None:
            break
        ours: slice | np.ndarray = slice(None)
        theirs: slice | np.ndarray = slice(None)
        if run.steps.tobytes() != pair.steps.tobytes():
            _, ours, theirs = np.intersect1d(run.steps, pair.steps, return_indices=True)
        for row, variant in enumerate(run.variants):
            if variant in pair.variants:
                validation[row, ours, column] = pair.accuracies[pair.variants.index(variant), theirs, domain, IN]
    return mean_validation(validation)


RULES: dict[str, Rule] = {"training_domain": _training_domain, "leave_one_out": _leave_one_out, "oracle": _oracle}
HEADINGS = {
    "training_domain": "training-domain validation set",
    "leave_one_out": "leave-one-domain-out cross-validation",
    "oracle": "test-domain validation set (oracle)",
}


def select(experiment: Experiment, rule: str, test_envs: tuple[int, ...], target: int) -> dict[str, ByTrial]:
    """For each variant and trial, the model that the rule chooses among the runs that hold out `test_envs`."""
    chosen: dict[str, ByTrial] = defaultdict(dict)
    left_out = experiment.incomparable if rule == "leave_one_out" else set()
    picking = [variant for variant in experiment.described.values() if variant.picks_from]
    for trial in experiment.trials:
        runs = (experiment.runs.get((test_envs, trial, draw)) for draw in experiment.draws)
        best: dict[str, Selected] = {}
        for variant, candidate in _candidates(experiment, RULES[rule], filter(None, runs), target):
            if variant not in best or candidate.validation >= best[variant].validation:  # ties: the highest draw
                best[variant] = candidate
        for picker in picking:
            if candidates := [best[name] for name in picker.picks_from if name in best]:
                best[picker.name] = max(candidates, key=lambda candidate: candidate.validation)  # ties: the first
        for variant, selected in best.items():
            if variant not in left_out:
                chosen[variant][trial] = selected
    return dict(chosen)


def _candidates(
    experiment: Experiment, rule: Rule, runs: Iterable[RunScores], target: int
) -> Iterator[tuple[str, Selected]]:
    for run in runs:
        validation = rule(experiment, run, target)
        for row, step in enumerate(best_steps(validation).tolist()):
            best, test = validation.item(row, step), run.accuracies.item(row, step, target, IN)
            if best >= 0 and test >= 0:  # neither is NaN
                yield run.variants[row], Selected(best, test, run, row, step)
