"""Which sources explain each held-out domain, and how well."""

from collections.abc import Sequence
from itertools import product

from domainbed_drm.core.errors import InputError
from domainbed_drm.core.variants import LOW_R2, Family
from domainbed_drm.results.selection.cells import Cell, cell_of
from domainbed_drm.results.selection.experiments import Experiment, by_dataset
from domainbed_drm.results.selection.mixtures import FittedMixture, fitted_mixture, mixture_rows
from domainbed_drm.results.selection.request import Request
from domainbed_drm.results.selection.rows import Row, all_rows, dataset_title
from domainbed_drm.results.tables.base import ROW_COLUMNS, Shown, TableSet

_COLUMNS = ("test_env", "source_env", "weight", "weight_stderr", "r2", "r2_stderr", "n_trials", "test", "test_stderr")
_NOTES = [
    "Each source's weight in the selected models, as the mean over trials and its standard error. Weights sum to 1; a "
    "negative one means that the held-out domain is no plain blend of the sources.",
    f"R2: how much of what sets the held-out inputs apart a mixture explains. Below {LOW_R2} the weights are unsure.",
]


def mixture(experiments: Sequence[Experiment], request: Request) -> TableSet:
    if not any(v.family == Family.MIXTURE for experiment in experiments for v in experiment.described.values()):
        raise InputError("--table mixture needs finished runs that scored a mixture, as DRM's do since version 0.2")
    built = TableSet(request=request, columns=(*ROW_COLUMNS, *_COLUMNS))
    for rule, group in product(request.rules, by_dataset(experiments)):
        domains, shown, rows = group[0].domains, [], mixture_rows(all_rows(group, rule))
        for row, target in product(rows, group[0].targets):
            if fitted := fitted_mixture(row, target):
                test = cell_of(row.on(target))
                _add_lines(built, rule, row, target, fitted, test)
                numbers = [cell or "-" for cell in (*fitted.weights, fitted.r2)]
                shown.append(Shown(row, [domains[target], *numbers, test]))
        notes = _NOTES + built.explain(group, rule, rows)
        if shown:  # else the warnings say why not
            headers = ["Algorithm", "Held out", *domains, "R2", f"Test {group[0].yardstick.shown.name}"]
            built.add_table(f"Dataset: {dataset_title(group)}, weights of the sources", rule, headers, shown, notes)
    return built


def _add_lines(built: TableSet, rule: str, row: Row, target: int, fitted: FittedMixture, test: Cell | None) -> None:
    domains, r2 = row.experiment.domains, fitted.r2
    of_target = r2.mean, r2.stderr, r2.n_trials, test and test.mean, test and test.stderr
    for source, weight in zip(domains, fitted.weights, strict=True):
        if weight:
            values = (domains[target], source, weight.mean, weight.stderr, *of_target)
            built.add_line(rule, row, **dict(zip(_COLUMNS, values, strict=True)))
