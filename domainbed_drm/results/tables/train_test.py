"""The layout of the paper's Table 1: the selected model's accuracy on its sources beside that on the test."""

from collections.abc import Sequence
from functools import partial
from itertools import chain

import numpy as np

from domainbed_drm.core.metrics import ACCURACY
from domainbed_drm.results.cells import row_of
from domainbed_drm.results.experiments import Experiment, by_dataset
from domainbed_drm.results.loading import IN, OUT
from domainbed_drm.results.quoted import paper_rows, theory_rows
from domainbed_drm.results.report import AVERAGE, CELL_COLUMNS, ROW_COLUMNS, Entry, Report, Request, Shown, for_reading
from domainbed_drm.results.rows import all_rows, dataset_title
from domainbed_drm.results.selection import Selected


def train_test(experiments: Sequence[Experiment], request: Request) -> Report:
    report = Report(request=request, columns=(*ROW_COLUMNS, "test_env", "split", *CELL_COLUMNS))
    for rule in request.rules:
        for group in by_dataset(experiments):
            _add_dataset(report, rule, group, request.quoted)
    return report


def _add_dataset(report: Report, rule: str, group: Sequence[Experiment], quoted: bool) -> None:
    dataset, domains = group[0].dataset, group[0].domains
    has_train = _scored_training_data(group, slice(-1, None) if rule == "oracle" else slice(None))
    heading, split, what = ("train", "train", "training") if has_train else ("source val", "source_val", "validation")
    metric = group[0].yardstick.shown.name
    notes = [f"{heading}: the selected model's mean {metric} on its source domains' {what} data."]

    shown = []
    lines_before = len(report.lines)
    for row in all_rows(group, rule):
        source = row_of(row.by_domain, partial(Selected.on_sources, part=IN if has_train else OUT))
        test = row_of(row.by_domain)
        report.add_cells(rule, row, source, split=split)
        report.add_cells(rule, row, test, split="test")
        if report.request.shows(row):
            shown.append(Shown(row, _paired(for_reading(source), for_reading(test))))

    published = list(paper_rows(dataset, domains)) if quoted else []
    if quoted and not published:
        report.warnings.append(f"The paper has no figures to quote for {dataset}.")
    given_rows = []
    for given in (
        [*theory_rows(dataset, domains), *published] if metric == ACCURACY and len(report.lines) > lines_before else []
    ):
        has_source = has_train or given not in published  # the paper gives no validation accuracy
        if has_source:
            report.add_given(rule, group[0], given, given.train, split=split)
        report.add_given(rule, group[0], given, given.test, split="test")
        on_sources: Sequence[Entry] = given.train if has_source else ["-"] * len(given.test)
        given_rows.append([given.title, *_paired(on_sources, given.test)])
        notes.append(given.note)

    headers = ["Algorithm", *(f"{domain} {side}" for domain in (*domains, AVERAGE) for side in (heading, "test"))]
    report.add_table(
        f"Dataset: {dataset_title(group)}",
        rule,
        headers,
        shown,
        notes + report.explain(group, rule),
        given_rows,
        ranked=True,
    )


def _paired(source: Sequence[Entry], test: Sequence[Entry]) -> list[Entry]:
    return list(chain.from_iterable(zip(source, test, strict=True)))


def _scored_training_data(experiments: Sequence[Experiment], steps: slice) -> bool:
    """Whether every step that the rule might choose has it, so that a table never mixes two meanings."""
    runs = (run for e in experiments for run in e.runs.values() if len(run.test_envs) == 1 and run.has_last_step)
    return not any(np.isnan(run.scores[0, steps, run.sources, IN]).any() for run in runs)
