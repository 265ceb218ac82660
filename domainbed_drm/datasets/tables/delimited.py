"""Reads text whose cells stand between commas, semicolons, tabs, bars or spaces. Every cell stays as it is written."""

import csv
import re
from collections.abc import Collection, Sequence
from itertools import islice
from typing import TextIO

import numpy as np
import pandas as pd
import pyarrow as pa

from domainbed_drm.core.errors import InputError
from domainbed_drm.datasets.header import MOST_TITLE_LINES, header_among

_SEPARATORS = ",;\t| "  # in the order of preference


def read_delimited(stream: TextIO, expected: Collection[str], columns: Sequence[str]) -> pd.DataFrame:
    """The index has each row's line. `columns` serves where no line has the `expected` names."""
    head = list(islice(stream, MOST_TITLE_LINES))
    separator, first, header = _layout(head, expected, columns)
    names, body = header or list(columns), 1 if header else 0
    stream.seek(0)
    widths = np.array([_width(line, separator) for line in islice(stream, first, None)])
    # Where each line is a whole row, a quotation mark between tabs is an inch sign or the like.
    is_unquoted = separator == "\t" and len(set(widths[body:]) - {0}) == 1 and widths.max() >= len(names)
    stream.seek(0)
    for _ in range(first):
        stream.readline()
    try:
        cells = pd.read_csv(
            stream,
            sep=r"\s+" if separator == " " else separator,
            names=range(len(names) + 1),  # one more, for R's row names or a separator at each line's end
            dtype=pd.ArrowDtype(pa.string()),
            na_filter=False,
            skipinitialspace=True,
            skip_blank_lines=False,
            quoting=csv.QUOTE_NONE if is_unquoted else csv.QUOTE_MINIMAL,
        )
    except pd.errors.ParserError as error:
        if found := re.search(r"fields in line (\d+)", str(error)):
            raise _too_long(first + int(found[1]), separator) from error
        if found := re.search(r"string starting at row (\d+)", str(error)):
            raise _open_quote(first + int(found[1]) + 1) from error
        raise
    if is_unquoted:
        cells = cells.apply(_without_quotes)
    starts = _first_lines(cells, widths, len(names), first)
    cells = cells.set_axis(first + 1 + starts).rename_axis("line").iloc[body:]
    widths = widths[starts][body:]

    extra = (cells[len(names)].str.strip() != "").to_numpy(bool)
    is_r = header and (separator != "," or head[first].startswith('"')) and (widths[widths > 0] > len(names)).all()
    if extra.any() and not (is_r and cells[0][widths > 0].is_unique):
        raise _too_long(cells.index[extra][0], separator)
    frame = cells.drop(columns=0 if extra.any() else len(names)).set_axis(names, axis=1)
    is_remark = _remarks(frame, widths, separator)
    frame = frame[~is_remark] if is_remark.any() else frame
    titles = [number for number, line in enumerate(head[:first], 1) if line.strip(f"{_SEPARATORS}\n")]
    frame.attrs = {"separator": separator, "no_rows": titles + cells.index[is_remark].tolist()}
    return frame


def _layout(head: Sequence[str], expected: Collection[str], columns: Sequence[str]) -> tuple[str, int, list[str]]:
    """The separator, the number of lines above the table, and its header if it has one."""
    if not "".join(head).strip():
        raise InputError("there is nothing: the file is empty")

    def cells(first: int, separator: str) -> list[str]:
        lines = (line.replace("\t", " ").strip() for line in head[first:]) if separator == " " else head[first:]
        return next(csv.reader(lines, delimiter=separator, skipinitialspace=True))

    found: list[tuple[tuple[int, ...], str, int, list[str]]] = []
    for separator in _SEPARATORS:
        first, matches = header_among((cells(line, separator) for line in range(len(head))), expected)
        names = cells(first, separator)
        likeness = matches, separator != " " and len(names) > 1, -first, separator != " " and len(names), len(names)
        found.append((likeness if matches else (0, len(names) > 1, *likeness[1:]), separator, first, names))
    best, separator, first, names = max(found, key=lambda own: own[0])
    if not columns or best[0] == len(set(expected)):
        return separator, first, names
    first = next(number for number, line in enumerate(head) if line.strip() and not line.startswith("#"))
    for separator in _SEPARATORS:
        if len(row := cells(first, separator)) >= len(columns) and row[len(columns) :] in ([], [""]):
            return separator, first, []
    raise InputError(f"the dataset option columns has {len(columns)} names, and line {first + 1} hasn't as many cells")


def _width(line: str, separator: str) -> int:
    """The most cells that the line can have."""
    return 0 if line.isspace() else len(line.split()) if separator == " " else line.count(separator) + 1


def _without_quotes(column: pd.Series) -> pd.Series:
    if not column.str.startswith('"').any():
        return column
    return column.mask(column.str.fullmatch('"([^"]|"")*"'), column.str.slice(1, -1).str.replace('""', '"'))


def _first_lines(cells: pd.DataFrame, widths: np.ndarray, width: int, first: int) -> np.ndarray:
    """Of each row, from 0. A quoted cell may hold line breaks, but not whole rows."""
    if len(cells) == len(widths):
        return np.arange(len(cells))
    spans = 1 + sum(column.str.count("\n").to_numpy(int) for _, column in cells.items())
    starts = np.cumsum(spans) - spans
    is_rows = np.minimum.reduceat(np.where(widths, widths, width), starts) >= width
    if width > 1 and is_rows[spans > 1].mean() > 0.5:
        raise _open_quote(first + 1 + starts[is_rows & (spans > 1)][0])
    widths[starts] = np.add.reduceat(np.maximum(widths - 1, 0), starts) + (widths[starts] > 0)
    return starts


def _remarks(frame: pd.DataFrame, widths: np.ndarray, separator: str) -> np.ndarray:
    """Which lines are comments or footnotes. In any other short line, a lost cell may have shifted the rest."""
    is_remark = (widths > 0) & (widths < frame.shape[1])
    if not is_remark.any():
        return is_remark
    is_short = is_remark & (widths > 1) & ~frame.iloc[:, 0].str.startswith("#").to_numpy(bool)
    is_remark &= ~is_short
    is_short[is_short] = (frame[is_short] != "").any(axis=1)
    # Some programs never write the empty cells at a line's end.
    is_habit = is_short.sum() > 1 and separator != " " and (frame.iloc[:, -1][widths >= frame.shape[1]] != "").all()
    if is_short.any() and not is_habit:
        raise InputError(f"line {frame.index[is_short][0]} has fewer cells than the header; write out the empty ones")
    return is_remark


def _too_long(line: int, separator: str) -> InputError:
    return InputError(f"line {line} has more cells than the header; quote a value that holds {separator!r}")


def _open_quote(line: int) -> InputError:
    return InputError(f"line {line} has a quotation mark that stays open, and would swallow the lines below it")
