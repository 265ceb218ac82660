"""python results/rebuild.py [PACK ...]

Builds every table and figure of the packs into results/built/, and renews those that the two READMEs show.
Without a PACK it does all of them, and the figure of `study mixture`.
"""

import json
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
from tabulate import tabulate

from domainbed_drm.cli.study import mixture as mixture_study
from domainbed_drm.core.errors import InputError, log
from domainbed_drm.results.figures import draw_figures
from domainbed_drm.results.figures.heads import by_domain_and_head, prediction_entropy
from domainbed_drm.results.figures.plotting import save_figure
from domainbed_drm.results.reading.loading import load_runs
from domainbed_drm.results.rendering.formats import as_markdown, render
from domainbed_drm.results.selection.cells import signed
from domainbed_drm.results.selection.differences import t_interval
from domainbed_drm.results.selection.experiments import Experiment, all_runs, by_dataset
from domainbed_drm.results.selection.grouping import group_runs
from domainbed_drm.results.selection.request import Request
from domainbed_drm.results.selection.rows import Row, rename, rows_of
from domainbed_drm.results.tables import build_table, check_row_names
from domainbed_drm.results.tables.base import Table

HERE = Path(__file__).parent
READMES = (HERE.parent / "README.md", HERE / "README.md")
# In a README, a table stands between two such comments, and comes from the pack that the first names. The arguments of
# shown_table may follow, as in <!-- gains of suite {"rows": ["CORAL"], "columns": ["Mean", "Worst", "Wins"]} -->
_SHOWN_TABLE = re.compile(r"(<!-- (\w+) of (\w+) (\{.*?\} )?-->)\n.*?<!-- end -->", re.DOTALL)
USUAL = Request(rules=["training_domain", "oracle"], quoted=True)
BASELINES = {
    "": ("ERM", ""),
    "_irm": ("IRM", ""),
    "_drm": ("DRM", ""),
    "_uniform": ("DRM", "uniform"),
    "_pem_batch": ("DRM", "pem-batch"),
    "_pem_sample": ("DRM", "pem-sample"),
}
# By file name: the table, and what it is asked for.
FILES = {
    f"{table}.md": (table, USUAL)
    for table in ("benchmark", "summary", "gains", "train_test", "selectors", "mixture", "complexity", "hparams")
} | {
    f"compare{suffix}.{ending}": ("compare", replace(USUAL, baseline=baseline, baseline_variant=variant))
    for suffix, (baseline, variant) in BASELINES.items()
    for ending in ("csv", "md")
}


def experiments_in(pack: Path, metric: str = "accuracy") -> list[Experiment]:
    return _loaded(pack, metric)


@cache
def _loaded(pack: Path, metric: str) -> list[Experiment]:
    return group_runs(*load_runs([pack], details=True, metric=metric), include_incomplete=False)


def tables(experiments: Sequence[Experiment], files: Iterable[str] = FILES) -> Iterator[tuple[str, str]]:
    """The name and text of each of these files, and of the table of entropies, which only this script builds."""
    for name in files:
        table, request = FILES[name]
        with suppress(InputError):  # the pack lacks that baseline or a mixture, or is slim
            report = build_table(table, experiments, request)
            yield name, render([report], "csv" if name.endswith("csv") else "markdown") + "\n"
    if is_slim(experiments) or len(by_dataset(experiments)) > 1:
        return
    by_name = {experiment.algorithm: experiment for experiment in experiments}
    if by_name.keys() >= {"ERM", "DRM"}:
        yield "entropy.md", entropy_table(by_name["ERM"], by_name["DRM"])


def with_fresh_tables(text: str) -> str:
    """A README's text. Its tables are under training-domain selection, and come without their titles and notes."""

    def fresh(found: re.Match[str]) -> str:
        comment, name, pack, options = found.groups()
        return f"{comment}\n\n{shown_table(name, HERE / f'{pack}.pack', **json.loads(options or '{}'))}\n\n<!-- end -->"

    return _SHOWN_TABLE.sub(fresh, text)


def shown_table(name: str, pack: Path, columns: Sequence[str] = (), beside: Sequence[str] = (), **asked: Any) -> str:
    """In Markdown, with only these columns, and then the datasets' columns of the packs `beside`."""
    table = _table_of(name, pack, **asked)
    if columns:
        places = [0, *map(table.headers.index, columns)]
        table.headers, table.rows = [table.headers[0], *columns], [[row[p] for p in places] for row in table.rows]
    for other in beside:
        further = _table_of(name, pack.with_stem(other), **asked)
        own = slice(1, 1 + len(by_dataset(experiments_in(pack.with_stem(other)))))
        entries = {row[0]: row[own] for row in further.rows}
        table.headers = [*table.headers, *further.headers[own]]
        table.rows = [[*row, *entries[row[0]]] for row in table.rows]
    return as_markdown([table]).split("\n\n")[1]


def _table_of(name: str, pack: Path, metric: str = "accuracy", datasets: Sequence[str] = (), **asked: Any) -> Table:
    """`asked` has fields of a Request, such as rows."""
    experiments = [e for e in experiments_in(pack, metric) if not datasets or e.dataset in datasets]
    if absent := set(datasets) - {e.dataset for e in experiments}:
        raise InputError(f"{pack} has no runs on {', '.join(sorted(absent))}")
    request = Request(["training_domain"], **asked)
    rename(experiments, request.renamed)
    built = build_table(name, experiments, request)
    check_row_names(experiments, request, [built])
    rename(experiments, {})  # they are cached
    return replace(built.tables[0], notes=[])


def is_slim(experiments: Sequence[Experiment]) -> bool:
    return any(run.slim for run in all_runs(experiments))


def entropy_table(erm: Experiment, drm: Experiment) -> str:
    """The differences that Figure 3 shows, with intervals."""
    lines = []
    for rule in USUAL.rules:
        rows = rows_of(erm, rule)[0], rows_of(drm, rule)[0]
        by_trial = [_entropy_gaps(*(_of_trial(row, trial) for row in rows)) for trial in drm.trials]
        lines.append([rule, *map(_with_interval, zip(*by_trial, strict=True))])
    headers = [f"{domain}: own head less its surest rival" for domain in drm.domains]
    headers += ["DRM less ERM, sources", "DRM less ERM, held out"]
    title = "### Differences of mean entropy, in nats, with 95% t intervals over trials"
    return f"{title}\n\n{tabulate(lines, ['Selection', *headers], 'github')}\n"


def _of_trial(row: Row, trial: int) -> Row:
    return replace(row, by_domain=[{trial: by_trial[trial]} for by_trial in row.by_domain])


def _entropy_gaps(erm: Row, drm: Row) -> list[float]:
    """A domain's own head is set against the others of the same model."""
    gaps: list[list[float]] = [[] for _ in drm.by_domain]
    for model in drm.models:
        entropies = by_domain_and_head(drm, [model], "entropy", len(gaps))
        for source in model.run.sources:
            gaps[source].append(entropies[source, source] - np.nanmin(np.delete(entropies[source], source)))
    return [*map(fmean, gaps), *np.subtract(prediction_entropy(drm), prediction_entropy(erm))]


def _with_interval(values: Sequence[float]) -> str:
    mean, *ends = (signed(number, 3) for number in (fmean(values), *(t_interval(values) or ())))
    return f"{mean} [{', '.join(ends)}]" if ends else mean


def main() -> None:
    log.setLevel("ERROR")  # the tables carry their own notes
    for pack in [*map(Path, sys.argv[1:])] or sorted(HERE.glob("*.pack")):
        folder, experiments = HERE / "built" / pack.stem, experiments_in(pack)
        folder.mkdir(parents=True, exist_ok=True)
        for name, text in tables(experiments):
            (folder / name).write_text(text, encoding="utf-8")
        for figure in () if is_slim(experiments) else draw_figures(experiments, USUAL.rules):
            save_figure(figure, folder)
        print(f"Rebuilt {folder}", file=sys.stderr)
    if not sys.argv[1:]:
        _, drawing = mixture_study.run(seed=0)
        (HERE / "figures/study_mixture.png").write_bytes(drawing.image("png"))
    for readme in READMES:
        readme.write_text(with_fresh_tables(readme.read_text("utf-8")), encoding="utf-8")


if __name__ == "__main__":
    main()
