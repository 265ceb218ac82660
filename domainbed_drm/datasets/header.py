"""Finds the row that names the columns of a user's table, and then each column by its name."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from domainbed_drm.core.errors import InputError, abridged
from domainbed_drm.datasets.names import column_key, column_name

MOST_TITLE_LINES = 100


def header_among(rows: Iterable[Sequence[Any]], expected: Collection[str]) -> tuple[int, int]:
    """The place of the first row that has the most of the expected names, and how many it has."""
    keys, best, place = set(map(column_key, expected)), (0, False), 0
    for number, row in enumerate(rows):
        cells = set(map(column_key, row)) - {""}
        if (likeness := (len(cells & keys), len(cells) > 1)) > best:
            best, place = likeness, number
        if best == (len(keys), True):
            break
    return place, best[0]


class Columns:
    """Letter case matters in a column's name only where two names differ in nothing else."""

    def __init__(self, names: Iterable[Any]):
        self.names = list(map(column_name, names))
        self._spellings: dict[str, dict[str, list[int]]] = defaultdict(dict)
        for place, name in enumerate(self.names):
            self._spellings[name.casefold()].setdefault(name, []).append(place)
        self.keys = [""] * len(self.names)  # empty for a column without a name; a repeat of b is b.1, as in pandas
        for key, spellings in list(self._spellings.items()):
            for name, (first, *repeats) in spellings.items() if key else ():
                self.keys[first] = name if len(spellings) > 1 else key
                free = (f"{self.keys[first]}.{number}" for number in range(1, len(self.names) + 1))
                for place in repeats:
                    self.keys[place] = repeat = next(own for own in free if own.casefold() not in self._spellings)
                    self._spellings[repeat.casefold()] = {repeat: [place]}

    def __contains__(self, name: str) -> bool:
        return column_key(name) in self._spellings

    def places(self, name: str, hint: str = "") -> list[int]:
        """Of the column and its repeats."""
        if name not in self:
            raise InputError(f"the column {name!r} is missing; found {abridged(self.names, 20) or 'none'}{hint}")
        spellings = self._spellings[column_key(name)]
        if len(spellings) > 1 and column_name(name) not in spellings:
            raise InputError(f"the column {name!r} could be {' or '.join(map(repr, spellings))}; name it exactly")
        return spellings.get(column_name(name)) or next(iter(spellings.values()))


def position_of(name: str, names: Iterable[Any], hint: str = "") -> int:
    first, *repeats = Columns(names).places(name, hint)
    if repeats:
        raise InputError(f"the column {name!r} is given twice")
    return first
