"""The tables of `--table`. Each is a function from experiments to a TableSet."""

from collections.abc import Callable, Sequence

from domainbed_drm.core.errors import InputError, unknown
from domainbed_drm.results.reading.slim import refuse_slim
from domainbed_drm.results.selection.experiments import Experiment, all_runs
from domainbed_drm.results.selection.request import Request
from domainbed_drm.results.selection.rows import Row
from domainbed_drm.results.tables.base import TableSet
from domainbed_drm.results.tables.benchmark import benchmark
from domainbed_drm.results.tables.compare import compare
from domainbed_drm.results.tables.complexity import complexity
from domainbed_drm.results.tables.gains import gains
from domainbed_drm.results.tables.hparams import hparams
from domainbed_drm.results.tables.mixture import mixture
from domainbed_drm.results.tables.selectors import selectors
from domainbed_drm.results.tables.single_source import single_source
from domainbed_drm.results.tables.summary import summary
from domainbed_drm.results.tables.train_test import train_test

TABLES: dict[str, Callable[[Sequence[Experiment], Request], TableSet]] = {
    table.__name__: table
    for table in (
        benchmark,
        summary,
        train_test,
        compare,
        gains,
        selectors,
        mixture,
        complexity,
        hparams,
        single_source,
    )
}
NEED_DETAILS = ("mixture", "complexity", "hparams")
OF_SLIM_PACKS = ("benchmark", "summary", "compare", "gains", "single_source")


def build_table(name: str, experiments: Sequence[Experiment], request: Request) -> TableSet:
    if name not in OF_SLIM_PACKS:
        refuse_slim(all_runs(experiments), f"the table {name}")
    return TABLES[name](experiments, request)


def check_row_names(experiments: Sequence[Experiment], request: Request, sets: Sequence[TableSet]) -> None:
    rows = [Row(experiment, variant) for experiment in experiments for variant in experiment.described]
    given = sorted({name for built in sets for name in built.given_names})
    for name in (*request.rows, *request.renamed):
        if name not in given and not any(name in row.spellings for row in rows):
            raise unknown("row", name, [*(row.usual_name for row in rows), *given])
    new_names = [name.strip() for name in request.renamed.values()]
    names = [{(row.name, row.usual_name) for row in table.of} for built in sets for table in built.tables]
    if "" in new_names or len(set(new_names)) < len(new_names) or any(len(dict(own)) < len(own) for own in names):
        raise InputError("--rename needs a name of its own for each row")
    if request.rows and not any(table.of for built in sets for table in built.tables):
        raise InputError("this table has none of the rows that --rows names; without that flag, it shows those it has")


def default_tables(experiments: Sequence[Experiment], request: Request) -> list[TableSet]:
    """The benchmark table, and the source × target table for single-source sweeps."""
    single, usual = [], []
    for experiment in experiments:
        runs = experiment.runs.values()
        has_only_one_source = experiment.holds_out(len(experiment.domains) - 1) and not experiment.holds_out(1)
        if has_only_one_source or any(run.single_source for run in runs):
            single.append(experiment)
        if experiment not in single or any(len(run.test_envs) == 1 and not run.single_source for run in runs):
            usual.append(experiment)
    return [build(chosen, request) for build, chosen in ((benchmark, usual), (single_source, single)) if chosen]
