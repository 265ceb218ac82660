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
    """Transductive rows don't compete with the others."""
    clauses = []
    among = {
        False: "of the unmarked rows, " * any(row.is_marked for row, _ in averages),
        True: f"of the rows marked {TRANSDUCTIVE_MARK}, which see that domain's inputs but no label, ",
    }
    for is_marked in (False, True):
        if own := [(row, average) for row, average in averages if row.is_marked == is_marked]:
            best, average = (max if yardstick.shown.higher_is_better else min)(own, key=lambda pair: pair[1])
            title = request.title_of(best).removesuffix(f" {TRANSDUCTIVE_MARK}")
            clauses.append(f"{among[is_marked]}{title} does best, with {average:.{yardstick.decimals}f}")
    return [f"On average, {'; '.join(clauses)}."] if clauses else []
