"""Finds the columns that would make a table's results misleading: ids, subjects, and those that give the label away."""

import re

import numpy as np
import pandas as pd

from domainbed_drm.datasets.tables.own import Column, Table
from domainbed_drm.datasets.ties import subject_hint

_SAMPLE = 20_000
_FEWEST_ROWS = 20
_REMEDY = "list it in the dataset option ignore"


def suspect_columns(table: Table) -> list[str]:
    """A sentence on each."""
    if len(table.labels) < _FEWEST_ROWS or table.series is not None:
        return []
    order = np.random.RandomState(0).permutation(len(table.labels))
    texts = table.of_kind("text")
    inputs, hints = {name: column for name, column in table.inputs.items() if name not in texts}, {}
    if table.subjects is None:
        columns = table.ignored | inputs
        hints = {name: _as_subject(name, column, table.domains.codes) for name, column in columns.items()}
    found = [hint for hint in hints.values() if hint]
    for name, column in inputs.items():
        values = np.where(column.isna(), np.nan, column.codes) if isinstance(column, pd.Categorical) else column
        if hints.get(name):
            continue
        if how := _how_it_gives_away(values, table.labels.codes, order):
            found.append(
                f"the column {name!r} alone gives the label away{how}. Unless it is known beforehand, {_REMEDY}"
            )
        elif not name.endswith("]") and _looks_like_id(name, column, values[order[:5000]]):  # no part of a list
            found.append(f"the column {name!r} looks like an id or a date. If it is one, {_REMEDY}")
    return found


def _as_subject(name: str, column: Column, domains: np.ndarray) -> str:
    if isinstance(column, pd.Categorical):
        return subject_hint(name, column.codes, domains)
    return "" if (column[:_SAMPLE] % 1 > 0).any() else subject_hint(name, pd.factorize(column)[0], domains)


def _how_it_gives_away(values: np.ndarray, labels: np.ndarray, order: np.ndarray) -> str | None:
    """The end of a sentence, or None. `order` shuffles the rows."""
    is_gap = np.isnan(values)
    if is_gap.any() and _gaps_tell(is_gap, labels):
        return " by where it has gaps"
    rows = (order[~is_gap[order]] if is_gap.any() else order)[:_SAMPLE]
    where = " wherever it is filled" if is_gap.any() else ""
    values, labels = values[rows], labels[rows]
    if _values_tell(values, labels):
        return f" by its values{where}"
    # A gap may be written as a value, such as -1 or "unknown".
    kinds, counts = np.unique(values, return_counts=True)
    for common in kinds[np.argsort(-counts)[:5]]:
        others = values != common
        if 0.2 <= others.mean() <= 0.99 and _values_tell(values[others], labels[others]):
            return " by all its values but one"
    return None


def _gaps_tell(is_gap: np.ndarray, labels: np.ndarray) -> bool:
    """Whether the filled rows, or gaps in half a class, have one label, which chance would hardly bring about."""
    sizes = np.bincount(labels)
    for rows, least_share in ((~is_gap, 0), (is_gap, 0.5)):
        counts = np.bincount(labels[rows], minlength=len(sizes))
        top = counts.argmax()
        others, by_chance = counts.sum() - counts[top], counts.sum() * (1 - sizes[top] / len(labels))
        if by_chance >= _FEWEST_ROWS / 2 and others <= 0.02 * by_chance and counts[top] >= least_share * sizes[top]:
            return True
    return False


def _values_tell(values: np.ndarray, labels: np.ndarray) -> bool:
    """In such a column's order, neighbours have one label far more often than chance would have it.

    For categories, whose order means nothing, only neighbours with the same value count.
    """
    order = np.argsort(values, kind="stable")
    changes, is_same_value = np.diff(labels[order]) != 0, values[order][1:] == values[order][:-1]
    by_chance = np.count_nonzero(np.diff(labels))
    if by_chance < _FEWEST_ROWS / 2:
        return False
    if changes.sum() - (np.count_nonzero(np.bincount(labels)) - 1) <= 0.05 * by_chance:
        return True
    share = is_same_value.mean()
    return bool(share >= 0.75 and changes[is_same_value].sum() <= 0.05 * by_chance * share)


def _looks_like_id(name: str, column: Column, sample: np.ndarray) -> bool:
    share = len(np.unique(sample)) / len(sample)
    has_the_name = share > 0.05 and re.search(r"(?i)(^|[\W_])(id|index|uuid)$", name) is not None
    if isinstance(column, pd.Categorical):
        return has_the_name or share > 0.5
    return has_the_name or (share > 0.99 and bool((sample % 1 == 0).all()))
