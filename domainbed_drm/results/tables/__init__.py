"""The tables of `--table`. Each is a function from experiments to a Report."""

from collections.abc import Callable, Sequence

from domainbed_drm.results.experiments import Experiment
from domainbed_drm.results.report import Report, Request
from domainbed_drm.results.tables.benchmark import benchmark
from domainbed_drm.results.tables.compare import compare
from domainbed_drm.results.tables.complexity import complexity
from domainbed_drm.results.tables.hparams import hparams
from domainbed_drm.results.tables.selectors import selectors
from domainbed_drm.results.tables.single_source import single_source
from domainbed_drm.results.tables.train_test import train_test

TABLES: dict[str, Callable[[Sequence[Experiment], Request], Report]] = {
    table.__name__: table for table in (benchmark, train_test, compare, selectors, complexity, hparams, single_source)
}
NEED_DETAILS = ("complexity", "hparams")


def default_reports(experiments: Sequence[Experiment], request: Request) -> list[Report]:
    """The benchmark table, and the source × target table for single-source sweeps."""

    def asked_for_single_source(e: Experiment) -> bool:
        only_such_runs = e.holds_out(len(e.domains) - 1) and not e.holds_out(1)
        return only_such_runs or any(run.single_source for run in e.runs.values())

    single = [e for e in experiments if asked_for_single_source(e)]
    usual = [
        e
        for e in experiments
        if e not in single or any(len(r.test_envs) == 1 and not r.single_source for r in e.runs.values())
    ]
    return [build(chosen, request) for build, chosen in ((benchmark, usual), (single_source, single)) if chosen]
