"""Decides how each input column is read. A model keeps the decision, and reads new rows by it."""

from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from domainbed_drm.core.errors import InputError, abridged, log
from domainbed_drm.datasets.names import plain_text
from domainbed_drm.datasets.tables.cells import as_categories, as_names, counts_of
from domainbed_drm.datasets.tables.dates import are_times, as_days
from domainbed_drm.datasets.tables.numerals import OTHER, PLAIN, UNCLEAR, WORD, Numerals, numerals_of, suspect_gap

FEWEST_ROWS = 3  # of a category. A rarer value would put a name or an id into the model's file
Column: TypeAlias = np.ndarray | pd.Categorical  # numbers, or categories
# Under "kind": numbers, with their "marks"; times, with "day_first"; categories, with "exact"; a list, with its
# "length"; or text.
Reading: TypeAlias = dict[str, Any]


def read_inputs(
    cells: Mapping[str, pd.Series],
    gaps: Mapping[str, Collection[str]],
    declared: Mapping[str, str],
    decimal: str | None,
    separator: str,
) -> tuple[dict[str, Column], dict[str, Reading]]:
    """`declared` has the kind of the columns that the user has listed. The inputs come in the order of their names."""
    inputs: dict[str, Column] = {}
    readings: dict[str, Reading] = {}
    numerals: dict[str, Numerals] = {}
    for key, column in cells.items():
        own_gaps, kind = gaps.get(key, ()), declared.get(key)
        if holds_lists(column):
            matrix = as_matrix(column)
            inputs |= spread(key, matrix)
            readings[key] = {"kind": "list", "length": matrix.shape[1]}
            continue
        if kind == "text":
            inputs[key], readings[key] = as_names(column, as_written=True), {"kind": "text"}
        elif not kind and column.dtype.kind not in "fiu" and _are_times(column, own_gaps):
            inputs[key], day_first = as_days(column, own_gaps)
            readings[key] = {"kind": "times", "day_first": day_first}
        elif (
            kind or isinstance(column.dtype, pd.CategoricalDtype) or (own := numerals_of(column, own_gaps)).are_words()
        ):
            inputs[key], is_exact = as_categories(column, own_gaps)
            readings[key] = {"kind": "categories", "exact": is_exact}
            if not kind:
                _refuse_false_categories(column.name, inputs[key])
        else:
            numerals[key] = own
    for key, mark in decimal_marks(numerals, decimal, separator).items():
        inputs[key], readings[key] = numerals[key].read(mark), {"kind": "numbers", "marks": numerals[key].marks(mark)}
        if gaps.get(key, True) and (code := suspect_gap(inputs[key])):
            raise InputError(
                f"{code} in the column {cells[key].name!r} is unlike all other values. If it stands for a gap, add "
                f'the dataset option "missing": {code}, or for this column alone "missing": {{"{key}": {code}}}. '
                f'If it is real, add "missing": {{"{key}": []}}'
            )
    if empty := [key for key, column in inputs.items() if pd.isna(column).all()]:
        log.warning(
            "these columns are wholly empty: %s. A formula has no value until a spreadsheet program has saved it",
            abridged(empty),
        )
    return dict(sorted(inputs.items())), readings


def decimal_marks(columns: Mapping[str, Numerals], given: str | None, separator: str) -> dict[str, str]:
    """A column whose own numbers don't show its mark takes the `given` one, or that of the other columns."""
    shown = {key: own.shown_mark() for key, own in columns.items()}
    votes = Counter(filter(None, shown.values()))
    usual = given or (votes.most_common(1)[0][0] if votes else "." if separator == "," else None)
    return {key: mark or usual or _only_mark(columns[key]) for key, mark in shown.items()}


def _only_mark(column: Numerals) -> str:
    """Where all cells have it, the two readings differ only in their unit, which scaling removes."""
    marks = [mark for mark in OTHER if column.has(UNCLEAR[mark])]
    if len(marks) > 1 or (marks and np.nan_to_num(column.values[column.kinds == PLAIN]).any()):
        remedy = ' Has it decimals or thousands? Set the dataset option decimal to "." or ","'
        raise column.stray(UNCLEAR.values(), remedy)
    if marks:
        text = column.first(*UNCLEAR.values())[1]
        log.warning("%s is read as a number with decimals. If it has thousands, set the dataset option decimal", text)
    return marks[0] if marks else "."


def required_numerals(column: pd.Series, gaps: Collection[str]) -> Numerals:
    if (numerals := numerals_of(column, gaps)).has(WORD):
        raise numerals.stray([WORD])
    return numerals


def learnable(column: pd.Categorical) -> np.ndarray:
    """For each category, whether a model may hold it. In a column of mostly rare values, the rest are ids too."""
    counts = counts_of(column)
    is_common = counts >= FEWEST_ROWS
    return is_common & (2 * counts[is_common].sum() >= counts.sum())


def holds_lists(column: pd.Series) -> bool:
    """Refuses cells that are neither lists nor single values."""
    if column.dtype != object and not (isinstance(column.dtype, pd.ArrowDtype) and column.dtype.kind in "OS"):
        return False
    first = next(iter(column.dropna()), None)
    if isinstance(first, dict | bytes) or hasattr(first, "getpixel"):
        raise InputError(
            f"the column {column.name!r} holds images or other objects, which are no inputs of a table. For images, "
            "give the file as manifest:FILE. Otherwise list the column in the dataset option ignore"
        )
    return pd.api.types.is_list_like(first)


def as_matrix(column: pd.Series, length: int | None = None) -> np.ndarray:
    """Of a column of lists, such as embeddings."""
    is_filled = column.notna().to_numpy()
    try:
        rows = column[is_filled].tolist()
        filled = np.array(rows, dtype=float).reshape(len(rows), length or len(rows[0]))
    except (TypeError, ValueError) as error:
        wanted = f"{length} numbers in each" if length else "equally many numbers in each, or be listed in ignore"
        raise InputError(f"the column {column.name!r} has lists, and must have {wanted}") from error
    matrix = np.full((len(column), filled.shape[1]), np.nan)
    matrix[is_filled] = np.where(np.isinf(filled), np.nan, filled)
    return matrix


def spread(key: str, matrix: np.ndarray) -> dict[str, Column]:
    """As columns of numbers, whose names sort as their places do."""
    digits = len(str(matrix.shape[1]))
    return {f"{key}[{place:0{digits}}]": column for place, column in enumerate(matrix.T)}


def _are_times(column: pd.Series, gaps: Collection[str]) -> bool:
    """A column whose first cells are plain numbers is spared the search."""
    first = plain_text(column.iloc[0]).lstrip("-").replace(".", "", 1)
    return not first.isdigit() and are_times(column, gaps)


def _refuse_false_categories(name: Any, column: pd.Categorical) -> None:
    """Sentences and measurements hardly recur, so as categories they would teach nothing."""
    texts = column.categories
    if len(texts) <= 100 and (len(texts) < 10 or learnable(column).any()):
        return
    if np.mean(texts[:1000].str.fullmatch(r"[<>~]?-?\d+([.,]\d+ ?| )[^\d\s]{1,6}")) > 0.9:
        raise InputError(
            f"the column {name!r} holds numbers with units, such as {texts[0]!r}. Take the units off, or list the "
            "column in the dataset option categorical or ignore"
        )
    # Some scripts have no spaces.
    words = [max(len(text.split()), sum(letter > "\u0e00" for letter in text) / 3) for text in texts[:1000]]
    if np.mean(words) >= 4:
        raise InputError(
            f"the column {name!r} holds free text. List it in the dataset option text, so that a language model "
            "reads it, or in ignore"
        )
