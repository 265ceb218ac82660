"""How a table's rows become a network's inputs. It is fitted on the training rows alone, and kept with the model."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from domainbed_drm.core.errors import InputError, abridged, log
from domainbed_drm.datasets.header import position_of
from domainbed_drm.datasets.names import plain_text
from domainbed_drm.datasets.tables.cells import as_categories, as_numbers
from domainbed_drm.datasets.tables.own import Column, Table

MOST_CATEGORIES = 100  # of a column; rarer ones count as unknown
MOST_DEVIATIONS = 10  # a value further from the mean would drown the other columns


@dataclass(frozen=True)
class TableEncoding:
    scales: dict[str, tuple[float, float]]  # the mean and the deviation of each column of numbers
    flagged: list[str]  # those of them that had gaps, and so get an input that marks a gap
    categories: dict[str, list[str]]  # each gets an input; the empty one is a gap
    gaps: dict[str, list[str]]  # further values that stand for one, by column
    ignored: list[str]  # predict repeats these columns, so that its rows can be told apart
    decimal: str | None

    @classmethod
    def fitted(cls, table: Table, rows: np.ndarray) -> Self:
        scales, flagged, categories = {}, [], {}
        for name, column in table.inputs.items():
            if isinstance(column, pd.Categorical):
                counts = np.bincount(column.codes[rows].astype(int) + 1)
                commonest = np.argsort(-counts, kind="stable")[: min(MOST_CATEGORIES, np.count_nonzero(counts))]
                categories[name] = sorted(column.categories[place - 1] if place else "" for place in commonest)
                continue
            known = column[rows][~np.isnan(column[rows])]
            varies = len(known) > 0 and known.min() < known.max()
            scales[name] = (float(known.mean()), float(known.std())) if varies else (0.0, 0.0)
            flagged += [name] * (len(known) < len(rows))
        return cls(scales, flagged, categories, table.options.gaps(), list(table.options.ignore), table.options.decimal)

    @property
    def columns(self) -> list[str]:
        return [*self.scales, *self.categories]

    @property
    def width(self) -> int:
        return len(self.scales) + len(self.flagged) + sum(map(len, self.categories.values()))

    def stored(self, frame: pd.DataFrame) -> Tensor:
        """New rows in their compact form. Further columns are left alone."""
        names = list(map(plain_text, frame.columns))
        columns: dict[str, Column] = {}
        for name in self.columns:
            try:
                cells, gaps = frame.iloc[:, position_of(name, names)], self.gaps.get(name, ())
            except InputError as error:
                raise InputError(f"the model needs all the columns that it was trained on, and {error}") from error
            if name in self.scales:
                columns[name] = as_numbers(cells, frame.attrs.get("decimal", "."), gaps, required=True)
                continue
            columns[name] = categories = as_categories(cells, gaps)
            if unknown := sorted(set(categories.categories) - set(self.categories[name])):
                log.warning("the model didn't learn the categories %s of %r, and ignores them", abridged(unknown), name)
        stored = self.compact(columns, np.arange(len(frame)))
        for name, scaled in zip(self.scales, stored.T, strict=False):
            if (scaled.abs() >= MOST_DEVIATIONS).sum() > (~scaled.isnan()).sum() / 2:
                log.warning(
                    "most values of %r lie far outside those that the model knows; is their unit the same?", name
                )
        return stored

    def compact(self, columns: Mapping[str, Column], rows: np.ndarray) -> Tensor:
        """The scaled numbers with NaN for a gap, and then for each column of categories the place of its input."""
        stored = np.empty((len(self.columns), len(rows)), dtype=np.float32)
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
            places = [place for place, name in enumerate(self.scales) if name in self.flagged]
            self._flagged_places[device] = torch.tensor(places, dtype=torch.long).to(device)
        return self._flagged_places[device]

    @cached_property
    def _flagged_places(self) -> dict[torch.device, Tensor]:
        return {}
