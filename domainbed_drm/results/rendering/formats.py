"""Tables as text, Markdown, CSV and JSON, and the choice among all formats. Names from users stay text in each."""

import json
import re
from collections.abc import Sequence

from tabulate import tabulate

from domainbed_drm.core.errors import InputError, log, note
from domainbed_drm.results.rendering.escaping import escape_markdown, guard_formula, one_line
from domainbed_drm.results.rendering.latex import as_fragment, as_latex
from domainbed_drm.results.rendering.layout import Layout, Piece, layout_of
from domainbed_drm.results.tables.base import Table, TableSet

_BLANK = "\ue000"  # stands for a filler's spaces, which tabulate would strip
_FIGURE_SPACE = "\u2007"  # as wide as a digit, and Markdown keeps it


def _tabulated(rows: list[list[str]], headers: list[str], layout: Layout, style: str) -> str:
    sides = ["right" if is_numeric else "left" for is_numeric in layout.is_numeric]
    return tabulate(rows, headers, style, colalign=sides, disable_numparse=True)


def _text_grid(table: Table) -> str:
    layout = layout_of(table, "+/-")
    rows = [
        [one_line(p.main) + p.rest + _BLANK * len(p.filler) for p in row] for _, own in layout.blocks for row in own
    ]
    grid = _tabulated(rows, list(map(one_line, table.headers)), layout, "simple")
    return "\n".join(line.replace(_BLANK, " ").rstrip() for line in grid.split("\n"))


def as_text(tables: Sequence[Table]) -> str:
    blocks = []
    for table in tables:
        grid = [_text_grid(table)] if table.rows else []
        blocks.append("\n".join([one_line(table.title), *grid, *map(one_line, table.notes + table.commands)]))
    return "\n\n".join(blocks)


def _markdown_grid(table: Table) -> str:
    def written(piece: Piece) -> str:
        stars = "**" * piece.is_best
        return f"{stars}{escape_markdown(piece.main)}{stars}{piece.rest}{_BLANK * len(piece.filler)}"

    layout, rows = layout_of(table), []
    for heading, own in layout.blocks:
        rows += [[f"*{heading}*", *[""] * (len(table.headers) - 1)]] * bool(heading)
        rows += [list(map(written, row)) for row in own]
    return _tabulated(rows, list(map(escape_markdown, table.headers)), layout, "pipe").replace(_BLANK, _FIGURE_SPACE)


def as_markdown(tables: Sequence[Table]) -> str:
    blocks = []
    for table in tables:
        blocks.append(f"### {escape_markdown(table.title)}")
        if table.rows:
            blocks.append(_markdown_grid(table))
        blocks += map(escape_markdown, table.notes)
        if commands := "\n".join(map(one_line, table.commands)):
            fence = "```" + max(re.findall("`*", commands), key=len)
            blocks.append(f"{fence}sh\n{commands}\n{fence}")
    return "\n\n".join(blocks)


def as_csv(built: TableSet) -> str:
    import pandas as pd  # its import takes longer than a small sweep's tables

    def field(value: object) -> object:
        if isinstance(value, dict):
            return json.dumps(value)
        return guard_formula(value) if isinstance(value, str) else value

    rows = [[field(line[column]) for column in built.columns] for line in built.lines]
    frame = pd.DataFrame(rows, columns=list(built.columns), dtype=object)
    return frame.to_csv(index=False, lineterminator="\n").removesuffix("\n")


def as_json(built: TableSet) -> str:
    lines = (json.dumps({column: line[column] for column in built.columns}) for line in built.lines)
    return "[\n" + ",\n".join(lines) + "\n]"


FOR_READING = {"text": as_text, "latex": as_latex, "fragment": as_fragment, "markdown": as_markdown}
LONG_FORM = {"csv": as_csv, "json": as_json}


def render(sets: Sequence[TableSet], format: str) -> str:
    for warning in dict.fromkeys(warning for built in sets for warning in built.warnings):
        log.warning("%s", warning)
    tables = [table for built in sets for table in built.tables]
    if format == "fragment":  # it has the notes only as comments
        if not any(table.rows for table in tables):
            raise InputError("--fragment has no table to write, since no cell can be computed")
        for text in dict.fromkeys(text for table in tables for text in table.notes):
            note("%s", text)
    if format in FOR_READING and tables:
        return FOR_READING[format](tables)
    more = ["There are single-source runs too: see --table single_source."] * (len(sets) > 1)
    for text in dict.fromkeys(sets[0].notes + more):
        note("%s", text)
    return LONG_FORM[format](sets[0]) if format in LONG_FORM else ""
