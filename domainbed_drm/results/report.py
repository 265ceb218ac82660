"""What a table's builder is asked for, and what it gives: tables to read, and the same numbers in long form."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import Any, NamedTuple

from domainbed_drm.results.cells import Cell, Difference
from domainbed_drm.results.experiments import Experiment
from domainbed_drm.results.notes import ORACLE_NOTE, missing_notes, setting_notes
from domainbed_drm.results.quoted import GivenRow
from domainbed_drm.results.rows import TRANSDUCTIVE_MARK, Row
from domainbed_drm.results.selection import HEADINGS, RULES
from domainbed_drm.results.yardstick import Yardstick

AVERAGE = "Avg"
DIVERGED_MARK = "!"
DIVERGED_NOTE = "A run whose loss diverged was selected."
ROW_COLUMNS = ("selection", "dataset", "algorithm", "variant", "setting")
CELL_COLUMNS = ("mean", "stderr", "n_trials")

Entry = str | Cell | None  # None: it can't be computed


@dataclass(frozen=True)
class Request:
    rules: Sequence[str] = tuple(RULES)
    quoted: bool = False
    baseline: str = "ERM"
    baseline_variant: str = ""
    interval: str = "t"
    rows: Sequence[str] = ()  # those to show, in order; by default each algorithm's main ones
    renamed: Mapping[str, str] = field(default_factory=dict)

    def shows(self, row: Row, usually: bool | None = None) -> bool:
        if not self.rows:
            return row.is_headline if usually is None else usually
        # A variant that the algorithm's own prediction equals has the same name, and would repeat its row.
        is_twin = bool(row.variant) and row.variant == row.experiment.predict_variant
        return not is_twin and not set(self.rows).isdisjoint(row.spellings)

    def title_of(self, row: Row, usual: str = "") -> str:
        name = next((self.renamed[name] for name in row.spellings if name in self.renamed), None)
        return usual or row.title if name is None else name + f" {TRANSDUCTIVE_MARK}" * row.is_marked

    def in_order(self, rows: Sequence["Shown"]) -> list["Shown"]:
        """Without those that --rows leaves out."""
        places = {name: place for place, name in enumerate(self.rows)}
        wanted = [row for row in rows if not places or places.keys() & row.of.spellings]
        return sorted(wanted, key=lambda row: min(places.get(name, len(places)) for name in row.of.spellings))


class Shown(NamedTuple):
    """A row of a table for reading."""

    of: Row
    entries: list[Entry]
    title: str = ""  # where it isn't the row's own


class Group(IntEnum):
    """Rows compete only within one."""

    PLAIN = 0
    TRANSDUCTIVE = 1
    GIVEN = 2  # published figures and theory, which don't compete at all


@dataclass
class Table:
    title: str
    headers: list[str]
    rows: list[list[Entry]]
    notes: list[str]
    commands: list[str] = field(default_factory=list)
    decimals: int = 1
    groups: Sequence[Group] = ()  # of each row, in a table whose rows compete
    higher_is_better: bool = True
    of: Sequence[Row] = ()  # what the first rows show

    def best_places(self) -> set[tuple[int, int]]:
        """The row and column of each cell that is the best of its group, as it is rounded."""
        contests: dict[tuple[Group, int], dict[int, float]] = defaultdict(dict)
        sign = 1 if self.higher_is_better else -1
        for place, (group, row) in enumerate(zip(self.groups, self.rows, strict=False)):
            for column, entry in enumerate(row):
                if isinstance(entry, Cell) and group is not Group.GIVEN:
                    contests[group, column][place] = sign * round(entry.mean, self.decimals)
                    if isinstance(entry, Difference):  # the baseline takes part, though it has no row
                        contests[group, column][-1] = 0
        return {
            (place, column)
            for (_, column), values in contests.items()
            for place, value in values.items()
            if len(values) > 1 and value == max(values.values())
        }


@dataclass
class Report:
    columns: Sequence[str] = (*ROW_COLUMNS, "test_env", *CELL_COLUMNS)
    tables: list[Table] = field(default_factory=list)
    lines: list[dict[str, Any]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # what the long form has no place for
    warnings: list[str] = field(default_factory=list)
    request: Request = field(default_factory=Request)
    given_names: set[str] = field(default_factory=set)  # of the quoted and theoretical rows

    def add_line(self, rule: str, row: Row, **values: object) -> None:
        e = row.experiment
        self.lines.append(
            dict(zip(ROW_COLUMNS, (rule, e.dataset, e.algorithm, row.variant, e.label), strict=True)) | values
        )
        if row.is_transductive:
            whose = "Variants with -batch" if row.described.is_by_group and not row.described.is_add_on else row.variant
            self.notes.append(f"{whose if row.variant else e.name}: {row.transductive_note}")

    def add_cells(self, rule: str, row: Row, cells: Sequence[Cell | None], **more: str) -> None:
        for domain, cell in zip([*row.experiment.domains, AVERAGE], cells, strict=True):
            self.add_cell(rule, row, domain, cell, **more)

    def add_cell(self, rule: str, row: Row, column: str, cell: Cell | None, **more: str) -> None:
        if cell:
            self.add_line(rule, row, test_env=column, **more, **_numbers(cell))
            if cell.diverged and not row.variant and column != AVERAGE:
                self.notes.append(f"{row.experiment.name}, {column}, {rule}: {DIVERGED_NOTE}")

    def add_given(self, rule: str, like: Experiment, row: GivenRow, cells: Sequence[Cell | None], **more: str) -> None:
        key = dict(zip(ROW_COLUMNS, (rule, like.dataset, row.algorithm, "", row.origin), strict=True))
        for domain, cell in zip([*like.domains, AVERAGE], cells, strict=True):
            if cell:
                self.lines.append(key | {"test_env": domain} | more | _numbers(cell))
        self.notes.append(row.note)

    def add_table(
        self,
        title: str,
        rule: str,
        headers: list[str],
        rows: Sequence[Shown],
        notes: list[str],
        given: Sequence[list[Entry]] = (),
        *,
        ranked: bool = False,
    ) -> Table:
        """`given` rows aren't runs. They follow the others, and make no table by themselves."""
        rows = self.request.in_order(rows)
        cells = [entry for row in rows for entry in row.entries if isinstance(entry, Cell)]
        marks = []
        if cells:
            marks += [f"{TRANSDUCTIVE_MARK} {row.of.transductive_note}" for row in rows if row.of.is_marked]
            recommended = [row.of for row in rows if row.of.described.recommended]
            if names := dict.fromkeys(self.request.title_of(row, row.variant) for row in recommended):
                marks.append(
                    f"Where unlabelled test inputs are at hand, the recommended variant is {', '.join(names)}."
                )
        if any(cell.diverged for cell in cells):
            marks.append(f"{DIVERGED_MARK} {DIVERGED_NOTE}")
        if rule == "oracle":
            marks.append(ORACLE_NOTE)
        table = self.new_table(
            f"{title}, model selection method: {HEADINGS[rule]}", headers, rows, given, ranked=ranked
        )
        table.notes = list(dict.fromkeys(table.notes + marks + notes))
        if not cells:
            table.rows = []
        return table

    def new_table(
        self, title: str, headers: list[str], rows: Sequence[Shown], given: Sequence[list[Entry]] = (), *, ranked: bool
    ) -> Table:
        """In a `ranked` table the rows compete, and the transductive ones stand apart."""
        rows = sorted(self.request.in_order(rows), key=lambda row: ranked and row.of.is_marked)
        yardstick = rows[0].of.experiment.yardstick if rows else Yardstick()
        self.given_names.update(str(name) for name, *_ in given)
        given = [row for row in given if not self.request.rows or row[0] in self.request.rows]
        grid = [[self.request.title_of(row.of, row.title), *row.entries] for row in rows]
        grid += [[self.request.renamed.get(str(name), name), *entries] for name, *entries in given]
        table = Table(title, headers, grid, yardstick.notes(), decimals=yardstick.decimals, of=[row.of for row in rows])
        if ranked:
            table.groups = [Group(row.of.is_marked) for row in rows] + [Group.GIVEN] * len(given)
            table.higher_is_better = yardstick.shown.higher_is_better
        self.tables.append(table)
        return table

    def explain(self, experiments: Sequence[Experiment], rule: str, missing: list[str] | None = None) -> list[str]:
        """The notes under a table of these experiments."""
        missing = missing_notes(experiments, rule) if missing is None else missing
        settings = setting_notes(experiments)
        self.notes += experiments[0].yardstick.notes()
        if rule == "oracle":
            self.notes.append(ORACLE_NOTE)
        self.notes += [f"{experiments[0].dataset}: {note}" for note in settings]
        self.warnings += missing
        return settings + missing


def for_reading(cells: Sequence[Cell | None]) -> list[Entry]:
    """As in DomainBed's tables, Avg shows no error."""
    return [*cells[:-1], cells[-1] and replace(cells[-1], stderr=None)]


def _numbers(cell: Cell) -> dict[str, Any]:
    return {name: getattr(cell, name) for name in CELL_COLUMNS}
