"""Finds what would make a table's results misleading: ids, columns that give the label away, and copied rows."""

import re

import numpy as np
import pandas as pd

from domainbed_drm.core.errors import abridged
from domainbed_drm.datasets.tables.own import Column, Table

_SAMPLE = 5000
_FEWEST_ROWS = 20
_REMEDY = "list it in the dataset option ignore"


def suspect_columns(table: Table) -> list[str]:
    """A sentence on each."""
    rows = np.random.RandomState(0).permutation(len(table.labels))[:_SAMPLE]
    found = []
    for name, column in table.inputs.items() if len(rows) >= _FEWEST_ROWS else ():
        values = column.codes[rows] if isinstance(column, pd.Categorical) else column[rows]
        if _gives_away(values, table.labels.codes[rows]):
            found.append(f"the column {name!r} alone gives the label away. Unless it is known beforehand, {_REMEDY}")
        elif _looks_like_id(name, column, values):
            found.append(f"the column {name!r} looks like an id or a date. If it is one, {_REMEDY}")
    return found


def other_faults(table: Table) -> list[str]:
    found = []
    n_classes, n_rows = len(table.labels.categories), len(table.labels)
    if n_classes > max(_FEWEST_ROWS, n_rows / 5):
        found.append(f"the label has {n_classes} values in {n_rows:,} rows, and each is a class. Is it a measurement?")
    hashes = np.zeros(n_rows, dtype=np.uint64)
    for column in table.inputs.values():
        hashes = hashes * np.uint64(1_000_003) + pd.util.hash_array(
            column.codes if isinstance(column, pd.Categorical) else column
        )
    rows = pd.DataFrame({"row": hashes, "domain": table.domains}).drop_duplicates()
    shared = rows[rows.duplicated("row", keep=False)]
    # With few possible rows they would repeat within a domain too, and repeats would mean nothing.
    if len(shared) > 4 * (n_rows - len(rows)) + 2:
        domains = abridged(sorted(set(shared.domain)))
        found.append(f"{len(shared):,} rows of {domains} also stand in another domain, so training would see test rows")
    return found


def _gives_away(values: np.ndarray, labels: np.ndarray) -> bool:
    """In the order of such a column, neighbours have the same label far more often than chance would have it."""
    in_order = labels[np.argsort(values, kind="stable")]
    changes = np.count_nonzero(np.diff(in_order)) - (len(np.unique(labels)) - 1)
    by_chance = np.count_nonzero(np.diff(labels))
    return bool(by_chance >= _FEWEST_ROWS / 2 and changes <= 0.05 * by_chance)


def _looks_like_id(name: str, column: Column, sample: np.ndarray) -> bool:
    share = len(np.unique(sample)) / len(sample)
    has_the_name = share > 0.05 and re.search(r"(^|[\W_])(id|index|uuid)$", name) is not None
    if isinstance(column, pd.Categorical):
        return has_the_name or share > 0.5
    return has_the_name or (share > 0.99 and bool((sample % 1 == 0).all()))
