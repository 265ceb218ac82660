"""Every variant of each algorithm that has any: selector × scope × γ, the uniform ensemble and single heads."""

from collections.abc import Sequence

from domainbed_drm.errors import InputError
from domainbed_drm.results.cells import row_of
from domainbed_drm.results.experiments import Experiment
from domainbed_drm.results.report import AVERAGE, Entry, Report, Request, for_reading
from domainbed_drm.results.rows import TRANSDUCTIVE_MARK, rows_of
from domainbed_drm.variants import UNIFORM

_NOTES = [
    "Each variant is selected on its own validation accuracy; in auto-*, so is the variant.",
    "-gN: soft weights at gamma = N. headN: that head alone, numbered in the order of the source domains.",
]


def selectors(experiments: Sequence[Experiment], request: Request) -> Report:
    with_variants = [experiment for experiment in experiments if experiment.variants != [""]]
    if not with_variants:
        raise InputError("--table selectors needs finished runs of an algorithm with variants, such as DRM")
    report = Report()
    for rule in request.rules:
        for experiment in with_variants:
            rows = [(row, row_of(row.by_domain)) for row in rows_of(experiment, rule)[1:]]
            uniform = next((cells[-1] for row, cells in rows if row.variant == UNIFORM), None)
            shown: list[list[Entry]] = []
            for row, cells in rows:
                report.add_cells(rule, row, cells)
                shown.append([row.variant + f" {TRANSDUCTIVE_MARK}" * row.is_transductive, *for_reading(cells)])
                if uniform:
                    shown[-1].append(cells[-1] and f"{cells[-1].mean - uniform.mean:+z.1f}")
            headers = ["Variant", *experiment.domains, AVERAGE, *["Over uniform"] * bool(uniform)]
            report.add_table(experiment.name, rule, headers, shown, _NOTES + report.explain([experiment], rule))
    return report
