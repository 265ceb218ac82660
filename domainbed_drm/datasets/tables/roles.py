"""Reads the columns that say what a row's label and domain are."""

import re
from collections.abc import Collection, Sequence

import numpy as np
import pandas as pd

from domainbed_drm.core.errors import InputError, abridged, counted, log
from domainbed_drm.datasets.names import in_order, refuse_near_twins
from domainbed_drm.datasets.tables.cells import (
    DASHES,
    MAYBE_NO_VALUE,
    NO_VALUE,
    NUMERAL,
    as_names,
    counts_of,
    without_gaps,
)
from domainbed_drm.datasets.tables.dates import are_times, as_days, as_periods
from domainbed_drm.datasets.tables.numerals import WORD, numerals_of, suspect_gap

MAX_CLASSES = 1000
_MOST_DATES = 12  # as domains of their own, such as the days of a few batches
_FIGURE = f"{NUMERAL}|(?i:true|false|yes|no)"
Gaps = Collection[str] | None  # from the option missing. None if it says nothing on the column


def labelled_rows(
    frame: pd.DataFrame, label: int, domain: int, file: str, label_gaps: Gaps = None, domain_gaps: Gaps = None
) -> pd.DataFrame:
    """The rows that have both, given the places of the two columns. A warning counts the others."""
    labels, domains = as_names(frame.iloc[:, label]), as_names(frame.iloc[:, domain])
    header = frame.columns[[label, domain]].map(str).str.strip()
    has_figures = any(re.fullmatch(NUMERAL, str(name).strip()) for name in frame.columns)
    if header[0] in labels.categories and (header[1] in domains.categories or has_figures):
        raise InputError(
            f"the header seems to be missing, since {header[0]!r} is one of its own column's values. Give the names "
            "in the dataset option columns"
        )
    lacks = labels.isna() | labels.isin(_gaps_among(labels.categories, frame, label, label_gaps, is_label=True))
    lacks |= domains.isna() | domains.isin(_gaps_among(domains.categories, frame, domain, domain_gaps, is_label=False))
    if label_gaps is None or label_gaps:
        _refuse_masks(header[0], labels[~lacks].remove_unused_categories(), domains[~lacks])
    suspect = _doubtful(domains[~lacks].remove_unused_categories().categories)
    if suspect and (domain_gaps is None or domain_gaps):
        raise _question(header[1], suspect, "may mark rows without a domain")
    if not lacks.any():
        return frame
    rows = frame.index[lacks].tolist()
    log.warning("left out %s of %s with no label or no domain: %s", counted(len(rows), "row"), file, abridged(rows))
    return frame[~lacks]


def labels_of(column: pd.Series, *, are_codes: bool) -> pd.Categorical:
    labels = _names("class", column, are_codes)
    if not are_codes:
        refuse_regression(column.name, labels)
    if len(labels.categories) > MAX_CLASSES:
        count = f"{len(labels.categories):,} different values"
        raise InputError(f"the label {column.name!r} has {count}, and the limit is {MAX_CLASSES:,} classes")
    return labels


def refuse_regression(column: object, labels: pd.Categorical) -> None:
    names = labels.categories
    if len(names) <= 10 or not all(re.fullmatch(NUMERAL, name.replace(",", ".")) for name in names):
        return
    values = np.array([float(name.replace(",", ".")) for name in names])
    is_sparse = np.ptp(values) >= len(names) and np.mean(counts_of(labels) < 3) > 0.2
    is_scale = values.min() > 1 and np.ptp(values) < 2 * len(names)  # such as ages
    if (values % 1).any() or (len(names) > 20 and (is_sparse or is_scale)):
        raise InputError(
            f"the label {column!r} has {len(names):,} different numbers, so this looks like regression, and only "
            "classes can be learnt. Cut it into classes or, if they are codes, list it in the dataset option "
            "categorical"
        )


def label_type(column: pd.Series, *, is_text_file: bool, are_codes: bool) -> str:
    """What a model gives its classes back as: bool, int, float or str. A file's text counts as pandas would read it."""
    if not is_text_file:
        inferred = pd.api.types.infer_dtype(np.asarray(column.unique(), dtype=object))
        types = {"boolean": "bool", "integer": "int", "floating": "float", "mixed-integer-float": "float"}
        return types.get(inferred, "str")
    names = as_names(column, as_written=True).categories
    patterns = {"bool": "True|False", "int": r"0|-?[1-9]\d*"} | (
        {} if are_codes else {"float": r"-?(0|[1-9]\d*)(\.\d+)?"}
    )
    fitting = next((kind for kind, own in patterns.items() if all(re.fullmatch(own, name) for name in names)), "str")
    return "str" if fitting == "float" and len(set(map(float, names))) < len(names) else fitting


def domains_of(column: pd.Series, periods: str, *, are_codes: bool) -> pd.Categorical:
    if periods:
        return _several("domain", _periods_of(column, periods))
    if not are_codes and are_times(column, or_spans=False) and column.nunique() > _MOST_DATES:
        raise InputError(
            f"the domain column {column.name!r} has {column.nunique():,} different dates. Cut them into domains with "
            'the dataset option periods: "year", "month" or how many'
        )
    domains = _names("domain", column, are_codes)
    return domains if are_codes else domains.reorder_categories(pd.Index(in_order(domains.categories), dtype=object))


def _periods_of(column: pd.Series, periods: str) -> pd.Categorical:
    if periods.isdigit() and not (numerals := numerals_of(column)).has(WORD):
        return as_periods(numerals.read(numerals.shown_mark() or "."), periods, are_days=False)
    days, _ = as_days(column)
    if np.isnan(days).any():
        raise InputError(f"row {column.index[np.isnan(days)][0]} has no date in {column.name!r}")
    return as_periods(days, periods, are_days=True)


def _names(kind: str, column: pd.Series, are_codes: bool) -> pd.Categorical:
    written, names = as_names(column, as_written=True), as_names(column)
    if not are_codes:
        remedy = f". Write them alike or, if they differ, list {column.name!r} in the dataset option categorical"
        refuse_near_twins(kind, written.categories, remedy)
    return _several(kind, names if len(names.categories) == len(written.categories) else written)


def _several(kind: str, names: pd.Categorical) -> pd.Categorical:
    if len(names.categories) < 2:
        count = "only one" if len(names) else "no"
        raise InputError(f"the rows with a label and a domain have {count} {kind}; two are needed")
    return names


def _gaps_among(names: Sequence[str], frame: pd.DataFrame, place: int, listed: Gaps, *, is_label: bool) -> list[str]:
    kept = list(filter(None, without_gaps(names, listed or (), NO_VALUE - {"na"})))
    others = [name for name in kept if name.casefold() not in {"na", "none", *DASHES}]
    if listed is None or listed:
        are_figures = len(others) > 1 and all(re.fullmatch(_FIGURE, name) for name in others)
        meaningless = DASHES if len(others) > 1 and "+" not in others else set()
        meaningless = meaningless | ({"none", "na"} if are_figures else set())
        for name in (name for name in kept if name.casefold() == "na" and not are_figures):
            if _is_gap(name, others, frame, place, is_label):
                meaningless = meaningless | {"na"}
        kept = [name for name in kept if name.casefold() not in meaningless]
    return list(set(names) - set(kept))


def _is_gap(name: str, others: Sequence[str], frame: pd.DataFrame, place: int, is_label: bool) -> bool:
    """NA is R's gap, and also North America, Namibia and sodium."""
    columns = (frame.iloc[:, own] for own in range(frame.shape[1]) if own != place)
    may_be_gap = is_label or any(column.dtype.kind in "OU" and column.isin([name]).any() for column in columns)
    if may_be_gap and all(re.fullmatch("[A-Z]{2,5}" if name.isupper() else "[A-Z][a-z]?", own) for own in others):
        raise _question(frame.columns[place], f'"{name}"', f"stands beside {abridged(others)}")
    return may_be_gap


def _refuse_masks(column: str, labels: pd.Categorical, domains: pd.Categorical) -> None:
    """Code for semi-supervised learning writes -1 or 255 for a sample without a label."""
    names = list(labels.categories)
    if len(names) < 3:
        return
    suspect = _doubtful(names)
    numbers = sorted((name for name in names if re.fullmatch(r"-?\d+", name)), key=int)
    if numbers == ["-1", "0", "1"] == names:  # as classes, these are spread over the domains
        masked, labelled = (len(set(domains.codes[rows])) for rows in (labels == "-1", labels != "-1"))
        if 2 * masked <= labelled or labelled < len(set(domains.codes)):
            suspect = "-1"
    elif len(negative := [name for name in numbers if int(name) < 0]) == 1:
        suspect = negative[0]
    elif len(numbers) == len(names) and numbers[-1] in ("9", "99", "255") and int(numbers[-1]) > 3 * int(numbers[-2]):
        suspect = numbers[-1]
    if suspect:
        raise _question(column, suspect, "may mark rows without a label")


def _doubtful(names: Collection[str]) -> str | None:
    """A class or a domain that may stand for a gap, written as JSON."""
    if len(names) > 2 and (words := [name for name in names if name.casefold() in MAYBE_NO_VALUE]):
        return f'"{words[0]}"'
    if len(names) > 2 and all(re.fullmatch(NUMERAL, name) for name in names):
        return suspect_gap(np.array(list(map(float, names))))
    return None


def _question(column: object, value: str, doubt: str) -> InputError:
    return InputError(
        f"in the column {column!r}, {value} {doubt}. Add the dataset option "
        f'"missing": {{"{column}": {value}}} to leave those rows out, or {{"{column}": []}} to keep it as a value'
    )
