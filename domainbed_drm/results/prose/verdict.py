"""Which row won, by how much and how surely. The summary, the report and `advise` all say it in these words."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from domainbed_drm.core.errors import abridged, counted
from domainbed_drm.results.reading.yardstick import Yardstick
from domainbed_drm.results.selection.cells import Cell, Difference, row_of, signed, whole_trials
from domainbed_drm.results.selection.experiments import Experiment
from domainbed_drm.results.selection.rows import TRANSDUCTIVE_MARK, Row

_AMONG_PLAIN = "Among the methods that classify each test input alone, "
_AMONG_MARKED = f"Among the methods marked {TRANSDUCTIVE_MARK}, which see the test inputs but no label, "


class Standing(NamedTuple):
    row: Row
    average: Cell


def rankings(rows: Sequence[Row]) -> list[list[Standing]]:
    """Of the plain rows, of the transductive ones, and of those with each number of labels. The best comes first.

    All rest on the same trials, or the winner might lose its paired comparison.
    """
    rows = [row for row in rows if whole_trials(row.by_domain)]
    if not rows:
        return []
    trials = whole_trials([by_trial for row in rows for by_trial in row.by_domain])
    rows = [replace(row, by_domain=[{trial: own[trial] for trial in trials} for own in row.by_domain]) for row in rows]
    standings = [Standing(row, average) for row in rows if (average := row_of(row.by_domain)[-1])]
    standings.sort(key=lambda own: own.average.mean, reverse=rows[0].experiment.yardstick.shown.higher_is_better)
    contests = sorted({own.row.contest for own in standings})
    return [[own for own in standings if own.row.contest == contest] for contest in contests]


def leaders(ranking: Sequence[Standing]) -> list[Row]:
    """The best row, and those that a table shows with the same average."""
    decimals = ranking[0].row.experiment.yardstick.decimals
    return [own.row for own in ranking if round(own.average.mean, decimals) == round(ranking[0].average.mean, decimals)]


def winner_sentences(ranked: Sequence[Sequence[Standing]]) -> list[str]:
    """One for each ranking."""
    if not ranked:
        return ["No trial has every method's result on every domain, so none can be named best."]
    sentences = []
    for ranking in ranked:
        best, *tied = leaders(ranking)
        experiment, yardstick = best.experiment, best.experiment.yardstick
        among = _AMONG_MARKED if best.is_marked else _AMONG_PLAIN * (len(ranked) > 1)
        if best.described.labels:
            among = f"Among the methods with {counted(best.described.labels, 'label')} of the held-out domain, "
        outcome = "does best, with" if len(ranking) > 1 else "has"
        if tied:
            outcome = f"ties with {' and '.join(row.name for row in tied)} for the best, with"
        average = f"an average {yardstick.shown.name} of {ranking[0].average.mean:.{yardstick.decimals}f}"
        where = f" on {abridged(experiment.target_names, 8)}" * experiment.is_partial
        sentences.append(f"{among}{best.name} {outcome} {average}{where}.")
    return sentences


def trials_note(ranked: Sequence[Sequence[Standing]], group: Sequence[Experiment]) -> list[str]:
    """Where the rankings leave out trials that a table counts."""
    shared = ranked[0][0].average.n_trials if ranked else None
    if shared and any(len(experiment.trials) > shared for experiment in group):
        return [f"This rests on the {counted(shared, 'trial')} that every row has finished."]
    return []


def margin(gain: Difference, other: str, yardstick: Yardstick, over: str = "trials") -> str:
    """As in "2.0 points better than ERM, which may well be chance: …"."""
    size = f"{abs(gain.mean):.{yardstick.decimals}f}" + " points" * yardstick.shown.is_fraction
    side = "better" if (gain.mean >= 0) == yardstick.shown.higher_is_better else "worse"
    if gain.interval is None or (gain.n_trials == 2 and not gain.is_clear):
        return f"{size} {side} than {other}, but there are too few {over} to say whether that is chance"
    low, high = (signed(end, yardstick.decimals) for end in gain.interval)
    sureness = f"is more than the {over}' noise" if gain.is_clear else "may well be chance"
    return (
        f"{size} {side} than {other}, which {sureness}: over {gain.n_trials} {over}, the 95% interval of the "
        f"difference is {low} to {high}"
    )
