"""From a column as it was read to numbers or to categories."""

import re
from collections.abc import Collection
from typing import Any

import numpy as np
import pandas as pd

from domainbed_drm.core.errors import InputError
from domainbed_drm.datasets.names import composed, plain_text
from domainbed_drm.datasets.tables.files import GAPS, NUMBER

NO_VALUE = {gap.casefold() for gap in GAPS} | {"<na>", "nat", "\\n", "#div/0!", "#value!"}
_NO_NUMBER = NO_VALUE | {"-", "--", "–", "—", ".", "none"}  # as categories, these mean something
_UNITS_AND_SPACES = re.compile(r"[%$€£\s'’]")


def as_names(column: pd.Series) -> pd.Categorical:
    """Labels or domains. Only an empty cell is a gap, since NA and None may be names."""
    codes, values = pd.factorize(column)
    return _categorical(codes, [_text(value) for value in values])


def as_categories(column: pd.Series, gaps: Collection[str] = ()) -> pd.Categorical:
    codes, values = pd.factorize(column)
    no_values = NO_VALUE | {_text(gap).casefold() for gap in gaps}
    texts = [_text(value).casefold() for value in values]
    return _categorical(codes, ["" if text in no_values else text for text in texts])


def as_numbers(column: pd.Series, decimal: str, gaps: Collection[str] = (), *, required: bool) -> np.ndarray | None:
    """None for a column of text, unless `required`. Gaps are NaN."""
    if pd.api.types.is_numeric_dtype(column) and not pd.api.types.is_bool_dtype(column):
        numbers = column.to_numpy(dtype=float, na_value=np.nan)
    elif (parsed := _parsed(column, decimal, gaps, required)) is None:
        return None
    else:
        numbers = parsed
    coded = [number for gap in gaps if (number := _number(gap, ".")) is not None]
    is_gap = np.isinf(numbers) | np.isin(numbers, coded)
    return np.where(is_gap, np.nan, numbers) if is_gap.any() else numbers


def _parsed(column: pd.Series, decimal: str, gaps: Collection[str], required: bool) -> np.ndarray | None:
    codes, values = pd.factorize(column)
    no_values = _NO_NUMBER | {_text(gap).casefold() for gap in gaps}
    is_gap = [_text(value).casefold() in no_values for value in values]
    tried = []
    for mark in dict.fromkeys([decimal, *NUMBER]):  # one for the whole column, and the file's if it fits
        tried.append([np.nan if gap else _number(value, mark) for value, gap in zip(values, is_gap, strict=True)])
        if None not in tried[-1]:
            return np.array([*tried[-1], np.nan], dtype=float)[codes]
    numbers = min(tried, key=lambda own: own.count(None))
    words = [place for place, number in enumerate(numbers) if number is None]
    # As categories, numbers would lose their order without a word.
    mixes_marks = all(any(own[place] is not None for own in tried) for place in words)
    if required or mixes_marks or len(numbers) - len(words) >= max(10, 4 * len(words)):
        row, word = column.index[np.argmax(codes == words[0])], plain_text(values[words[0]])
        remedy = "" if required else " List it in the dataset option missing, or the column in categorical"
        remedy = " The column's other numbers have the other decimal mark" if mixes_marks else remedy
        raise InputError(f"the column {column.name!r} holds numbers, but row {row} has {word!r}.{remedy}")
    return None


def _number(value: Any, decimal: str) -> float | None:
    if isinstance(value, int | float | np.number) and not isinstance(value, bool):
        return float(value)
    text = _UNITS_AND_SPACES.sub("", str(value).lower().replace("−", "-"))
    if NUMBER[decimal].fullmatch(text):
        return float(text.replace("," if decimal == "." else ".", "").replace(",", "."))
    return np.inf if text.lstrip("+-") in ("inf", "infinity") else None


def _text(value: Any) -> str:
    """One spelling for what a spreadsheet, a CSV file and Parquet each write in their own way."""
    text = composed(plain_text(value.item() if isinstance(value, np.generic) else value))
    if text.lower() in ("true", "false"):
        return text.capitalize()
    return re.sub(r"^(-?\d+)[.,]0{1,2}$|^(\d{4}-\d\d-\d\d) 00:00:00$", r"\1\2", text)


def _categorical(codes: np.ndarray, texts: list[str]) -> pd.Categorical:
    """Its categories are sorted, and the empty text is a gap."""
    names = sorted(set(texts) - {""})
    places = {name: place for place, name in enumerate(names)}
    recoded = np.array([*(places.get(text, -1) for text in texts), -1])[codes]
    return pd.Categorical.from_codes(recoded, pd.Index(names, dtype=object))
