"""One short table for each dataset, and two sentences that explain it."""

from collections.abc import Sequence

from domainbed_drm.results.cells import row_of
from domainbed_drm.results.experiments import Experiment, by_dataset
from domainbed_drm.results.report import AVERAGE, Entry, Report, Request, Table, for_reading
from domainbed_drm.results.rows import TRANSDUCTIVE_MARK, Row, all_rows, dataset_title, fairness_notes, missing_notes
from domainbed_drm.results.yardstick import Yardstick

_RULE = "training_domain"
_WHAT_IT_SHOWS = "Each column is the {} on a held-out domain, which neither training nor model selection saw."


def summary(experiments: Sequence[Experiment], request: Request) -> Report:
    """Always under training-domain selection."""
    report = Report()
    for group in by_dataset(experiments):
        rows = [(row, row_of(row.by_domain)) for row in all_rows(group, _RULE) if row.is_headline]
        grid: list[list[Entry]] = []
        for row, cells in rows:
            report.add_cells(_RULE, row, cells)
            grid.append([row.title, *for_reading(cells)])
        report.warnings += missing_notes(group, _RULE)
        headers = ["Algorithm", *group[0].domains, AVERAGE]
        yardstick = group[0].yardstick
        averages = [(row, cells[-1].mean) for row, cells in rows if cells[-1]]
        notes = [_WHAT_IT_SHOWS.format(yardstick.shown.name), *_outcome(averages, request.baseline, yardstick)]
        notes += fairness_notes(group)
        report.notes += yardstick.notes() + fairness_notes(group)
        table = Table(
            f"Dataset: {dataset_title(group)}", headers, grid, notes + yardstick.notes(), [], yardstick.decimals
        )
        report.tables.append(table)
    return report


def _outcome(averages: Sequence[tuple[Row, float]], baseline: str, yardstick: Yardstick) -> list[str]:
    if not averages:
        return []
    best, its_average = (max if yardstick.shown.higher_is_better else min)(averages, key=lambda pair: pair[1])
    sentence = f"{best.title} does best, with {its_average:.{yardstick.decimals}f}"
    for row, average in averages:
        if row is not best and (row.experiment.algorithm, row.variant) == (baseline, ""):
            sentence += f" against {row.title}'s {average:.{yardstick.decimals}f}"
    if any(row.is_marked for row, _ in averages):
        sentence += f"; rows marked {TRANSDUCTIVE_MARK} look at that domain's inputs, though never at its labels"
    return [sentence + "."]
