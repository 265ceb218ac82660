"""DomainBed's three rules for choosing a step and a draw of hyperparameters."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from domainbed_drm.core.best_step import best_steps
from domainbed_drm.core.metrics import ACCURACY
from domainbed_drm.core.variants import Family, Variant
from domainbed_drm.results.reading.run_scores import IN, OUT, RunScores, split_name
from domainbed_drm.results.selection.experiments import Experiment


class Selected(NamedTuple):
    validation: float  # the higher the better, whatever the metric
    test: float
    run: RunScores
    variant: int  # these two index the run's scores
    step: int
    target: int

    @property
    def constant(self) -> float | None:
        """What a constant prediction scores in the place of `test`, if the run recorded that."""
        metric = self.run.yardstick.shown
        score = self.run.constant.get(split_name(self.target, IN), {}).get(metric.name)
        return score and score / (1 if metric.is_fraction else 100)

    @property
    def caveat(self) -> str | None:
        return self.run.caveats.get((self.run.variants[self.variant], self.run.steps.item(self.step)))

    @property
    def diverged(self) -> bool:
        """Whether its run's loss, or its own logits, weren't finite."""
        run = self.run
        return run.diverged or (run.variants[self.variant], run.steps.item(self.step)) in run.not_finite

    def on_sources(self, part: int) -> float:
        return self.run.on_sources(self.variant, part).item(self.step)


ByTrial = dict[int, Selected]
# A rule gives each variant's merit at each step of a run, and NaN where it may not choose.
Rule = Callable[[Experiment, RunScores, int], np.ndarray]


def source_merit(run: RunScores) -> np.ndarray:
    return run.yardstick.merit(run.criteria[:, :, run.sources_with(run.yardstick.select_by, OUT), OUT])


def _training_domain(experiment: Experiment, run: RunScores, target: int) -> np.ndarray:
    return source_merit(run)


def _oracle(experiment: Experiment, run: RunScores, target: int) -> np.ndarray:
    validation = np.full(run.criteria.shape[:2], np.nan)
    if run.has_last_step:
        validation[:, -1] = run.yardstick.merit(run.criteria[:, -1, target, OUT, None])
    return validation


def _leave_one_out(experiment: Experiment, run: RunScores, target: int) -> np.ndarray:
    sources, undefined = run.sources, []
    validation = np.full((*run.criteria.shape[:2], len(sources)), np.nan)
    for column, domain in enumerate(sources):
        pair = experiment.runs.get(((min(target, domain), max(target, domain)), run.trial, run.draw))
        if pair is None:
            break
        if not pair.defines(run.yardstick.select_by, domain, IN):
            undefined.append(column)
        ours: slice | np.ndarray = slice(None)
        theirs: slice | np.ndarray = slice(None)
        if run.steps.tobytes() != pair.steps.tobytes():
            _, ours, theirs = np.intersect1d(run.steps, pair.steps, return_indices=True)
        for row, variant in enumerate(run.variants):
            validating = _without_labels(variant, run)
            if validating in pair.variants:
                validation[row, ours, column] = pair.criteria[pair.variants.index(validating), theirs, domain, IN]
    return run.yardstick.merit(np.delete(validation, undefined, axis=-1) if undefined else validation)


def _without_labels(variant: str, run: RunScores) -> str:
    """A row with labels selects as its adapter does without them or, if it can't do without, as the algorithm does."""
    if "@" not in variant or not any(own.labels for own in run.described if own.name == variant):
        return variant
    unlabelled = re.sub(r"@\d+", "", variant)
    return unlabelled if unlabelled in run.variants else ""


RULES: dict[str, Rule] = {"training_domain": _training_domain, "leave_one_out": _leave_one_out, "oracle": _oracle}
HEADINGS = {
    "training_domain": "training-domain validation set",
    "leave_one_out": "leave-one-domain-out cross-validation",
    "oracle": "test-domain validation set (oracle)",
}


def select(experiment: Experiment, rule: str, test_envs: tuple[int, ...], target: int) -> dict[str, ByTrial]:
    """For each variant and trial, the model that the rule chooses among the runs that hold out `test_envs`."""
    chosen: dict[str, ByTrial] = defaultdict(dict)
    for trial, variant, selected in winners(experiment, rule, test_envs, target):
        chosen[variant][trial] = selected
    # Which trials lack a score depends on the results, so the mean of the others would be biased.
    return {
        name: by_trial for name, by_trial in chosen.items() if not any(math.isnan(s.test) for s in by_trial.values())
    }


def winners(
    experiment: Experiment, rule: str, test_envs: tuple[int, ...], target: int
) -> Iterator[tuple[int, str, Selected]]:
    """With each one's trial and variant. Where its test score is missing, no other model takes its place."""
    halved = set() if survives_halving(experiment, rule) else experiment.halved_variants(test_envs)
    left_out = experiment.incomparable if rule == "leave_one_out" else set()
    picking = [variant for variant in experiment.described.values() if variant.picks_from]
    following = [variant for variant in experiment.described.values() if _follows(variant, rule)]
    following *= experiment.yardstick.select_by.name == ACCURACY  # which is what chose their models
    for trial in experiment.trials:
        runs = (experiment.runs.get((test_envs, trial, draw)) for draw in experiment.draws)
        best: dict[str, Selected] = {}
        for variant, candidate in _candidates(experiment, RULES[rule], filter(None, runs), target):
            if variant in halved:
                continue
            if variant not in best or candidate.validation >= best[variant].validation:  # ties: the highest draw
                best[variant] = candidate
        for picker in picking:
            if candidates := [best[name] for name in picker.picks_from if name in best]:
                best[picker.name] = max(candidates, key=lambda candidate: candidate.validation)  # ties: the first
        for follower in following:
            if follower.follows in best:
                best[follower.name] = _on_the_same_model(best[follower.follows], follower.name, target)
        yield from ((trial, variant, selected) for variant, selected in best.items() if variant not in left_out)


def survives_halving(experiment: Experiment, rule: str) -> bool:
    """Halving keeps the draws that the sources' validation accuracy favours. Another rule might want any other."""
    return rule == "training_domain" and experiment.yardstick.select_by.name == ACCURACY


def _follows(variant: Variant, rule: str) -> bool:
    """An ensemble's members were chosen on the sources' validation data, so it belongs to that rule alone."""
    return variant.afterwards and (variant.family != Family.RUNS or rule == "training_domain")


def _on_the_same_model(own: Selected, variant: str, target: int) -> Selected:
    if variant not in own.run.variants:
        return own._replace(test=math.nan)
    row = own.run.variants.index(variant)
    return own._replace(test=own.run.scores.item(row, own.step, target, IN), variant=row)


def _candidates(
    experiment: Experiment, rule: Rule, runs: Iterable[RunScores], target: int
) -> Iterator[tuple[str, Selected]]:
    for run in runs:
        validation = rule(experiment, run, target)
        for row, step in enumerate(best_steps(validation).tolist()):
            best, test = validation.item(row, step), run.scores.item(row, step, target, IN)
            if not math.isnan(best):
                yield run.variants[row], Selected(best, test, run, row, step, target)
