"""A table's entries as pieces of text, which every format for reading lays out alike."""

import re
from dataclasses import dataclass, replace

from domainbed_drm.core.errors import counted
from domainbed_drm.results.selection.cells import Cell, Difference, signed
from domainbed_drm.results.tables.base import DIVERGED_MARK, Entry, Group, Table

HEADINGS = {Group.TRANSDUCTIVE: "Transductive", Group.LABELLED: "With {} of the target", Group.GIVEN: "Not run here"}
_WHOLE_PART = re.compile(r"[+-]?[\d,]+(?=$|[. ])")


@dataclass(frozen=True)
class Piece:
    main: str
    rest: str = ""  # a number's error or interval, and its mark
    is_best: bool = False
    filler: str = ""  # as much blank room as this text takes lines a right-aligned column up on its decimal points

    @property
    def tail(self) -> str | None:
        """What follows a number's whole part. None for any other text."""
        found = _WHOLE_PART.match(self.main)
        return found and self.main[found.end() :] + self.rest


@dataclass(frozen=True)
class Layout:
    is_numeric: list[bool]  # by column
    blocks: list[tuple[str, list[list[Piece]]]]  # the rows of each group, under its heading if it needs one


def layout_of(table: Table, plus_minus: str = "±") -> Layout:
    best = table.best_places()
    rows = [
        [_piece(entry, table.decimals, plus_minus, (place, column) in best) for column, entry in enumerate(row)]
        for place, row in enumerate(table.rows)
    ]
    columns = [list(column) for column in zip(*rows, strict=True)]
    is_numeric = [place > 0 and _is_numeric(column) for place, column in enumerate(columns)]
    columns = [_lined_up(column) if numeric else column for column, numeric in zip(columns, is_numeric, strict=True)]
    blocks: dict[tuple[Group, int], list[list[Piece]]] = {}
    for place, row in enumerate(zip(*columns, strict=True)):
        blocks.setdefault(table.contest_of(place), []).append(list(row))
    headings = [HEADINGS.get(group, "").format(counted(labels, "label")) for group, labels in blocks]
    return Layout(is_numeric, list(zip(headings, blocks.values(), strict=True)))


def _piece(entry: Entry, decimals: int, plus_minus: str, is_best: bool) -> Piece:
    if not isinstance(entry, Cell):
        return Piece("X" if entry is None else entry)
    decimals = entry.decimals or decimals

    def number(value: float) -> str:
        return signed(value, decimals) if isinstance(entry, Difference) else f"{value:.{decimals}f}"

    rest = ""
    if isinstance(entry, Difference) and entry.interval:
        rest = f" [{number(entry.interval[0])}, {number(entry.interval[1])}]"
    elif entry.stderr is not None and entry.n_trials != 1:  # one trial has no spread to show
        rest = f" {plus_minus} {number(entry.stderr)}"
    return Piece(number(entry.mean), rest + f" {DIVERGED_MARK}" * entry.diverged, is_best)


def _is_numeric(column: list[Piece]) -> bool:
    return all(piece.main in ("X", "-") or re.fullmatch(r"[+-]?[\d,]+(\.\d+)?", piece.main) for piece in column)


def _lined_up(column: list[Piece]) -> list[Piece]:
    longest = max((piece.tail or "" for piece in column), key=len)
    return [replace(piece, filler=longest[len(piece.tail or "") :]) for piece in column]
