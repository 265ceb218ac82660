"""The report's opening: the verdict, a figure of the gains, and what makes the comparison unfair."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from domainbed_drm.core.spec.identity import differing_keys
from domainbed_drm.results.prose.cautions import DIVERGED_NOTE, ORACLE_NOTE, cautions
from domainbed_drm.results.prose.gaps import missing_notes
from domainbed_drm.results.prose.glossary import meanings_in
from domainbed_drm.results.prose.settings import fairness_notes, frozen_notes
from domainbed_drm.results.prose.verdict import Standing, leaders, margin, rankings, trials_note, winner_sentences
from domainbed_drm.results.selection.cells import Difference, on_test, signed
from domainbed_drm.results.selection.differences import baseline_of, differences_of, paired_rows, shared_differences
from domainbed_drm.results.selection.experiments import Experiment
from domainbed_drm.results.selection.request import Request
from domainbed_drm.results.selection.rows import Row, all_rows, dataset_title, name_of


class _Gain(NamedTuple):
    size: Difference
    over: str  # the other row's title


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
    shown = [row for row in all_rows(group, rule) if request.shows(row)]
    ranked = rankings(shown)
    standings = [own for ranking in ranked for own in ranking]
    gains = _gains([own.row for own in standings], group, rule, request)
    sentences = winner_sentences(ranked)
    for place, ranking in enumerate(ranked):
        best, *tied = leaders(ranking)
        gain = gains.get(best.title)
        if gain is None and len(ranking) > 1 and not tied:  # then the runner-up is the measure
            gain = _gain(best, ranking[1].row, request)
        if gain:
            sentences[place] += f" That is {margin(gain.size, gain.over, best.experiment.yardstick)}."
    caveats = cautions(group, shown, rule) + _caveats(group, rule, standings) + trials_note(ranked, group)
    meanings = meanings_in([own.row for own in standings], with_algorithms=True)
    return Findings(dataset_title(group), sentences, caveats, meanings, *_figure(standings, gains, request))


def _gains(rows: Sequence[Row], group: Sequence[Experiment], rule: str, request: Request) -> dict[str, _Gain]:
    """By title, of the rows that have a baseline."""
    baselines = {}
    for experiment in group:
        if baseline := baseline_of(experiment, group, request.baseline):
            for row, other in paired_rows(experiment, baseline, rule, request.baseline_variant):
                baselines[experiment, row.variant] = other
    pairs = ((row, baselines.get((row.experiment, row.variant))) for row in rows)
    gains = {row.title: _gain(row, other, request) for row, other in pairs if other}
    return {title: gain for title, gain in gains.items() if gain}


def _gain(row: Row, other: Row, request: Request) -> _Gain | None:
    size = differences_of(row, other, on_test, request.interval)[-1]
    return _Gain(size, other.title) if size else None


def _caveats(group: Sequence[Experiment], rule: str, standings: Sequence[Standing]) -> list[str]:
    caveats = [ORACLE_NOTE] * (rule == "oracle")
    caveats += fairness_notes(group) + missing_notes(group, rule) + frozen_notes(group)
    for experiment in group[1:]:
        options = [key for key in differing_keys([experiment.setting, group[0].setting]) if "." not in key]
        if experiment.algorithm != group[0].algorithm and (names := options + shared_differences(experiment, group[0])):
            caveats.append(f"{name_of(experiment)} also differs from {name_of(group[0])} in {', '.join(names)}.")
    if any(own.average.diverged for own in standings):
        caveats.append(DIVERGED_NOTE)
    if any(own.row.described.labels for own in standings):
        caveats.append("Rows marked * have seen the test inputs, and those with @N also N labels of other samples.")
    elif any(own.row.is_marked for own in standings):
        caveats.append("Rows marked * have seen the test inputs, though no label. The others had no such chance.")
    if len(standings) > 2:
        caveats.append(f"The best of {len(standings)} rows is picked by its test result, which flatters it a little.")
    return list(dict.fromkeys(caveats))


def _figure(
    standings: Sequence[Standing], gains: Mapping[str, _Gain], request: Request
) -> tuple[str, list[Bar], float | None]:
    """The gains over the baseline or, where there is none, the averages."""
    if gains:
        spans = [(row, gain.size.mean, gain.size.interval) for row, _ in standings if (gain := gains.get(row.title))]
        against = {gain.over for gain in gains.values()}
        name = against.pop() if len(against) == 1 else f"its counterpart in {request.baseline_name}"
        caption = f"Each row's difference from {name}, averaged over the held-out domains. The upright line marks 0"
        caption += ", and the others 95% intervals." if any(interval for *_, interval in spans) else "."
    else:
        spans = [(row, average.mean, None) for row, average in standings]
        caption = "Each row's average over the held-out domains."
    ends = [0.0, *(end for _, mean, interval in spans for end in interval or [mean])]

    def place(value: float) -> float:
        return round(2 + 96 * (value - min(ends)) / (max(ends) - min(ends) or 1), 1)

    bars = []
    for row, mean, interval in spans:
        decimals = row.experiment.yardstick.decimals
        text = signed(mean, decimals) if gains else f"{mean:.{decimals}f}"
        low, high = interval or (mean, mean)
        bars.append(Bar(row.title, text, place(low), place(mean), place(high), row.is_marked))
    return caption, bars, place(0) if gains else None
