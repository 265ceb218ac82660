"""One short table for each dataset, and two sentences that explain it."""

from collections.abc import Sequence

from domainbed_drm.results.cells import row_of
from domainbed_drm.results.experiments import Experiment, by_dataset
from domainbed_drm.results.notes import fairness_notes, missing_notes
from domainbed_drm.results.report import AVERAGE, Report, Request, Shown, for_reading
from domainbed_drm.results.rows import TRANSDUCTIVE_MARK, Row, all_rows, dataset_title
from domainbed_drm.results.yardstick import Yardstick

_RULE = "training_domain"
_WHAT_IT_SHOWS = "Each column is the {} on a held-out domain, which neither training nor model selection saw."


def summary(experiments: Sequence[Experiment], request: Request) -> Report:
    """Always under training-domain selection."""
    report = Report(request=request)
    for group in by_dataset(experiments):
        rows = [(row, row_of(row.by_domain)) for row in all_rows(group, _RULE) if request.shows(row)]
        for row, cells in rows:
            report.add_cells(_RULE, row, cells)
        report.warnings += missing_notes(group, _RULE)
        headers, yardstick = ["Algorithm", *group[0].domains, AVERAGE], group[0].yardstick
        shown = [Shown(row, for_reading(cells)) for row, cells in rows]
        table = report.new_table(f"Dataset: {dataset_title(group)}", headers, shown, ranked=True)
        averages = [(row, cells[-1].mean) for row, cells in rows if cells[-1]]
        notes = [_WHAT_IT_SHOWS.format(yardstick.shown.name), *_outcome(averages, request, yardstick)]
        table.notes = notes + fairness_notes(group) + table.notes
        report.notes += yardstick.notes() + fairness_notes(group)
    return report


def _outcome(averages: Sequence[tuple[Row, float]], request: Request, yardstick: Yardstick) -> list[str]:
    if not averages:
        return []
    best, its_average = (max if yardstick.shown.higher_is_better else min)(averages, key=lambda pair: pair[1])
    sentence = f"{request.title_of(best)} does best, with {its_average:.{yardstick.decimals}f}"
    for row, average in averages:
        if row is not best and (row.experiment.algorithm, row.variant) == (request.baseline, ""):
            sentence += f" against {request.title_of(row)}'s {average:.{yardstick.decimals}f}"
    if any(row.is_marked for row, _ in averages):
        sentence += f"; rows marked {TRANSDUCTIVE_MARK} look at that domain's inputs, though never at its labels"
    return [sentence + "."]
