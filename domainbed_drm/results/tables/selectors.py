"""Every variant of each algorithm that has any: selector × scope × γ, the uniform ensemble and single heads."""

from collections.abc import Sequence
from itertools import product

from domainbed_drm.core.errors import InputError
from domainbed_drm.core.variants import Family
from domainbed_drm.results.selection.cells import row_of, signed
from domainbed_drm.results.selection.experiments import Experiment
from domainbed_drm.results.selection.request import Request
from domainbed_drm.results.selection.rows import rows_of
from domainbed_drm.results.tables.base import Shown, TableSet, for_reading

_NOTES = [
    "A variant that the runs scored is selected on its own validation accuracy; in auto-*, so is the variant.",
    "-gN: soft weights at gamma = N. headN: that head alone, numbered in the order of the source domains.",
]
_HALVED = "Halving kept the draws that the default table's variants needed. The others choose among those draws."


def selectors(experiments: Sequence[Experiment], request: Request) -> TableSet:
    with_variants = [e for e in experiments if any(name and not own.is_add_on for name, own in e.described.items())]
    if not with_variants:
        raise InputError("--table selectors needs finished runs of an algorithm with variants, such as DRM")
    built = TableSet(request=request)
    for rule, experiment in product(request.rules, with_variants):
        rows = [(row, row_of(row.by_domain)) for row in rows_of(experiment, rule) if row.variant]
        uniform = next((cells[-1] for row, cells in rows if row.described.family == Family.ENSEMBLE), None)
        shown = []
        for row, cells in rows:
            built.add_cells(rule, row, cells)
            entries = for_reading(cells)
            if uniform:
                entries.append(cells[-1] and signed(cells[-1].mean - uniform.mean, experiment.yardstick.decimals))
            shown.append(Shown(row, entries, row.marked(row.variant)))
        headers = ["Variant", *experiment.columns] + ["Over uniform"] * bool(uniform)
        notes = _NOTES + [_HALVED] * bool(experiment.stopped)
        notes += built.explain([experiment], rule, [row for row, _ in rows])
        built.add_table(experiment.name, rule, headers, shown, notes, ranked=True)
    return built
