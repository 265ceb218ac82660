"""Source × target, from the runs that train on one domain alone."""

from collections.abc import Sequence
from itertools import product

from domainbed_drm.core.errors import InputError
from domainbed_drm.results.prose.gaps import missing_note, unscored_notes
from domainbed_drm.results.selection.cells import row_of
from domainbed_drm.results.selection.experiments import AVERAGE, Experiment, by_dataset
from domainbed_drm.results.selection.request import Request
from domainbed_drm.results.selection.rows import Row, dataset_title
from domainbed_drm.results.selection.rules import select
from domainbed_drm.results.tables.base import CELL_COLUMNS, ROW_COLUMNS, Shown, TableSet, for_reading


def single_source(experiments: Sequence[Experiment], request: Request) -> TableSet:
    eligible = [e for e in experiments if e.holds_out(len(e.domains) - 1)]
    if not eligible:
        raise InputError("--table single_source needs runs with one source domain (launch --single_source)")
    built = TableSet(request=request, columns=(*ROW_COLUMNS, "source_env", "test_env", *CELL_COLUMNS))
    if "leave_one_out" in request.rules:
        built.notes.append("Leave-one-out selection needs a second source, so single-source runs have none.")
    for rule in (rule for rule in request.rules if rule != "leave_one_out"):
        for group in by_dataset(eligible):
            _add_dataset(built, rule, group)
    return built


def _add_dataset(built: TableSet, rule: str, group: Sequence[Experiment]) -> None:
    domains = range(len(group[0].domains))
    held_out = [tuple(domain for domain in domains if domain != source) for source in domains]
    shown, missing = [], []
    for experiment in group:
        missing += missing_note(experiment, held_out) + unscored_notes(experiment, rule, held_out)
        # With one source, an algorithm's own variants all predict alike.
        variants = [name for name, variant in experiment.described.items() if not name or variant.is_add_on]
        for variant, (source, targets) in product(variants, enumerate(held_out)):
            by_target = [select(experiment, rule, targets, target).get(variant, {}) for target in targets]
            row = Row(experiment, variant, by_target, experiment.domains[source])
            cells = row_of(by_target)
            for column, cell in zip([*(experiment.domains[target] for target in targets), AVERAGE], cells, strict=True):
                built.add_cell(rule, row, column, cell, source_env=row.source)
            entries = for_reading(cells)
            shown.append(Shown(row, [row.source, *entries[:source], "-", *entries[source:]]))
    title = f"Dataset: {dataset_title(group)}, single source (rows) × target (columns)"
    headers = ["Algorithm", "Source", *group[0].domains, AVERAGE]
    built.add_table(title, rule, headers, shown, built.explain(group, rule, [row.of for row in shown], missing))
