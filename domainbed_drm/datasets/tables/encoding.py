"""How a table's rows become a network's inputs. It is fitted on the training rows alone, and kept with the model."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self, TypeAlias

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from domainbed_drm.core.errors import InputError, abridged, log
from domainbed_drm.datasets.header import Columns
from domainbed_drm.datasets.tables.cells import as_known, as_names
from domainbed_drm.datasets.tables.dates import as_days
from domainbed_drm.datasets.tables.inputs import (
    Column,
    Reading,
    as_matrix,
    decimal_marks,
    holds_lists,
    learnable,
    required_numerals,
    spread,
)
from domainbed_drm.datasets.tables.own import Table

MOST_CATEGORIES = 100  # of a column; rarer ones count as unknown
MOST_DEVIATIONS = 10  # a value further from the mean would drown the other columns
Embed: TypeAlias = Callable[[Sequence[str]], np.ndarray]


def embedded(name: str, texts: pd.Categorical, embed: Embed) -> dict[str, Column]:
    """A column of numbers for each entry of the texts' vectors. A gap is the empty text."""
    return spread(name, embed([*texts.categories, *[""] * bool(texts.isna().any())])[texts.codes])


@dataclass(frozen=True)
class TableEncoding:
    scales: dict[str, tuple[float, float]]  # the mean and the deviation of each column of numbers
    flagged: list[str]  # those of them that had gaps, and so get an input that marks a gap
    categories: dict[str, list[str]]  # each gets an input; the empty one is a gap
    gaps: dict[str, list[str]]  # further values that stand for one, by column
    ignored: list[str]  # predict repeats these columns, so that its rows can be told apart
    decimal: str | None
    # Format 2 has none of these.
    readings: dict[str, Reading] = field(default_factory=dict)
    header: list[str] = field(default_factory=list)  # for files that have none
    label_type: str = ""
    text_digest: str = ""  # of the encoder

    @classmethod
    def fitted(cls, table: Table, inputs: Mapping[str, Column], rows: np.ndarray, text_digest: str = "") -> Self:
        """`inputs` are the table's, with vectors in place of its texts."""
        scales, flagged, categories, readings = {}, [], {}, dict(table.readings)
        for name, column in inputs.items():
            if isinstance(column, pd.Categorical):
                is_learnable = learnable(column)
                if len(is_learnable) and not is_learnable.any():
                    del readings[name]
                    continue
                counts = np.bincount(column.codes[rows].astype(int) + 1, minlength=1 + len(column.categories))
                counts[1:] *= is_learnable
                commonest = np.argsort(-counts, kind="stable")[: min(MOST_CATEGORIES, np.count_nonzero(counts))]
                categories[name] = sorted(column.categories[place - 1] if place else "" for place in commonest)
                continue
            known = column[rows][~np.isnan(column[rows])]
            varies = len(known) > 0 and known.min() < known.max()
            scales[name] = (float(known.mean()), float(known.std())) if varies else (0.0, 0.0)
            flagged += [name] * (len(known) < len(rows))
        if not scales and not any(categories.values()):
            raise InputError(
                f"no input is left, since nearly every row has a value of its own in {abridged(list(inputs))}. "
                "List a column of free text in the dataset option text"
            )
        options = table.options
        ignored = [*options.ignore, *filter(None, [options.subject])]
        further = readings, list(options.columns), table.label_type, text_digest
        return cls(scales, flagged, categories, table.gaps, ignored, options.decimal, *further)

    @property
    def columns(self) -> list[str]:
        """Those that new rows must have."""
        return list(self.readings) or [*self.scales, *self.categories]

    @property
    def width(self) -> int:
        return len(self.scales) + len(self.flagged) + sum(map(len, self.categories.values()))

    def stored(self, frame: pd.DataFrame, embed: Embed) -> Tensor:
        """New rows in their compact form. Further columns are left alone."""
        names, every = Columns(frame.columns), [column for _, column in frame.items()]
        try:
            places = {names.places(name)[0]: name for name in self.columns}
            if lacking := sorted(set(self.columns) - set(places.values())):
                raise InputError(f"{lacking[0]!r} or its twin in another letter case is missing")
        except InputError as error:
            raise InputError(f"the model needs all the columns that it was trained on, and {error}") from error
        cells = {name: every[place] for place, name in places.items()}
        columns: dict[str, Column] = {}
        if self.readings:
            for name, column in cells.items():
                columns |= self._read_again(name, column, embed)
        else:
            columns = self._read_for_format_2(cells, frame.attrs.get("separator", ","))
        for name, known in self.categories.items():
            given: pd.Categorical = columns[name]
            if unknown := sorted(set(given.categories) - set(known)):
                log.warning("the model didn't learn the categories %s of %r, and ignores them", abridged(unknown), name)
        stored = self.compact(columns, np.arange(len(frame)))
        numbers = stored[:, : len(self.scales)]
        is_far = (numbers.abs() >= MOST_DEVIATIONS).sum(dim=0) > (~numbers.isnan()).sum(dim=0) / 2
        if far := [repr(name) for name, own in zip(self.scales, is_far.tolist(), strict=True) if own]:
            log.warning(
                "most values of %s lie far outside those that the model knows; is the unit the same?", abridged(far)
            )
        is_empty = numbers.isnan().all(dim=0).tolist()
        if empty := sorted({name for name, own in zip(self.scales, is_empty, strict=True) if own} - set(self.flagged)):
            log.warning("these columns are wholly empty, and count as their means: %s", abridged(empty))
        return stored

    def _read_again(self, name: str, cells: pd.Series, embed: Embed) -> dict[str, Column]:
        reading, gaps = self.readings[name], self.gaps.get(name, ())
        if reading["kind"] == "list":
            return spread(name, as_matrix(cells, reading["length"]))
        if holds_lists(cells):
            raise InputError(f"the column {cells.name!r} has lists, and had one value in each row in training")
        if reading["kind"] == "text":
            return embedded(name, as_names(cells, as_written=True), embed)
        if reading["kind"] == "times":
            return {name: as_days(cells, gaps, reading["day_first"])[0]}
        if reading["kind"] == "numbers":
            mean, deviation = self.scales[name]
            return {name: required_numerals(cells, gaps).read_again(reading["marks"], abs(mean) + deviation)}
        known = self.categories[name]
        column = as_known(cells, known, gaps, reading["exact"])
        if "" not in known and (none := [own for own in known if own in ("None", "none")]):  # pandas reads it as a gap
            column = column.set_categories(column.categories.union(none)).fillna(none[0])
        return {name: column}

    def _read_for_format_2(self, cells: Mapping[str, pd.Series], separator: str) -> dict[str, Column]:
        """Its columns show their own decimal marks, and its numbers were learnt without any apostrophe or space."""

        def bare(cell: Any) -> Any:
            return "".join(cell.replace("'", "").replace("’", "").split()) if isinstance(cell, str) else cell

        numerals = {}
        for name in self.scales:
            column = cells[name] if cells[name].dtype.kind in "fiu" else cells[name].astype(object).map(bare)
            numerals[name] = required_numerals(column, list(map(bare, self.gaps.get(name, ()))))
        marks = decimal_marks(numerals, self.decimal, separator)
        columns: dict[str, Column] = {name: numerals[name].read(mark) for name, mark in marks.items()}
        for name, known in self.categories.items():
            columns[name] = as_known(cells[name], known, self.gaps.get(name, ()), is_exact=None)
        return columns

    def compact(self, columns: Mapping[str, Column], rows: np.ndarray) -> Tensor:
        """The scaled numbers with NaN for a gap, and then for each column of categories the place of its input."""
        stored = np.empty((len(self.scales) + len(self.categories), len(rows)), dtype=np.float32)
        for place, (name, (mean, deviation)) in enumerate(self.scales.items()):
            # A column that was constant in training has taught nothing, so it stays at 0.
            scaled = (columns[name][rows] - mean) / (deviation or np.inf)
            stored[place] = scaled.clip(-MOST_DEVIATIONS, MOST_DEVIATIONS)
        first = 1  # place 0 takes the unknown categories, and is cut off
        for place, (name, known) in enumerate(self.categories.items(), len(self.scales)):
            column: pd.Categorical = columns[name]
            places = {category: first + number for number, category in enumerate(known)}
            stored[place] = np.array([places.get(own, 0) for own in (*column.categories, "")])[column.codes[rows]]
            first += len(known)
        return torch.from_numpy(np.ascontiguousarray(stored.T))

    def expanded(self, stored: Tensor) -> Tensor:
        """A batch at a time, since one-hot inputs for a whole table would take many times its memory."""
        numbers, places = stored[:, : len(self.scales)], stored[:, len(self.scales) :].long()
        flags = numbers.isnan().index_select(1, self._flagged_on(stored.device))
        one_hot = stored.new_zeros(len(stored), 1 + self.width - numbers.shape[1] - flags.shape[1]).scatter_(
            1, places, 1.0
        )
        return torch.cat([numbers.nan_to_num(), flags, one_hot[:, 1:]], dim=1)

    def _flagged_on(self, device: torch.device) -> Tensor:
        if device not in self._flagged_places:
            flagged = set(self.flagged)
            places = [place for place, name in enumerate(self.scales) if name in flagged]
            self._flagged_places[device] = torch.tensor(places, dtype=torch.long).to(device)
        return self._flagged_places[device]

    @cached_property
    def _flagged_places(self) -> dict[torch.device, Tensor]:
        return {}
