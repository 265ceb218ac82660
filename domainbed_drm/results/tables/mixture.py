"""Which sources explain each held-out domain, and how well."""

from collections.abc import Sequence
from itertools import product

from domainbed_drm.core.errors import InputError
from domainbed_drm.core.variants import LOW_R2, Family
from domainbed_drm.results.cells import cell_of
from domainbed_drm.results.experiments import Experiment, by_dataset
from domainbed_drm.results.mixtures import FittedMixture, fitted_mixture, mixture_rows
from domainbed_drm.results.report import ROW_COLUMNS, Report, Request, Shown
from domainbed_drm.results.rows import Row, all_rows, dataset_title

_COLUMNS = ("test_env", "source_env", "weight", "weight_stderr", "r2", "r2_stderr", "n_trials")
_NOTES = [
    "Each source's weight in the selected models, as the mean over trials and its standard error. Weights sum to 1; a "
    "negative one means that the held-out domain is no plain blend of the sources.",
    f"R2: how much of what sets the held-out inputs apart a mixture explains. Below {LOW_R2} the weights are unsure.",
]


def mixture(experiments: Sequence[Experiment], request: Request) -> Report:
    if not any(v.family == Family.MIXTURE for experiment in experiments for v in experiment.described.values()):
        raise InputError("--table mixture needs finished runs that scored a mixture, as DRM's do since version 0.2")
    report = Report(request=request, columns=(*ROW_COLUMNS, *_COLUMNS))
    for rule, group in product(request.rules, by_dataset(experiments)):
        domains, shown = group[0].domains, []
        for row, target in product(mixture_rows(all_rows(group, rule)), range(len(domains))):
            if fitted := fitted_mixture(row, target):
                _add_lines(report, rule, row, target, fitted)
                numbers = [cell or "-" for cell in (*fitted.weights, fitted.r2)]
                shown.append(Shown(row, [domains[target], *numbers, cell_of(row.by_domain[target])]))
        headers = ["Algorithm", "Held out", *domains, "R2", f"Test {group[0].yardstick.shown.name}"]
        notes = _NOTES + report.explain(group, rule)
        title = f"Dataset: {dataset_title(group)}, weights of the sources"
        table = report.add_table(title, rule, headers, shown, notes)
        table.decimals = max(2, table.decimals)
    return report


def _add_lines(report: Report, rule: str, row: Row, target: int, fitted: FittedMixture) -> None:
    domains, r2 = row.experiment.domains, fitted.r2
    for source, weight in zip(domains, fitted.weights, strict=True):
        if weight:
            values = (domains[target], source, weight.mean, weight.stderr, r2.mean, r2.stderr, r2.n_trials)
            report.add_line(rule, row, **dict(zip(_COLUMNS, values, strict=True)))
