"""Finds the row that names the columns of a user's table. Title lines may stand above it."""

import csv
import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

from domainbed_drm.core.errors import InputError, abridged
from domainbed_drm.datasets.names import column_key

MOST_TITLE_LINES = 100
_SEPARATORS = ",;\t|"


class Header(NamedTuple):
    skipped: int  # the lines above it
    separator: str
    names: list[str]


def header_row(rows: Sequence[Sequence[object]], expected: Collection[str]) -> int:
    """The first that has the most of the expected names."""
    keys = set(map(column_key, expected))

    def likeness(number: int) -> tuple[int, bool]:
        cells = {column_key(cell).strip('#" ') for cell in rows[number]} - {""}
        return len(cells & keys), len(cells) > 1

    return max(range(len(rows)), key=likeness)


def find_header(lines: Sequence[str], expected: Collection[str]) -> Header:
    skipped = header_row([re.split(f"[{_SEPARATORS}]", line) for line in lines], expected)
    line = lines[skipped]
    # Only what stands beside the expected names can be the separator: other names may hold commas.
    names = "|".join(map(re.escape, expected))
    beside = re.findall(rf'(?i)(?:{names})[" ]*([{_SEPARATORS}])|([{_SEPARATORS}])[" ]*(?:{names})', line)
    candidates = "".join(after or before for after, before in beside) or _SEPARATORS
    separator = max(candidates, key=line.count)
    cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    return Header(skipped, separator, cells)


def position_of(name: str, names: Sequence[str], hint: str = "") -> int:
    keys = list(map(column_key, names))
    if keys.count(column_key(name)) > 1:
        raise InputError(f"the column {name!r} is given twice")
    if column_key(name) not in keys:
        raise InputError(f"the column {name!r} is missing; found {abridged(names, 20) or 'none'}{hint}")
    return keys.index(column_key(name))
