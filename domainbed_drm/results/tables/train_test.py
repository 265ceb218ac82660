"""The layout of the paper's Table 1: the selected model's accuracy on its sources beside that on the test."""

from collections.abc import Sequence
from functools import partial
from itertools import chain, product

import numpy as np

from domainbed_drm.core.metrics import ACCURACY
from domainbed_drm.results.reading.run_scores import IN, OUT
from domainbed_drm.results.selection.cells import row_of
from domainbed_drm.results.selection.experiments import Experiment, by_dataset
from domainbed_drm.results.selection.request import Request
from domainbed_drm.results.selection.rows import all_rows, dataset_title
from domainbed_drm.results.selection.rules import Selected
from domainbed_drm.results.tables.base import CELL_COLUMNS, ROW_COLUMNS, Entry, Shown, TableSet, for_reading
from domainbed_drm.results.tables.quoted import paper_rows, theory_rows


def train_test(experiments: Sequence[Experiment], request: Request) -> TableSet:
    built = TableSet(request=request, columns=(*ROW_COLUMNS, "test_env", "split", *CELL_COLUMNS))
    for rule, group in product(request.rules, by_dataset(experiments)):
        _add_dataset(built, rule, group)
    return built


def _add_dataset(built: TableSet, rule: str, group: Sequence[Experiment]) -> None:
    like, quoted = group[0], built.request.quoted
    has_train = _scored_training_data(group, slice(-1, None) if rule == "oracle" else slice(None))
    heading, split, what = ("train", "train", "training") if has_train else ("source val", "source_val", "validation")
    metric = like.yardstick.shown.name
    notes = [f"{heading}: the selected model's mean {metric} on its source domains' {what} data."]

    shown = []
    lines_before = len(built.lines)
    for row in all_rows(group, rule):
        source = row_of(row.by_domain, partial(Selected.on_sources, part=IN if has_train else OUT))
        test = row_of(row.by_domain)
        built.add_cells(rule, row, source, split=split)
        built.add_cells(rule, row, test, split="test")
        if built.request.shows(row):
            shown.append(Shown(row, _paired(for_reading(source), for_reading(test))))

    published = paper_rows(like) if quoted else []
    if quoted and not published:
        built.warnings.append(f"The paper has no figures to quote for {like.dataset}.")
    given_rows = []
    for given in [*theory_rows(like), *published] if metric == ACCURACY and len(built.lines) > lines_before else []:
        has_source = has_train or given not in published  # the paper gives no validation accuracy
        if has_source:
            built.add_given(rule, like, given, given.train, split=split)
        built.add_given(rule, like, given, given.test, split="test")
        on_sources: Sequence[Entry] = given.train if has_source else ["-"] * len(given.test)
        given_rows.append([given.title, *_paired(on_sources, given.test)])
        notes.append(given.note)

    headers = ["Algorithm", *(f"{domain} {side}" for domain in like.columns for side in (heading, "test"))]
    notes += built.explain(group, rule, [row.of for row in shown])
    built.add_table(f"Dataset: {dataset_title(group)}", rule, headers, shown, notes, given_rows, ranked=True)


def _paired(source: Sequence[Entry], test: Sequence[Entry]) -> list[Entry]:
    return list(chain.from_iterable(zip(source, test, strict=True)))


def _scored_training_data(experiments: Sequence[Experiment], steps: slice) -> bool:
    """Whether every step that the rule might choose has it, so that a table never mixes two meanings."""
    runs = (run for e in experiments for run in e.runs.values() if len(run.test_envs) == 1 and run.has_last_step)
    return not any(np.isnan(run.scores[0, steps, run.sources, IN]).any() for run in runs)
