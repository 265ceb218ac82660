"""One short table for each dataset, which says who won."""

from collections.abc import Sequence

from domainbed_drm.results.prose.gaps import missing_notes
from domainbed_drm.results.prose.settings import fairness_notes
from domainbed_drm.results.prose.verdict import rankings, trials_note, winner_sentences
from domainbed_drm.results.selection.cells import row_of
from domainbed_drm.results.selection.experiments import Experiment, by_dataset
from domainbed_drm.results.selection.request import Request
from domainbed_drm.results.selection.rows import all_rows, dataset_title
from domainbed_drm.results.tables.base import Shown, TableSet, for_reading

_RULE = "training_domain"
_WHAT_IT_SHOWS = "Each column is the {} on a held-out domain, which neither training nor model selection saw."


def summary(experiments: Sequence[Experiment], request: Request) -> TableSet:
    """Always under training-domain selection."""
    built = TableSet(request=request)
    for group in by_dataset(experiments):
        rows = [(row, row_of(row.by_domain)) for row in all_rows(group, _RULE) if request.shows(row)]
        for row, cells in rows:
            built.add_cells(_RULE, row, cells)
        built.warnings += missing_notes(group, _RULE)
        headers, yardstick = ["Algorithm", *group[0].columns], group[0].yardstick
        shown = [Shown(row, for_reading(cells)) for row, cells in rows]
        table = built.add_bare_table(f"Dataset: {dataset_title(group)}", headers, shown, ranked=True)
        ranked = rankings([row for row, _ in rows])
        notes = [
            _WHAT_IT_SHOWS.format(yardstick.shown.name),
            " ".join(winner_sentences(ranked) + trials_note(ranked, group)),
        ]
        notes += built.caution(group, [row for row, _ in rows], _RULE)
        table.notes = notes + fairness_notes(group) + table.notes
        built.notes += yardstick.notes() + fairness_notes(group)
    return built
