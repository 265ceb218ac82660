"""Rebuild every table and figure of this folder from its packed records: python results/rebuild.py [PACK ...]"""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import numpy as np
from tabulate import tabulate

from domainbed_drm.core.errors import log
from domainbed_drm.results.bootstrap import bootstrap_interval
from domainbed_drm.results.collect import render
from domainbed_drm.results.experiments import Experiment, group_runs
from domainbed_drm.results.figures import draw_figures
from domainbed_drm.results.figures.heads import by_domain_and_head, prediction_entropy
from domainbed_drm.results.loading import load_runs
from domainbed_drm.results.plotting import save_figure
from domainbed_drm.results.report import Request
from domainbed_drm.results.rows import Row, rows_of
from domainbed_drm.results.tables import TABLES

HERE = Path(__file__).parent
USUAL = Request(rules=["training_domain", "oracle"], quoted=True)
# By file name: the table, and what it is asked for.
FILES = {
    f"{table}.md": (table, USUAL)
    for table in ("benchmark", "train_test", "selectors", "complexity", "hparams", "compare")
} | {
    "compare.csv": ("compare", USUAL),
    "compare_irm.md": ("compare", replace(USUAL, baseline="IRM")),
    "compare_irm.csv": ("compare", replace(USUAL, baseline="IRM")),
    "compare_drm.md": ("compare", replace(USUAL, baseline="DRM")),
    "compare_drm.csv": ("compare", replace(USUAL, baseline="DRM")),
    "compare_uniform.md": ("compare", replace(USUAL, baseline="DRM", baseline_variant="uniform")),
    "compare_pem_batch.md": ("compare", replace(USUAL, baseline="DRM", baseline_variant="pem-batch")),
    "compare_pem_sample.md": ("compare", replace(USUAL, baseline="DRM", baseline_variant="pem-sample")),
}


def experiments_in(pack: Path) -> list[Experiment]:
    return group_runs(*load_runs([pack], details=True), include_incomplete=False)


def tables(experiments: Sequence[Experiment]) -> Iterator[tuple[str, str]]:
    """Each file's name and text."""
    by_name = {experiment.algorithm: experiment for experiment in experiments}
    for name, (table, request) in FILES.items():
        if table != "compare" or (request.baseline in by_name and len(by_name) > 1):
            yield (
                name,
                render([TABLES[table](experiments, request)], "csv" if name.endswith("csv") else "markdown") + "\n",
            )
    if by_name.keys() >= {"ERM", "DRM"}:
        yield "entropy.md", entropy_table(by_name["ERM"], by_name["DRM"])


def entropy_table(erm: Experiment, drm: Experiment) -> str:
    """The differences that Figure 3 shows, with intervals."""
    lines = []
    for rule in USUAL.rules:
        rows = rows_of(erm, rule)[0], rows_of(drm, rule)[0]
        by_trial = [_entropy_gaps(*(_of_trial(row, trial) for row in rows)) for trial in drm.trials]
        lines.append([rule, *map(_with_interval, zip(*by_trial, strict=True))])
    headers = [f"{domain}: own head less its surest rival" for domain in drm.domains]
    headers += ["DRM less ERM, sources", "DRM less ERM, held out"]
    title = "### Differences of mean entropy, in nats, with 95% bootstrap intervals over trials"
    return f"{title}\n\n{tabulate(lines, ['Selection', *headers], 'github')}\n"


def _of_trial(row: Row, trial: int) -> Row:
    return replace(row, by_domain=[{trial: by_trial[trial]} for by_trial in row.by_domain])


def _entropy_gaps(erm: Row, drm: Row) -> list[float]:
    """A domain's own head is set against the others of the same model."""
    gaps: list[list[float]] = [[] for _ in drm.by_domain]
    for model in (model for by_trial in drm.by_domain for model in by_trial.values()):
        entropies = by_domain_and_head(drm, [model], "entropy", len(gaps))
        for source in model.run.sources:
            gaps[source].append(entropies[source, source] - np.nanmin(np.delete(entropies[source], source)))
    return [*map(fmean, gaps), *np.subtract(prediction_entropy(drm), prediction_entropy(erm))]


def _with_interval(values: Sequence[float]) -> str:
    interval = bootstrap_interval(values)
    return f"{fmean(values):+.3f}" + (" [{:+.3f}, {:+.3f}]".format(*interval) if interval else "")


def main() -> None:
    log.setLevel("ERROR")  # the tables carry their own notes
    for pack in [*map(Path, sys.argv[1:])] or sorted(HERE.glob("*.pack")):
        folder, experiments = pack.with_suffix(""), experiments_in(pack)
        (folder / "figures").mkdir(parents=True, exist_ok=True)
        for name, text in tables(experiments):
            (folder / name).write_text(text, encoding="utf-8")
        for figure in draw_figures(experiments, USUAL.rules):
            save_figure(figure, folder / "figures")
        print(f"Rebuilt {folder}", file=sys.stderr)


if __name__ == "__main__":
    main()
