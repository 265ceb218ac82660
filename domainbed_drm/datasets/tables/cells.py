"""From a column as it was read to names or categories."""

import re
from collections.abc import Collection, Sequence
from decimal import Decimal
from typing import Any

import numpy as np
import pandas as pd

from domainbed_drm.core.errors import InputError
from domainbed_drm.datasets.names import composed, plain_text

# What people and programs write for a value that they don't have.
NO_VALUE = {"", "?", "na", "n/a", "n.a.", "nan", "null", "#n/a", "<na>", "nat", "\\n", "#div/0!", "#value!"}
DASHES = {"-", "--", "---", "–", "—", "."}
MAYBE_NO_VALUE = {"unknown", "unk", "missing", "unlabeled", "unlabelled", "undefined", "not available", "nil", "tbd"}
NO_NUMBER = NO_VALUE | DASHES | {"none"}  # as categories, these mean something
NUMERAL = r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?"
_UNSEEN = str.maketrans("\xa0\u2007\u2009\u202f", "    ", "\0\u200b\ufeff")


def distinct(column: pd.Series) -> tuple[np.ndarray, list[str]]:
    """Each cell's code, and by code its text. The last text is empty, for the code -1 of a gap."""
    try:
        codes, values = pd.factorize(column)
    except TypeError as error:
        raise InputError(f"the column {column.name!r} must have one text or number in each row") from error
    return codes, [*map(_written, values.tolist()), ""]


def as_names(column: pd.Series, *, as_written: bool = False) -> pd.Categorical:
    """Only an empty cell is a gap, since NA and None may be names. Unless `as_written`, 1.0 is called 1."""
    codes, texts = distinct(column)
    texts = list(map(spaced, texts))
    return categorical(codes, texts if as_written else list(map(without_zeros, texts)))


def as_ids(column: pd.Series, gaps: Collection[str] = ()) -> pd.Categorical:
    codes, texts = distinct(column)
    return categorical(codes, list(map(without_zeros, without_gaps(texts, gaps, NO_NUMBER))))


def as_categories(column: pd.Series, gaps: Collection[str] = ()) -> tuple[pd.Categorical, bool]:
    """And whether they stay as written, which they do where letter case or zeros tell any two of them apart."""
    codes, texts = distinct(column)
    texts = list(map(spaced, without_gaps(texts, gaps)))
    folded = [without_zeros(text).casefold() for text in texts]
    is_exact = len(set(folded)) < len(set(texts))
    return categorical(codes, texts if is_exact else folded), is_exact


def as_known(column: pd.Series, known: Sequence[str], gaps: Collection[str], is_exact: bool | None) -> pd.Categorical:
    """New cells, spelled as the `known` categories are. pandas may have made the number 1 of the code 01.

    `is_exact` is None for a model of format 2, which takes the plainest of codes that are one number.
    """
    codes, texts = distinct(column)
    by_number: dict[Decimal, list[str]] = {}
    for name in known:
        if re.fullmatch(NUMERAL, name):
            by_number.setdefault(Decimal(name), []).append(name)
    found = []
    for text in without_gaps(texts, gaps):
        name = text if is_exact else without_zeros(text).casefold()
        alike = by_number.get(Decimal(text), []) if re.fullmatch(NUMERAL, text) else []
        if len(alike) > 1 and is_exact is not None and pd.api.types.is_numeric_dtype(column):
            raise InputError(f"the number {text} in {column.name!r} may be {' or '.join(alike)}; give it as text")
        found.append(name if name in known else alike[0] if len(alike) == 1 else spaced(name))
    return categorical(codes, found)


def without_gaps(texts: Sequence[str], gaps: Collection[str], usual: set[str] = NO_VALUE) -> list[str]:
    no_values = usual | {without_zeros(_written(gap)).casefold() for gap in gaps}
    return ["" if without_zeros(text).casefold() in no_values else text for text in texts]


def without_zeros(text: str) -> str:
    return re.sub(r"^(-?\d+)[.,]0{1,2}$", r"\1", text) if text.endswith("0") else text


def spaced(text: str) -> str:
    """With plain spaces, and without the characters that nobody sees."""
    return text.translate(_UNSEEN)


def categorical(codes: np.ndarray, texts: Sequence[str]) -> pd.Categorical:
    """Its categories are sorted, and the empty text is a gap."""
    names = sorted(set(texts) - {""})
    places = {name: place for place, name in enumerate(names)}
    recoded = np.array([places.get(text, -1) for text in texts])[codes]
    return pd.Categorical.from_codes(recoded, pd.Index(names, dtype=object))


def counts_of(column: pd.Categorical) -> np.ndarray:
    """By category."""
    return np.bincount(column.codes[column.codes >= 0], minlength=len(column.categories))


def _written(value: Any) -> str:
    """One spelling for what a spreadsheet, a CSV file and Parquet each write in their own way."""
    text = composed(plain_text(value))
    if text.lower() in ("true", "false"):
        return text.capitalize()
    return text[:10] if text.endswith(" 00:00:00") and re.match(r"\d{4}-\d\d-\d\d 0", text) else text
