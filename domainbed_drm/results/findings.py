"""What a reader wants first: which method won, by how much, how surely, and what makes the comparison unfair."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from domainbed_drm.core.identity import differing_keys
from domainbed_drm.results.cells import Cell, Difference, row_of, test_accuracy
from domainbed_drm.results.experiments import Experiment, baseline_of, shared_differences
from domainbed_drm.results.glossary import meanings_in
from domainbed_drm.results.notes import ORACLE_NOTE, fairness_notes, frozen_notes, missing_notes
from domainbed_drm.results.report import DIVERGED_NOTE, Request
from domainbed_drm.results.rows import Row, all_rows, dataset_title, name_of, rows_of
from domainbed_drm.results.tables.compare import differences_of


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
    standings = [
        own for row in all_rows(group, rule) if request.shows(row) and (own := _standing(row, group, rule, request))
    ]
    higher_is_better = group[0].yardstick.shown.higher_is_better
    standings.sort(key=lambda standing: standing.average.mean, reverse=higher_is_better)
    plain, transductive = ([own for own in standings if own.row.is_marked == marked] for marked in (False, True))
    sentences = [] if standings else ["No method has a result on every held-out domain, so none can be named best."]
    if plain:
        among = "Among the methods that classify each test input alone, " if transductive else ""
        sentences.append(among + _verdict(plain, request))
    if transductive:
        sentences.append(
            f"Among those that first look at the unlabelled test inputs, {_verdict(transductive, request)}"
        )
    caveats = _caveats(group, rule, standings)
    meanings = meanings_in([own.row for own in standings])
    return Findings(dataset_title(group), sentences, caveats, meanings, *_figure([*plain, *transductive], request))


def _standing(row: Row, group: Sequence[Experiment], rule: str, request: Request) -> Standing | None:
    average, experiment = row_of(row.by_domain)[-1], baseline_of(row.experiment, group, request.baseline)
    if average is None:
        return None
    theirs = {own.variant: own for own in rows_of(experiment, rule)} if experiment else {}
    baseline = theirs.get(request.baseline_variant)
    if baseline is None or (baseline.experiment, baseline.variant) == (row.experiment, row.variant):
        return Standing(row, average, baseline, None)
    return Standing(row, average, baseline, differences_of(row, baseline, test_accuracy, request.interval)[-1])


def _verdict(ranking: Sequence[Standing], request: Request) -> str:
    best = ranking[0]
    yardstick, title = best.row.experiment.yardstick, request.title_of(best.row).removesuffix(" *")
    outcome = "does best, with" if len(ranking) > 1 else "has"
    sentence = f"{title} {outcome} an average {yardstick.shown.name} of {best.average.mean:.{yardstick.decimals}f}."
    gain, other = best.gain, best.baseline
    if gain is None and len(ranking) > 1:  # then the runner-up is the measure
        other = ranking[1].row
        gain = differences_of(best.row, other, test_accuracy, request.interval)[-1]
    if gain is None or other is None:
        return sentence
    size = f"{abs(gain.mean):.{yardstick.decimals}f}" + " points" * yardstick.shown.is_fraction
    side = "better" if (gain.mean >= 0) == yardstick.shown.higher_is_better else "worse"
    sentence += f" That is {size} {side} than {request.title_of(other)}"
    if gain.interval is None:
        return f"{sentence}, but there are too few trials to say whether that is chance."
    low, high = (f"{end:+z.{yardstick.decimals}f}" for end in gain.interval)
    is_clear = gain.interval[0] > 0 or gain.interval[1] < 0
    sureness = "which is more than the trials' noise" if is_clear else "which may well be chance"
    return (
        f"{sentence}, {sureness}: over {gain.n_trials} trials, the 95% interval of the difference is {low} to {high}."
    )


def _caveats(group: Sequence[Experiment], rule: str, standings: Sequence[Standing]) -> list[str]:
    caveats = (
        [ORACLE_NOTE] * (rule == "oracle") + fairness_notes(group) + missing_notes(group, rule) + frozen_notes(group)
    )
    for experiment in group[1:]:
        options = [key for key in differing_keys([experiment.setting, group[0].setting]) if "." not in key]
        if experiment.algorithm != group[0].algorithm and (names := options + shared_differences(experiment, group[0])):
            caveats.append(f"{name_of(experiment)} also differs from {name_of(group[0])} in {', '.join(names)}.")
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
    caption = (
        f"Each row's difference from {request.baseline}, averaged over the held-out domains, with its 95% interval."
    )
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
