"""What each choice of `--table` builds: a set of tables to read, and the same numbers in long form."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import Any, NamedTuple

from domainbed_drm.results.prose.cautions import DIVERGED_NOTE, ORACLE_NOTE, cautions
from domainbed_drm.results.prose.gaps import missing_notes
from domainbed_drm.results.prose.settings import setting_notes
from domainbed_drm.results.reading.yardstick import Yardstick
from domainbed_drm.results.selection.cells import Cell, Difference
from domainbed_drm.results.selection.experiments import AVERAGE, Experiment
from domainbed_drm.results.selection.request import Request
from domainbed_drm.results.selection.rows import COPIES_MARK, Row, mark_note
from domainbed_drm.results.selection.rules import HEADINGS
from domainbed_drm.results.tables.quoted import GivenRow

DIVERGED_MARK = "!"
ROW_COLUMNS = ("selection", "dataset", "algorithm", "variant", "setting")
CELL_COLUMNS = ("mean", "stderr", "n_trials")

Entry = str | Cell | None  # None: it can't be computed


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
    LABELLED = 3  # and there only with those that had as many labels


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

    def contest_of(self, place: int) -> tuple[Group, int]:
        """A row's group, and the number of labels that it had."""
        group = self.groups[place] if self.groups else Group.PLAIN
        return group, self.of[place].described.labels if group is Group.LABELLED else 0

    def best_places(self) -> set[tuple[int, int]]:
        """The row and column of each cell that is the best of its group, as it is rounded."""
        contests: dict[tuple[object, int], dict[int, float]] = defaultdict(dict)
        sign = 1 if self.higher_is_better else -1
        for place, (group, row) in enumerate(zip(self.groups, self.rows, strict=False)):
            contest = self.contest_of(place)
            for column, entry in enumerate(row):
                if isinstance(entry, Cell) and group is not Group.GIVEN:
                    contests[contest, column][place] = sign * round(entry.mean, self.decimals)
                    if isinstance(entry, Difference):  # the baseline takes part, though it has no row
                        contests[contest, column][-1] = 0
                        if sign * round(entry.mean, 9) < 0:
                            del contests[contest, column][place]
        return {
            (place, column)
            for (_, column), values in contests.items()
            for place, value in values.items()
            if len(values) > 1 and value == max(values.values())
        }


@dataclass
class TableSet:
    columns: Sequence[str] = (*ROW_COLUMNS, "test_env", *CELL_COLUMNS)
    tables: list[Table] = field(default_factory=list)
    lines: list[dict[str, Any]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # what the long form has no place for
    warnings: list[str] = field(default_factory=list)
    cautions: list[str] = field(default_factory=list)  # notes that no reader may miss
    request: Request = field(default_factory=Request)
    given_names: set[str] = field(default_factory=set)  # of the quoted and theoretical rows

    def add_line(self, rule: str, row: Row, **values: object) -> None:
        e = row.experiment
        key = dict(zip(ROW_COLUMNS, (rule, e.dataset, e.algorithm, row.variant, setting_text(e)), strict=True))
        self.lines.append(key | values)
        if row.is_transductive:
            whose = "Variants with -batch" if row.described.is_by_group and not row.described.is_add_on else row.variant
            self.notes.append(f"{whose if row.variant else e.name}: {row.transductive_note}")

    def add_cells(self, rule: str, row: Row, cells: Sequence[Cell | None], **more: str) -> None:
        for domain, cell in zip(row.experiment.columns, cells, strict=True):
            self.add_cell(rule, row, domain, cell, **more)

    def add_cell(self, rule: str, row: Row, column: str, cell: Cell | None, **more: str) -> None:
        if cell:
            self.add_line(rule, row, test_env=column, **more, **_numbers(cell))
            if cell.diverged and not row.variant and column not in (AVERAGE, row.experiment.average_name):
                self.notes.append(f"{row.experiment.name}, {column}, {rule}: {DIVERGED_NOTE}")

    def add_given(self, rule: str, like: Experiment, row: GivenRow, cells: Sequence[Cell | None], **more: str) -> None:
        key = dict(zip(ROW_COLUMNS, (rule, like.dataset, row.algorithm, "", row.origin), strict=True))
        for domain, cell in zip(like.columns, cells, strict=True):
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
        """Under a rule, with notes on its marks. `given` rows aren't runs, and make no table by themselves."""
        rows = self._in_order(rows)
        cells = [entry for row in rows for entry in row.entries if isinstance(entry, Cell)]
        marked = [row.of for row in rows if cells and row.of.is_marked]
        marks = [mark_note(marked)] if marked else []
        if any(cell.diverged for cell in cells):
            marks.append(f"{DIVERGED_MARK} {DIVERGED_NOTE}")
        if rule == "oracle":
            marks.append(ORACLE_NOTE)
        title += f", model selection method: {HEADINGS[rule]}"
        table = self.add_bare_table(title, headers, rows, given, ranked=ranked)
        table.notes = list(dict.fromkeys(table.notes + marks + notes))
        if not cells:
            table.rows = []
        return table

    def add_bare_table(
        self, title: str, headers: list[str], rows: Sequence[Shown], given: Sequence[list[Entry]] = (), *, ranked: bool
    ) -> Table:
        """Without a rule or marks. In a `ranked` table the rows compete, and the transductive ones stand apart."""
        rows = sorted(self._in_order(rows), key=lambda row: ranked and row.of.contest)
        yardstick = rows[0].of.experiment.yardstick if rows else Yardstick()
        self.given_names.update(str(name) for name, *_ in given)
        given = [row for row in given if not self.request.rows or row[0] in self.request.rows]
        grid: list[list[Entry]] = [
            [row.title if row.title and not row.of.new_name else row.of.title, *row.entries] for row in rows
        ]
        grid += [[self.request.renamed.get(str(name), name), *entries] for name, *entries in given]
        if any(row.of.experiment.copies for row in rows):  # a fragment shows neither the title nor the notes
            headers = [f"{headers[0]} ({COPIES_MARK})", *headers[1:]]
        table = Table(title, headers, grid, yardstick.notes(), decimals=yardstick.decimals, of=[row.of for row in rows])
        if ranked:
            table.groups = [Group.LABELLED if row.of.described.labels else Group(row.of.is_marked) for row in rows]
            table.groups = [*table.groups, *[Group.GIVEN] * len(given)]
            table.higher_is_better = yardstick.shown.higher_is_better
        self.tables.append(table)
        return table

    def _in_order(self, rows: Sequence[Shown]) -> list[Shown]:
        """Without those that --rows leaves out."""
        places = {name: place for place, name in enumerate(self.request.rows)}
        wanted = [row for row in rows if not places or places.keys() & row.of.spellings]
        return sorted(wanted, key=lambda row: min(places.get(name, len(places)) for name in row.of.spellings))

    def caution(self, experiments: Sequence[Experiment], rows: Sequence[Row] = (), rule: str = "") -> list[str]:
        found = cautions(experiments, rows, rule)
        self.cautions += found
        self.notes += found
        return found

    def explain(
        self, experiments: Sequence[Experiment], rule: str, rows: Sequence[Row], missing: list[str] | None = None
    ) -> list[str]:
        """The notes under a table of these experiments, which rests on these rows."""
        missing = missing_notes(experiments, rule) if missing is None else missing
        settings = setting_notes(experiments)
        self.notes += experiments[0].yardstick.notes()
        if rule == "oracle":
            self.notes.append(ORACLE_NOTE)
        self.notes += [f"{experiments[0].dataset}: {note}" for note in settings]
        self.warnings += missing
        return self.caution(experiments, rows, rule) + settings + missing


def setting_text(experiment: Experiment) -> str:
    """For the column `setting`, which is the one place for a mark in the long form."""
    return ", ".join(filter(None, [experiment.label, COPIES_MARK * bool(experiment.copies)]))


def for_reading(cells: Sequence[Cell | None]) -> list[Entry]:
    """As in DomainBed's tables, Avg shows no error."""
    return [*cells[:-1], cells[-1] and replace(cells[-1], stderr=None)]


def _numbers(cell: Cell) -> dict[str, Any]:
    return {name: getattr(cell, name) for name in CELL_COLUMNS}
