"""What a reader wants first: which method won, by how much, how surely, and what makes the comparison unfair."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from domainbed_drm.core.errors import counted
from domainbed_drm.core.identity import differing_keys
from domainbed_drm.results.cells import Cell, Difference, row_of, test_accuracy, whole_trials
from domainbed_drm.results.experiments import Experiment, baseline_of, shared_differences
from domainbed_drm.results.glossary import algorithms_in, meanings_in
from domainbed_drm.results.notes import ORACLE_NOTE, fairness_notes, frozen_notes, missing_notes
from domainbed_drm.results.report import DIVERGED_NOTE, Request
from domainbed_drm.results.rows import Row, all_rows, dataset_title, name_of
from domainbed_drm.results.tables.compare import differences_of, paired_rows


class Standing(NamedTuple):
    row: Row
    average: Cell
    baseline: Row | None
    gain: Difference | None  # None for the baseline itself, too


class Bar(NamedTuple):
    """A line of the figure. Its places are percentages of the axis."""

    title: str
    text: str
    low: float
    middle: float
    high: float
    is_transductive: bool


@dataclass
class Findings:
    dataset: str
    sentences: list[str]
    caveats: list[str]
    meanings: dict[str, str]
    caption: str
    bars: list[Bar]
    zero: float | None  # the baseline's place on the axis


def findings_on(group: Sequence[Experiment], rule: str, request: Request) -> Findings:
    standings = _standings(group, rule, request)
    plain, transductive = ([own for own in standings if own.row.is_marked == marked] for marked in (False, True))
    sentences = [] if standings else ["No trial has every method's result on every domain, so none can be named best."]
    if plain:
        among = "Among the methods that classify each test input alone, " if transductive else ""
        sentences.append(among + _verdict(plain, request))
    if transductive:
        among = "Among those that first look at the unlabelled test inputs, "
        sentences.append(among + _verdict(transductive, request))
    caveats = _caveats(group, rule, standings)
    rows = [own.row for own in standings]
    meanings = algorithms_in(rows) | meanings_in(rows)
    return Findings(dataset_title(group), sentences, caveats, meanings, *_figure([*plain, *transductive], request))


def _standings(group: Sequence[Experiment], rule: str, request: Request) -> list[Standing]:
    """The best first. All rest on the same trials, or the winner might lose its paired comparison."""
    baselines = {}
    for experiment in group:
        if baseline := baseline_of(experiment, group, request.baseline):
            for row, other in paired_rows(experiment, baseline, rule, request.baseline_variant):
                baselines[experiment, row.variant] = other
    rows = [row for row in all_rows(group, rule) if request.shows(row) and whole_trials(row.by_domain)]
    trials = whole_trials([by_trial for row in rows for by_trial in row.by_domain]) if rows else []
    standings = []
    for whole in rows:
        row = replace(whole, by_domain=[{trial: own[trial] for trial in trials} for own in whole.by_domain])
        against = baselines.get((row.experiment, row.variant))
        gain = differences_of(row, against, test_accuracy, request.interval)[-1] if against else None
        if average := row_of(row.by_domain)[-1]:
            standings.append(Standing(row, average, against, gain))
    return sorted(standings, key=lambda own: own.average.mean, reverse=group[0].yardstick.shown.higher_is_better)


def _verdict(ranking: Sequence[Standing], request: Request) -> str:
    best, yardstick = ranking[0], ranking[0].row.experiment.yardstick
    titles = [request.title_of(own.row).removesuffix(" *") for own in ranking]
    averages = [f"{own.average.mean:.{yardstick.decimals}f}" for own in ranking]
    tied = titles[1 : averages.count(averages[0])]
    outcome = "does best, with" if len(ranking) > 1 else "has"
    if tied:
        outcome = f"ties with {' and '.join(tied)} for the best, with"
    sentence = f"{titles[0]} {outcome} an average {yardstick.shown.name} of {averages[0]}."
    gain, other = best.gain, best.baseline
    if gain is None and len(ranking) > 1 and not tied:  # then the runner-up is the measure
        other = ranking[1].row
        gain = differences_of(best.row, other, test_accuracy, request.interval)[-1]
    if gain is None or other is None:
        return sentence
    size = f"{abs(gain.mean):.{yardstick.decimals}f}" + " points" * yardstick.shown.is_fraction
    side = "better" if (gain.mean >= 0) == yardstick.shown.higher_is_better else "worse"
    return f"{sentence} That is {size} {side} than {request.title_of(other)}, {_sureness(gain, yardstick.decimals)}."


def _sureness(gain: Difference, decimals: int) -> str:
    is_clear = gain.interval is not None and (gain.interval[0] > 0 or gain.interval[1] < 0)
    if gain.interval is None or (gain.n_trials == 2 and not is_clear):
        return "but there are too few trials to say whether that is chance"
    low, high = (f"{end:+z.{decimals}f}" for end in gain.interval)
    sureness = "which is more than the trials' noise" if is_clear else "which may well be chance"
    return f"{sureness}: over {gain.n_trials} trials, the 95% interval of the difference is {low} to {high}"


def _caveats(group: Sequence[Experiment], rule: str, standings: Sequence[Standing]) -> list[str]:
    caveats = (
        [ORACLE_NOTE] * (rule == "oracle") + fairness_notes(group) + missing_notes(group, rule) + frozen_notes(group)
    )
    for experiment in group[1:]:
        options = [key for key in differing_keys([experiment.setting, group[0].setting]) if "." not in key]
        if experiment.algorithm != group[0].algorithm and (names := options + shared_differences(experiment, group[0])):
            caveats.append(f"{name_of(experiment)} also differs from {name_of(group[0])} in {', '.join(names)}.")
    counted_trials = standings[0].average.n_trials if standings else None
    if counted_trials and any(len(experiment.trials) > counted_trials for experiment in group):
        caveats.append(f"These findings rest on the {counted(counted_trials, 'trial')} that every row has finished.")
    if any(own.average.diverged for own in standings):
        caveats.append(DIVERGED_NOTE)
    if any(own.row.is_marked for own in standings):
        caveats.append("Rows marked * have seen the test inputs, though no label. The others had no such chance.")
    if len(standings) > 2:
        caveats.append(f"The best of {len(standings)} rows is picked by its test result, which flatters it a little.")
    return list(dict.fromkeys(caveats))


def _figure(standings: Sequence[Standing], request: Request) -> tuple[str, list[Bar], float | None]:
    """The gains over the baseline or, where there is none, the averages."""
    spans = {own.row.title: (own, own.gain.mean, own.gain.interval) for own in standings if own.gain}
    against = {request.title_of(own.baseline) for own in standings if own.baseline}
    name = request.renamed.get(request.baseline, request.baseline)
    name = against.pop() if len(against) == 1 else f"its counterpart in {name}"
    caption = f"Each row's difference from {name}, averaged over the held-out domains. The upright line marks 0"
    caption += ", and the others 95% intervals." if any(interval for *_, interval in spans.values()) else "."
    has_gains = bool(spans)
    if not has_gains:
        spans = {own.row.title: (own, own.average.mean, None) for own in standings}
        caption = "Each row's average over the held-out domains."
    ends = [0.0, *(end for _, mean, interval in spans.values() for end in interval or [mean])]

    def place(value: float) -> float:
        return round(2 + 96 * (value - min(ends)) / (max(ends) - min(ends) or 1), 1)

    bars = []
    for own, mean, interval in spans.values():
        text = f"{mean:{'+z' * has_gains}.{own.row.experiment.yardstick.decimals}f}"
        low, high = interval or (mean, mean)
        bars.append(Bar(request.title_of(own.row), text, place(low), place(mean), place(high), own.row.is_marked))
    return caption, bars, place(0) if has_gains else None
