"""The user's own rows: `table:FILE` and `arrays:FILE.npz`. Imports no torch."""

import hashlib
import json
import math
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from domainbed_drm.core.catalogue import DatasetInfo
from domainbed_drm.core.errors import InputError, abridged, counted, describe, log
from domainbed_drm.core.options import JSON, NAME, Several, accepted, choice, option, options_of
from domainbed_drm.core.registry import dataset_name, split_reference
from domainbed_drm.core.warm import kept_warm
from domainbed_drm.datasets.header import position_of
from domainbed_drm.datasets.names import column_key, plain_text, refuse_near_twins
from domainbed_drm.datasets.tables.cells import NO_VALUE, as_categories, as_names, as_numbers
from domainbed_drm.datasets.tables.files import read_frame, refuse_too_large

MAX_CLASSES = 1000
_HOW_TO_NAME = """. Name the columns like this: --dataset_options '{"label": "disease", "domain": "hospital"}'"""
Column: TypeAlias = np.ndarray | pd.Categorical  # numbers, or categories


@dataclass(frozen=True, kw_only=True)
class TableOptions:
    label: str = option("label", NAME, "the column to predict")
    domain: str = option("domain", NAME, "the column that says where a row is from")
    group: str = option("", NAME, "the column of the groups, for the metric worst_group")
    split: str = option("", NAME, "the column of the table's own splits, which are pooled")
    ignore: Sequence[str] = option((), Several(NAME), "columns that are no inputs")
    categorical: Sequence[str] = option((), Several(NAME), "columns whose numbers are only codes")
    missing: Mapping[str, Any] = option({}, JSON, "for a column, the values that stand for a gap")
    sheet: str | None = option(None, NAME, "of a spreadsheet that has several")
    decimal: str | None = option(None, choice(".", ","), "the decimal mark, where the file's numbers don't show it")

    def gaps(self) -> dict[str, list[str]]:
        listed = {name: own if isinstance(own, list) else [own] for name, own in self.missing.items()}
        return {column_key(name): list(map(plain_text, values)) for name, values in listed.items()}


@dataclass(frozen=True, eq=False)
class Table:
    inputs: dict[str, Column]  # in the order of their names, so that the file's order doesn't matter
    labels: pd.Categorical
    domains: pd.Categorical
    groups: np.ndarray | None
    options: TableOptions

    def rows_of(self, domain: int) -> np.ndarray:
        return np.flatnonzero(self.domains.codes == domain)

    def digest(self) -> str:
        digest = hashlib.sha256()
        for name, column in [*self.inputs.items(), ("", self.labels), ("", self.domains)]:
            if isinstance(column, pd.Categorical):
                digest.update(json.dumps([name, *column.categories]).encode() + column.codes.astype(np.int64).tobytes())
            else:  # as the network gets them: each format's reader rounds the last digit in its own way
                digest.update(
                    json.dumps(name).encode() + np.nan_to_num(column.astype(np.float32) + 0, nan=np.inf).tobytes()
                )
        return digest.hexdigest()[:32]


def open_table(reference: str, options: Mapping[str, Any] | None = None) -> tuple[DatasetInfo, Table]:
    return _open(*split_reference(reference), json.dumps(dict(options or {}), sort_keys=True))


@kept_warm
def _open(kind: str, file: str, written: str) -> tuple[DatasetInfo, Table]:
    if kind == "arrays" and json.loads(written):
        raise InputError("arrays: takes no --dataset_options; the file's arrays are x, y, domain and, if wanted, group")
    options = TableOptions(**accepted(json.loads(written), options_of(TableOptions), "dataset option of a table"))
    if kind == "arrays":
        frame = _frame_of_arrays(file)
        options = TableOptions(group="group" * ("group" in frame))
    else:
        roles = [name for name in (options.label, options.domain, options.group) if name]
        frame = read_frame(file, roles, [*roles, *options.categorical], options.sheet, options.decimal)
    try:
        table = _table_of(frame, options, file)
    except InputError as error:
        raise InputError(f"in {file}, {error}") from error
    facts: dict[str, Any] = {
        "small_images": True,
        "digest": table.digest(),
        "understanding": _understanding(table, file),
        "num_classes": len(table.labels.categories),
    }
    return DatasetInfo(dataset_name(f"{kind}:{file}"), tuple(table.domains.categories), **facts), table


def frame_of_inputs(x: Any) -> pd.DataFrame:
    """An array of numbers as a table, whose columns' names sort as the numbers of the columns do."""
    x = np.asarray(x)
    if x.ndim != 2 or x.dtype.kind not in "fiub":
        raise InputError(f"x must be numbers of the shape (samples, features), and is {x.dtype} of the shape {x.shape}")
    names = [f"x{column:0{len(str(x.shape[1]))}}" for column in range(x.shape[1])]
    return pd.DataFrame(x.astype(np.uint8) if x.dtype == bool else x, pd.RangeIndex(1, len(x) + 1), names)


def read_arrays(file: str) -> dict[str, np.ndarray]:
    """By their names in lower case. No pickle in the file is ever loaded."""
    try:
        with zipfile.ZipFile(file) as archive:
            refuse_too_large(math.ceil(sum(member.file_size for member in archive.infolist()) / 8))
        with np.load(file, allow_pickle=False) as stored:
            return {name.lower(): stored[name] for name in stored if name.lower() in ("x", "y", "domain", "group")}
    except InputError:
        raise
    except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
        advice = "Write it with numpy.savez, and give names as text arrays, as in labels.astype(str)"
        raise InputError(f"can't read the arrays in {file} ({describe(error)}). {advice}") from error


def _frame_of_arrays(file: str) -> pd.DataFrame:
    arrays = read_arrays(file)
    if lacking := [name for name in ("x", "y", "domain") if name not in arrays]:
        raise InputError(f"{file} needs the arrays x, y and domain, and lacks {abridged(lacking)}")
    frame, further = frame_of_inputs(arrays.pop("x")), {}
    for name, values in arrays.items():
        if values.shape not in ((len(frame),), (len(frame), 1)):
            raise InputError(f"in {file}, x has {len(frame):,} rows, and {name} has the shape {values.shape}")
        further["label" if name == "y" else name] = (
            values.ravel().astype(str) if values.dtype.kind == "S" else values.ravel()
        )
    return frame.assign(**further)


def _table_of(frame: pd.DataFrame, options: TableOptions, file: str) -> Table:
    names = list(map(plain_text, frame.columns))
    label, domain = (position_of(name, names, _HOW_TO_NAME) for name in (options.label, options.domain))
    if label == domain:
        raise InputError(f"the column {options.label!r} can't be both the label and the domain")
    for name in filter(None, (options.group, options.split, *options.ignore, *options.categorical, *options.missing)):
        position_of(name, names)
    frame = _labelled_rows(frame, label, domain, options, file)
    labels, domains = (as_names(frame.iloc[:, place]) for place in (label, domain))
    for kind, own in (("class", labels), ("domain", domains)):
        refuse_near_twins(kind, own.categories)
        if len(own.categories) < 2:
            raise InputError(
                f"the rows with a label and a domain have {'only one' if len(own) else 'no'} {kind}; two are needed"
            )
    if len(labels.categories) > MAX_CLASSES:
        count = f"{len(labels.categories):,} different values"
        raise InputError(f"the label {options.label!r} has {count}, and the limit is {MAX_CLASSES:,} classes")
    groups = as_names(frame.iloc[:, position_of(options.group, names)]).codes if options.group else None
    return Table(_inputs(frame, names, options), labels, domains, groups, options)


def _labelled_rows(frame: pd.DataFrame, label: int, domain: int, options: TableOptions, file: str) -> pd.DataFrame:
    """Without empty rows, and without the further headers of files that were joined."""
    labels, domains = (as_names(frame.iloc[:, place]) for place in (label, domain))
    is_header = labels.isin([plain_text(frame.columns[label])]) & domains.isin([plain_text(frame.columns[domain])])
    gaps = options.gaps()
    no_labels = [name for name in labels.categories if name.casefold() in NO_VALUE]  # as a domain, NA may be a place
    lacks = labels.isna() | labels.isin([*no_labels, *gaps.get(column_key(options.label), ())])
    lacks |= domains.isna() | domains.isin(gaps.get(column_key(options.domain), ()))
    unlabelled = frame[lacks]
    if rows := unlabelled.index[(unlabelled.map(plain_text) != "").any(axis=1)].tolist():
        log.warning("left out %s of %s with no label or no domain: %s", counted(len(rows), "row"), file, abridged(rows))
    return frame[~(lacks | is_header)] if (lacks | is_header).any() else frame


def _inputs(frame: pd.DataFrame, names: Sequence[str], options: TableOptions) -> dict[str, Column]:
    """A column without a name is the index that pandas or R has written."""
    others = set(map(column_key, ("", options.label, options.domain, options.group, options.split, *options.ignore)))
    categorical, gaps = set(map(column_key, options.categorical)), options.gaps()
    inputs: dict[str, Column] = {}
    for key in sorted(set(map(column_key, names)) - others):
        column, numbers = frame.iloc[:, position_of(key, names)], None
        if key not in categorical and not isinstance(column.dtype, pd.CategoricalDtype):
            numbers = as_numbers(column, frame.attrs.get("decimal", "."), gaps.get(key, ()), required=False)
        inputs[key] = as_categories(column, gaps.get(key, ())) if numbers is None else numbers
    if not inputs:
        raise InputError("no column is left as an input")
    return inputs


def _understanding(table: Table, file: str) -> str:
    categories = [name for name, column in table.inputs.items() if isinstance(column, pd.Categorical)]
    rows, numbers = counted(len(table.labels), "row"), counted(len(table.inputs) - len(categories), "column")
    text = f"read {file} as {rows}, with {numbers} of numbers and {len(categories):,} of categories"
    return f"{text} ({abridged(categories, 8)})" if categories else text
