"""The tables. Each gives a Report: tables to read, and the same numbers in long form."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from domainbed_drm.errors import InputError
from domainbed_drm.results.cells import Cell, Measure, average_within_trials, mean_of_cells, row_of
from domainbed_drm.results.experiments import Experiment
from domainbed_drm.results.loading import IN, OUT
from domainbed_drm.results.rows import (
    ORACLE_NOTE,
    TRANSDUCTIVE_MARK,
    TRANSDUCTIVE_NOTE,
    Row,
    missing_note,
    missing_notes,
    rows_of,
    setting_notes,
)
from domainbed_drm.results.selection import HEADINGS, Selected, select

AVERAGE = "Avg"
DIVERGED_MARK = "!"
DIVERGED_NOTE = "A run whose loss diverged was selected."
COLUMNS = ["selection", "dataset", "algorithm", "variant", "setting", "test_env", "mean", "stderr", "n_trials"]

Entry = str | Cell | None  # None: it can't be computed


@dataclass
class Table:
    title: str
    headers: list[str]
    rows: list[list[Entry]]
    notes: list[str]


@dataclass
class Report:
    columns: list[str] = field(default_factory=lambda: list(COLUMNS))
    tables: list[Table] = field(default_factory=list)
    lines: list[dict[str, Any]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # what the long form has no place for
    warnings: list[str] = field(default_factory=list)

    def add_lines(self, rule: str, row: Row, cells: Sequence[Cell | None], **more: str) -> None:
        e = row.experiment
        key = {"selection": rule, "dataset": e.dataset, "algorithm": e.algorithm, "variant": row.variant}
        for domain, cell in zip([*e.domains, AVERAGE], cells, strict=True):
            if cell:
                numbers = {"mean": cell.mean, "stderr": cell.stderr, "n_trials": cell.n_trials}
                self.lines.append(key | {"setting": e.label, "test_env": domain} | more | numbers)
                if cell.diverged and not row.variant and domain != AVERAGE:
                    self.notes.append(f"{e.name}, {domain}, {rule}: {DIVERGED_NOTE}")
        if row.is_transductive and any(cells):
            self.notes.append(f"{'Variants with -batch' if row.variant else e.name}: {TRANSDUCTIVE_NOTE}")

    def add_table(self, title: str, rule: str, headers: list[str], rows: list[list[Entry]], notes: list[str]) -> None:
        cells = [entry for row in rows for entry in row if isinstance(entry, Cell)]
        marks = [f"{TRANSDUCTIVE_MARK} {TRANSDUCTIVE_NOTE}"] * any(
            str(row[0]).endswith(f" {TRANSDUCTIVE_MARK}") for row in rows
        )
        marks += [f"{DIVERGED_MARK} {DIVERGED_NOTE}"] * any(cell.diverged for cell in cells)
        notes = [ORACLE_NOTE] * (rule == "oracle") + notes
        title = f"{title}, model selection method: {HEADINGS[rule]}"
        self.tables.append(Table(title, headers, rows if cells else [], marks * bool(cells) + notes))

    def explain(self, experiments: Sequence[Experiment], rule: str, missing: list[str] | None = None) -> list[str]:
        """The notes under a table of these experiments."""
        missing = missing_notes(experiments, rule) if missing is None else missing
        settings = setting_notes(experiments)
        self.notes += [ORACLE_NOTE] * (rule == "oracle") + [f"{experiments[0].dataset}: {note}" for note in settings]
        self.warnings += missing
        return settings + missing


def _by_dataset(experiments: Sequence[Experiment]) -> Iterator[tuple[str, list[str], list[Experiment]]]:
    groups = defaultdict(list)
    for experiment in experiments:
        groups[experiment.dataset, experiment.domains].append(experiment)
    for (dataset, domains), group in groups.items():
        yield dataset, [*domains, AVERAGE], group


def _for_reading(cells: Sequence[Cell | None]) -> list[Entry]:
    """As in DomainBed's tables, Avg shows no error."""
    return [*cells[:-1], cells[-1] and replace(cells[-1], stderr=None)]


def benchmark(experiments: Sequence[Experiment], rules: Sequence[str]) -> Report:
    """DomainBed's tables: one for each dataset, and one of their averages."""
    report = Report()
    for rule in rules:
        averages: dict[str, dict[int, Cell | None]] = defaultdict(dict)
        datasets = list(_by_dataset(experiments))
        for column, (dataset, headers, group) in enumerate(datasets):
            shown: list[list[Entry]] = []
            for row in (row for experiment in group for row in rows_of(experiment, rule)):
                cells = row_of(row.by_domain)
                report.add_lines(rule, row, cells)
                if row.is_headline:
                    shown.append([row.title, *_for_reading(cells)])
                    averages[row.title][column] = average_within_trials(row.by_domain)
            report.add_table(f"Dataset: {dataset}", rule, ["Algorithm", *headers], shown, report.explain(group, rule))
        rows: list[list[Entry]] = []
        for title, by_column in averages.items():
            cells = [by_column.get(column) for column in range(len(datasets))]
            rows.append([title, *cells, mean_of_cells(cells)])
        if any(any(by_column.values()) for by_column in averages.values()):
            notes = ["X: no trial has every domain of that dataset."] * any(None in row for row in rows)
            notes += [f"{d}: {n}" for d, _, group in datasets for n in setting_notes(group) if "were frozen" in n]
            report.add_table("Averages", rule, ["Algorithm", *(d for d, _, _ in datasets), AVERAGE], rows, notes)
    return report


def train_test(experiments: Sequence[Experiment], rules: Sequence[str]) -> Report:
    """The layout of the paper's Table 1: the selected model's accuracy on its sources beside that on the test."""
    report = Report(columns=[*COLUMNS[:6], "split", *COLUMNS[6:]])
    for rule in rules:
        for dataset, headers, group in _by_dataset(experiments):
            has_train = _scored_training_data(group, slice(-1, None) if rule == "oracle" else slice(None))
            split = "train" if has_train else "source val"
            on_sources: Measure = partial(Selected.on_sources, part=IN if has_train else OUT)
            shown: list[list[Entry]] = []
            for row in (row for experiment in group for row in rows_of(experiment, rule)):
                source, test = row_of(row.by_domain, on_sources), row_of(row.by_domain)
                report.add_lines(rule, row, source, split=split.replace(" ", "_"))
                report.add_lines(rule, row, test, split="test")
                if row.is_headline:
                    pairs = zip(_for_reading(source), _for_reading(test), strict=True)
                    shown.append([row.title, *(entry for pair in pairs for entry in pair)])
            what = "training" if has_train else "validation"
            notes = [f"{split}: the selected model's mean accuracy on its source domains' {what} data."]
            columns = [f"{domain} {side}" for domain in headers for side in (split, "test")]
            report.add_table(
                f"Dataset: {dataset}", rule, ["Algorithm", *columns], shown, notes + report.explain(group, rule)
            )
    return report


def _scored_training_data(experiments: Sequence[Experiment], steps: slice) -> bool:
    """Whether every step that the rule might choose has it, so that a table never mixes two meanings."""
    runs = (run for e in experiments for run in e.runs.values() if len(run.test_envs) == 1 and run.has_last_step)
    return not any(np.isnan(run.accuracies[0, steps, run.sources, IN]).any() for run in runs)


def selectors(experiments: Sequence[Experiment], rules: Sequence[str]) -> Report:
    """Every variant of each algorithm that has any."""
    with_variants = [experiment for experiment in experiments if experiment.variants != [""]]
    if not with_variants:
        raise InputError("--table selectors needs finished runs of an algorithm with variants, such as DRM")
    report = Report()
    for rule in rules:
        for experiment in with_variants:
            shown: list[list[Entry]] = []
            for row in rows_of(experiment, rule)[1:]:
                cells = row_of(row.by_domain)
                report.add_lines(rule, row, cells)
                shown.append([row.variant + f" {TRANSDUCTIVE_MARK}" * row.is_transductive, *_for_reading(cells)])
            notes = ["Each variant is selected on its own validation accuracy; in auto-*, so is the variant."]
            headers = ["Variant", *experiment.domains, AVERAGE]
            report.add_table(experiment.name, rule, headers, shown, notes + report.explain([experiment], rule))
    return report


def single_source(experiments: Sequence[Experiment], rules: Sequence[str]) -> Report:
    """Source × target, from the runs that train on one domain alone."""
    eligible = [e for e in experiments if e.holds_out(len(e.domains) - 1)]
    if not eligible:
        raise InputError("--table single_source needs runs with one source domain (launch --single_source)")
    report = Report(columns=[*COLUMNS[:5], "source_env", *COLUMNS[5:]])
    if "leave_one_out" in rules:
        report.notes.append("Leave-one-out selection needs a second source, so single-source runs have none.")
    for rule in (rule for rule in rules if rule != "leave_one_out"):
        for dataset, headers, group in _by_dataset(eligible):
            shown: list[list[Entry]] = []
            missing = []
            for experiment in group:
                domains = range(len(experiment.domains))
                held_out = [tuple(domain for domain in domains if domain != source) for source in domains]
                missing += missing_note(experiment, held_out)
                for source, targets in enumerate(held_out):
                    by_target = [select(experiment, rule, targets, target).get("", {}) for target in targets]
                    row = Row(experiment, "", by_target, experiment.domains[source])
                    cells = row_of(by_target)
                    report.add_lines(rule, row, [*cells[:source], None, *cells[source:]], source_env=row.source)
                    entries = _for_reading(cells)
                    shown.append([row.title, row.source, *entries[:source], "-", *entries[source:]])
            title = f"Dataset: {dataset}, single source (rows) × target (columns)"
            report.add_table(
                title, rule, ["Algorithm", "Source", *headers], shown, report.explain(group, rule, missing)
            )
    return report


TABLES: dict[str, Callable[[Sequence[Experiment], Sequence[str]], Report]] = {
    "benchmark": benchmark,
    "train_test": train_test,
    "selectors": selectors,
    "single_source": single_source,
}


def default_reports(experiments: Sequence[Experiment], rules: Sequence[str]) -> list[Report]:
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
    return [build(chosen, rules) for build, chosen in ((benchmark, usual), (single_source, single)) if chosen]
