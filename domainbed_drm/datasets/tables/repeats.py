"""Tells a table's repeated and copied rows from rows that are equal by chance, as those of a few categories are."""

from collections.abc import Collection

import numpy as np
import pandas as pd

from domainbed_drm.datasets.tables.inputs import Column, learnable
from domainbed_drm.datasets.ties import in_several_domains

_MARGIN = 10  # on the matches that chance is expected to bring, since columns depend on each other
_SIGNIFICANCE = 0.01
_NEGLIGIBLE = 1e-15
_SENTENCE = 30  # characters. Two people hardly write the same free text of this length


def contents_of(columns: Collection[Column], domains: np.ndarray) -> np.ndarray:
    """The same number for rows whose inputs are equal and not by chance, and -1 for every other row."""
    hashes = np.zeros(len(domains), dtype=np.uint64)
    for place, column in enumerate(columns):
        hashes += _hashed(_values(column), place)
    kinds, distinct = pd.factorize(hashes)
    if len(distinct) == len(kinds):
        return np.full(len(kinds), -1)
    examples = np.empty(len(distinct), dtype=int)
    examples[kinds] = np.arange(len(kinds))
    independent, nearby = _expected_matches(columns, examples)
    expected = np.maximum(independent, nearby)
    is_rare = independent[kinds] < 0.5
    in_domain = pd.factorize(kinds * (int(domains.max()) + 1) + domains)[0]
    is_repeat, is_copy = is_rare & (_equals(in_domain) > 0), is_rare & in_several_domains(kinds, domains)
    repeated, copied = (np.bincount(kinds, found) > 0 for found in (is_repeat, is_copy))

    # Repeats and copies are judged apart, so that neither hides the other. Copies stop a run, so their test is the
    # stricter: a row's neighbours count against all rows that are as rare.
    contents = np.full(len(kinds), -1)
    if _is_beyond_chance(repeated, expected, rarity=expected):
        contents[is_repeat] = len(distinct) + in_domain[is_repeat]
    # Chance matches a row in another domain no more often than in its own.
    only_across = copied.sum() > 3 * domains.max() * (repeated.sum() + 3)
    if only_across or _is_beyond_chance(copied, expected, rarity=independent):
        contents[is_copy] = kinds[is_copy]
    return contents


def is_id(column: Column) -> bool:
    if isinstance(column, pd.Categorical):
        return not learnable(column).any()
    return not (column[:1000] % 1).any() and len(pd.unique(column)) > 0.99 * len(column)


def _values(column: Column, rows: np.ndarray | slice = slice(None)) -> np.ndarray:
    """As the network gets them, with one spelling of zero and of a gap."""
    if isinstance(column, pd.Categorical):
        return column.codes[rows]
    numbers = column[rows].astype(np.float32) + 0
    return np.where(np.isnan(numbers), np.float32(np.inf), numbers)


def _hashed(values: np.ndarray, place: int) -> np.ndarray:
    """A row's hash is the sum of its cells' hashes, so one column can be taken out of it again."""
    bits = values.view(np.uint32) if values.dtype == np.float32 else values.astype(np.uint32)
    return pd.util.hash_array(bits + np.uint64((place + 1) << 32))


def _expected_matches(columns: Collection[Column], rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each of these distinct rows, two estimates of how many others chance would make equal to it.

    One takes the columns as independent. The other goes by the rows that differ from it in a single column,
    which abound wherever related columns make equal rows likely.
    """
    counted: list[Column] = []
    seen = set()
    halves, independent = np.zeros((2, len(rows)), dtype=np.uint64), np.full(len(rows), float(len(rows)))
    for column in columns:
        values = _values(column, rows)
        if independent.max() > _NEGLIGIBLE:
            codes, shares = _shares(column, values)
            partition = hash(codes.tobytes())
            if partition in seen and len(shares) <= len(rows) / 2:
                continue  # it only says again what another column says
            seen.add(partition)
            independent *= np.where(shares < 0.5, shares, 1)[codes]  # the zeros of one-hot columns tell nothing
        halves[len(counted) % 2] += _hashed(values, len(counted))
        counted.append(column)
    close = np.flatnonzero((_equals(halves[0]) > 0) | (_equals(halves[1]) > 0))  # one column spoils only one half
    hashes, nearby = halves.sum(axis=0)[close], np.zeros(len(rows))
    for place, column in enumerate(counted if len(close) else ()):
        if (neighbours := _equals(hashes - _hashed(_values(column, rows[close]), place))).any():
            codes, shares = _shares(column, _values(column, rows))
            nearby[close] += neighbours * shares[codes[close]]
    return independent, nearby


def _equals(keys: np.ndarray) -> np.ndarray:
    """How many others each one has."""
    codes = pd.factorize(keys)[0]
    return np.bincount(codes)[codes] - 1


def _shares(column: Column, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each value's code, and by code the chance that a further row has it."""
    codes, distinct = pd.factorize(values)
    counts = np.bincount(codes).astype(float)
    finite = distinct[np.isfinite(distinct)]
    if len(distinct) > len(values) / 2 and (finite % 1).any():
        # A measurement seen once is rarer than its count says (Good and Turing's estimate).
        counts[counts == 1] = min(1, (2 * np.sum(counts == 2) + 1) / max(1, np.sum(counts == 1)))
    if isinstance(column, pd.Categorical) and len(column.categories) > len(column) / 4:
        counts[(distinct >= 0) & (column.categories.str.len()[distinct] >= _SENTENCE)] = _NEGLIGIBLE
    return codes, counts / len(values)


def _is_beyond_chance(is_matched: np.ndarray, expected: np.ndarray, rarity: np.ndarray) -> bool:
    """Whether, up to some rarity, far more rows have a match than expected, by Chernoff's bound."""
    order = np.lexsort([is_matched, rarity])
    found, mean = np.cumsum(is_matched[order]), _MARGIN * np.cumsum(expected[order]) + 1e-12
    found, mean = found[found > mean], mean[found > mean]
    return bool((found * np.log(found / mean) - found + mean > -np.log(_SIGNIFICANCE)).any())
