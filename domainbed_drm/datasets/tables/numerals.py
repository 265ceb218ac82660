"""From a column as it was read to numbers."""

import numbers
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from domainbed_drm.core.errors import InputError
from domainbed_drm.datasets.names import plain_text
from domainbed_drm.datasets.tables.cells import MAYBE_NO_VALUE, NO_NUMBER, NUMERAL

OTHER = {".": ",", ",": "."}
# What a cell is. SHOWS has its decimal mark, GROUPS the mark between its thousands, and in 1.234 the mark is UNCLEAR.
PLAIN, WORD = 0, 1
SHOWS, GROUPS, UNCLEAR = {".": 2, ",": 3}, {".": 4, ",": 5}, {".": 6, ",": 7}
_USUAL_GAPS = pa.array(["", "NA", "?", "N/A", "n/a", "null", "NULL"])
# Full-width digits and signs, and the typographer's minus.
_NARROW = {wide: wide - 0xFEE0 for wide in range(0xFF01, 0xFF5F)} | {ord("−"): ord("-")}
# Runs of nines and their like, and the limits of 16 and 32 bits.
_CODE = re.compile(r"-9|-?(9{2,}[78]?|8{3,}|7{3,})(\.9+|\.25)?|-?3276[78]|65535|-?214748364[78]")


@dataclass(frozen=True)
class Numerals:
    cells: pd.Series
    values: np.ndarray  # NaN for a gap or a word. An unclear mark is taken for a decimal one
    kinds: np.ndarray
    gaps: Collection[str]

    def has(self, kind: int) -> bool:
        return bool((self.kinds == kind).any())

    def first(self, *kinds: int) -> tuple[Any, str]:
        """The row and the text of such a cell."""
        place = np.isin(self.kinds, kinds).argmax()
        return self.cells.index[place], plain_text(self.cells.iloc[place])

    def shown_mark(self) -> str | None:
        """The decimal mark, by the cells that can be read in only one way."""
        showing = {mark: (SHOWS[mark], GROUPS[OTHER[mark]]) for mark in OTHER}
        counts = {mark: sum(np.count_nonzero(self.kinds == kind) for kind in own) for mark, own in showing.items()}
        rarer, commoner = sorted(counts, key=counts.__getitem__)
        if counts[rarer]:
            raise self.stray(showing[rarer], " The column's other numbers have the other decimal mark")
        return commoner if counts[commoner] else None

    def stray(self, kinds: Collection[int], remedy: str = "") -> InputError:
        row, text = self.first(*kinds)
        return InputError(f"the column {self.cells.name!r} holds numbers, but row {row} has {text!r}.{remedy}")

    def are_words(self) -> bool:
        """Whether it is a column of text. As categories, numbers with a stray word would lose their order unseen."""
        is_word, is_number = self.kinds == WORD, ~np.isnan(self.values)
        words, figures = np.count_nonzero(is_word), np.count_nonzero(is_number)
        if not words or not figures:
            return bool(words)
        different = {plain_text(word).casefold() for word in self.cells[is_word].unique()}
        fewest_numbers = 3 if different <= MAYBE_NO_VALUE else max(10, 4 * len(different))
        if figures >= (3 if words == 1 else 19 * words) or len(np.unique(self.values[is_number])) >= fewest_numbers:
            raise self.stray([WORD], " List it in the dataset option missing, or the column in categorical")
        return True

    def marks(self, decimal: str) -> dict[str, str]:
        """For each mark that the column has, the decimal mark that goes with it."""
        return {mark: decimal for mark in OTHER if any(self.has(own[mark]) for own in (SHOWS, GROUPS, UNCLEAR))}

    def read(self, decimal: str) -> np.ndarray:
        return self._finished(self.kinds == UNCLEAR[OTHER[decimal]])

    def read_again(self, marks: Mapping[str, str], typical: float) -> np.ndarray:
        """Each cell on its own: as in training or, for a mark that training never met, nearest to a `typical` size."""
        is_thousands, shown = np.zeros(len(self.values), dtype=bool), self.shown_mark()
        for mark, kind in UNCLEAR.items():
            is_own = self.kinds == kind
            are_thousands = marks[mark] != mark if mark in marks else abs(self.values) * 1000**0.5 < typical
            is_thousands |= is_own & are_thousands
            if shown and (is_thousands[is_own] == (shown == mark)).any():
                raise self.stray(
                    [kind], f" The model would misread it beside the decimal mark {shown!r}; use one style"
                )
        return self._finished(is_thousands)

    def _finished(self, is_thousands: np.ndarray) -> np.ndarray:
        values = (
            np.where(is_thousands, (self.values * 1000).round(), self.values) if is_thousands.any() else self.values
        )
        is_gap = np.isinf(values)
        if coded := [float(gap) for gap in self.gaps if re.fullmatch(NUMERAL, gap)]:
            is_gap |= np.isin(values, [*coded, *(float(np.float32(code)) for code in coded if code % 1)])  # as stored
        return np.where(is_gap, np.nan, values) if is_gap.any() else values


def numerals_of(column: pd.Series, gaps: Collection[str] = ()) -> Numerals:
    if pd.api.types.is_numeric_dtype(column) and not pd.api.types.is_bool_dtype(column):
        values = column.to_numpy(dtype=float, na_value=np.nan)
        return Numerals(column, values, np.zeros(len(values), np.int8), gaps)
    if isinstance(column.dtype, pd.ArrowDtype | pd.StringDtype):
        with suppress(pa.ArrowInvalid):
            texts = pa.array(column).cast(pa.string())
            _bare(texts[:100])  # most columns of words fail here, at no cost
            return Numerals(column, *_bare(texts), gaps)
    codes, found = pd.factorize(column)
    cells: list[Any] = [*found.tolist(), None]
    is_typed = np.array([isinstance(cell, numbers.Real | Decimal) and not isinstance(cell, bool) for cell in cells])
    texts = pa.array(
        ["" if typed else plain_text(cell).translate(_NARROW) for cell, typed in zip(cells, is_typed, strict=True)]
    )
    values, kinds = _dressed(texts, gaps)
    values[is_typed] = [float(cell) for cell, typed in zip(cells, is_typed, strict=True) if typed]
    return Numerals(column, values[codes], kinds[codes], gaps)


def suspect_gap(values: np.ndarray) -> str | None:
    """A value such as -9999 that stands apart from all others, as a code for a gap does."""
    for end in (np.fmin.reduce(values), np.fmax.reduce(values)):
        if not abs(end) >= 9:
            continue
        text = f"{end:.0f}" if end % 1 == 0 and abs(end) < 1e15 else str(end)
        count = np.count_nonzero(values == end)
        is_code = abs(end) > 1e15 or (_CODE.fullmatch(text) is not None and (count > 1 or end != 99))
        if not is_code and count < 3:
            continue
        others = np.unique(values[(values != end) & ~np.isnan(values)])
        whole = others[(abs(others) >= 99) & (others * 10 % 1 == 0)].tolist() if is_code else []
        others = np.setdiff1d(others, [own for own in whole if _CODE.fullmatch(plain_text(own))])
        if len(others) < (2 if is_code else 10):
            continue
        is_only_negative = is_code and end < 0 <= others[0] and (count > 1 or end < -9)
        if is_only_negative or abs(others - end).min() > (2 if is_code else 20) * np.ptp(others):
            return text
    return None


def _bare(texts: Any) -> tuple[np.ndarray, np.ndarray]:
    """Raises ArrowInvalid unless each is a gap, or a number with at most one mark and nothing around it."""
    texts = pc.if_else(pc.is_in(texts, _USUAL_GAPS), None, texts)
    places = {mark: np.asarray(pc.find_substring(texts, mark).fill_null(-1)) for mark in OTHER}
    pointed = pc.replace_substring(texts, ",", ".") if (places[","] >= 0).any() else texts
    values = np.array(pointed.cast(pa.float64()).fill_null(np.nan))
    lengths, kinds = np.asarray(pc.binary_length(texts).fill_null(0)), np.zeros(len(values), np.int8)
    has_no_exponent = ~np.asarray(pc.match_substring(pc.ascii_lower(texts), "e").fill_null(False))
    may_group = (abs(values) >= 1) & (abs(values) < 1000) & has_no_exponent
    for mark, place in places.items():
        kinds[place >= 0] = SHOWS[mark]
        kinds[(place >= 0) & (lengths - place == 4) & may_group] = UNCLEAR[mark]
    return values, kinds


def _dressed(texts: Any, gaps: Collection[str]) -> tuple[np.ndarray, np.ndarray]:
    """These may have units and groups of thousands, or be words."""

    def matches(pattern: str) -> np.ndarray:
        return np.asarray(pc.match_substring_regex(texts, f"^({pattern})$"))

    texts = pc.utf8_lower(texts)
    texts = pc.if_else(pc.is_in(texts, pa.array([*NO_NUMBER, *(gap.lower() for gap in gaps)])), "nan", texts)
    # Accountants write a negative number as (1.50) or 1.50-. But 2- is a school grade.
    texts = pc.replace_substring_regex(texts, r"^\((.*\d.*)\)$|^(.+\d)-$", r"-\1\2")
    texts = pc.replace_substring_regex(texts, r"^'?([+-]?)[$€£\pZ]*(.+?)[%$€£\pZ]*$", r"\1\2")
    is_spaced = matches(r"[+-]?\d{1,3}(['’\pZ]\d{3})+([.,]\d*)?")
    texts = pc.if_else(is_spaced, pc.replace_substring_regex(texts, r"['’\pZ]", ""), texts)
    grouped = {}
    for mark, decimal in OTHER.items():
        start = rf"[+-]?[1-9]\d{{0,2}}([{mark}]\d{{2,3}})*[{mark}]\d{{3}}"
        grouped[mark] = matches(rf"{start}([{decimal}]\d*)?") & ~matches(r"[^.,]*[.,][^.,]*")
        texts = pc.if_else(grouped[mark], pc.replace_substring(texts, mark, ""), texts)
    is_word = ~matches(NUMERAL.replace(r"\.", "[.,]") + "|nan|[+-]?inf(inity)?")
    values, kinds = _bare(pc.if_else(is_word, "", texts))
    for mark, is_grouped in grouped.items():
        kinds[is_grouped] = GROUPS[mark]
    kinds[is_word] = WORD
    return values, kinds
