"""The user's own rows: `table:FILE` and `arrays:FILE.npz`. Imports no torch."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from domainbed_drm.core.catalogue import DatasetInfo
from domainbed_drm.core.errors import InputError, abridged, counted
from domainbed_drm.core.registry import dataset_name, split_reference
from domainbed_drm.core.spec.input_kinds import ROWS, SERIES, TEXTS, InputKind
from domainbed_drm.core.warm import kept_warm
from domainbed_drm.datasets.header import Columns
from domainbed_drm.datasets.names import order_corrections
from domainbed_drm.datasets.series import describe_series
from domainbed_drm.datasets.tables.arrays import frame_of_arrays, holds_arrays
from domainbed_drm.datasets.tables.cells import as_ids, as_names
from domainbed_drm.datasets.tables.file_formats import passed_over, read_frame
from domainbed_drm.datasets.tables.inputs import Column, Reading, learnable, read_inputs
from domainbed_drm.datasets.tables.options import TableOptions
from domainbed_drm.datasets.tables.repeats import contents_of, is_id
from domainbed_drm.datasets.tables.roles import domains_of, label_type, labelled_rows, labels_of
from domainbed_drm.datasets.ties import Ties

_HOW_TO_NAME = (
    """. Name the columns like this: --dataset_options '{"label": "disease", "domain": "hospital"}'. """
    'If the file has no header, add all its names as "columns": [...]'
)


@dataclass(frozen=True, eq=False)
class Table:
    inputs: dict[str, Column]  # in the order of their names, so that the file's order doesn't matter
    readings: dict[str, Reading]
    gaps: dict[str, list[str]]  # further values that stand for one, by input
    labels: pd.Categorical
    label_type: str
    domains: pd.Categorical
    groups: np.ndarray | None
    subjects: np.ndarray | None  # a number for each row, and -1 where it names none
    ignored: dict[str, Column]  # only to find a subject among them
    options: TableOptions
    series: np.ndarray | None = None  # then the only input has their fingerprints

    @cached_property
    def ties(self) -> Ties:
        if self.series is None:
            # A copy may have been given a new id. Where it has kept its id, that may be all that tells it from chance.
            texts = self.of_kind("text")
            columns = [column for name, column in self.inputs.items() if name in texts or not is_id(column)]
            contents = contents_of(columns, self.domains.codes)
            if len(columns) < len(self.inputs) and contents.max() < 0:
                contents = contents_of(self.inputs.values(), self.domains.codes)
        else:
            contents = pd.factorize(self.inputs["x"])[0]
        return Ties(self.domains.codes, contents, self.subjects, self.options.duplicates)

    @property
    def input_kind(self) -> InputKind:
        if self.series is not None:
            return SERIES
        return TEXTS if self.options.text else ROWS

    def of_kind(self, kind: str) -> list[str]:
        return [name for name, reading in self.readings.items() if reading["kind"] == kind]

    def rows_of(self, domain: int) -> np.ndarray:
        return np.flatnonzero(self.domains.codes == domain)

    def digest(self) -> str:
        digest = hashlib.sha256("".join(self.of_kind("text")).encode())
        for name, column in [*self.inputs.items(), ("", self.labels), ("", self.domains)]:
            if isinstance(column, pd.Categorical):
                digest.update(json.dumps([name, *column.categories]).encode() + column.codes.astype(np.int64).tobytes())
            else:  # as the network gets them: each format's reader rounds the last digit in its own way
                digest.update(
                    json.dumps(name).encode() + np.nan_to_num(column.astype(np.float32) + 0, nan=np.inf).tobytes()
                )
        return digest.hexdigest()[:32]


def open_table(reference: str, options: Mapping[str, Any] | None = None) -> tuple[DatasetInfo, Table]:
    opened = _open(*split_reference(reference), json.dumps(dict(options or {}), sort_keys=True))
    pa.default_memory_pool().release_unused()  # or Arrow would keep the memory of the file's cells
    return opened


@kept_warm
def _open(kind: str, file: str, written: str) -> tuple[DatasetInfo, Table]:
    options, series = TableOptions.of(json.loads(written)), None
    if kind == "arrays" or holds_arrays(Path(file)):
        frame, series = frame_of_arrays(Path(file), options)
        found: dict[str, Any] = {role: role for role in ("group", "subject") if role in frame}
        options = replace(options, **found)
    else:
        roles = list(filter(None, (options.label, options.domain, options.group)))
        given: dict[str, Any] = {name: getattr(options, name) for name in ("named", "columns", "sheet", "domain")}
        frame = read_frame(file, roles, **given)
    try:
        table = _table_of(frame, options, file, series)
    except InputError as error:
        raise InputError(f"in {file}, {error}") from error
    domains = tuple(table.domains.categories)
    rare = [name for name in table.of_kind("categories") if series is None and not learnable(table.inputs[name]).all()]
    corrections = ("no_rare_categories",) * bool(rare) + (() if options.periods else order_corrections(domains))
    info = DatasetInfo(
        dataset_name(f"{kind}:{file}"),
        domains,
        small_images=True,
        hparams=table.input_kind.hparams,
        digest=table.digest(),
        understanding=_understanding(table, file, rare, passed_over(frame)),
        num_classes=len(table.labels.categories),
        corrections=(*corrections, *table.ties.corrections),
    )
    return info, table


def _table_of(whole: pd.DataFrame, options: TableOptions, file: str, series: np.ndarray | None) -> Table:
    columns = Columns(whole.columns)

    def place_of(role: str) -> int:
        first, *repeats = columns.places(role, _HOW_TO_NAME)
        if not all(whole.iloc[:, first].equals(whole.iloc[:, other]) for other in repeats):
            raise InputError(f"the column {role!r} is given twice, with different values")
        return first

    def places_of(names: Any) -> set[int]:
        return {place for name in names for place in columns.places(name)}

    label, domain = place_of(options.label), place_of(options.domain)
    if label == domain:
        raise InputError(f"the column {options.label!r} can't be both the label and the domain")
    no_inputs, codes, texts = map(places_of, (options.no_inputs, options.categorical, options.text))
    gaps = options.gaps_by_place(columns)
    frame = labelled_rows(whole, label, domain, file, gaps.get(label), gaps.get(domain))
    cells = [column for _, column in frame.items()]
    labels = labels_of(cells[label], are_codes=label in codes)
    domains = domains_of(cells[domain], options.periods, are_codes=domain in codes)

    # A column without a name is the index that pandas or R has written.
    keys = {place: key for place, key in enumerate(columns.keys) if key and place not in no_inputs}
    for place in list(keys):
        if (first := columns.places(columns.names[place])[0]) < place and cells[first].equals(cells[place]):
            del keys[place]
    if not keys:
        raise InputError("no column is left as an input")
    declared = dict.fromkeys(codes, "categories") | dict.fromkeys(texts, "text")
    own_gaps = {key: gaps[place] for place, key in keys.items() if place in gaps}
    inputs, readings = read_inputs(
        dict(sorted((key, cells[place]) for place, key in keys.items())),
        own_gaps,
        {key: declared[place] for place, key in keys.items() if place in declared},
        options.decimal,
        frame.attrs.get("separator", ","),
    )
    subject = place_of(options.subject) if options.subject else None
    ignored = {columns.keys[place]: cells[place] for place in sorted(places_of(options.ignore))}
    return Table(
        inputs,
        readings,
        own_gaps,
        labels,
        label_type(cells[label], is_text_file="separator" in frame.attrs, are_codes=label in codes),
        domains,
        as_names(cells[place_of(options.group)]).codes if options.group else None,
        None if subject is None else as_ids(cells[subject], gaps.get(subject, [])).codes.astype(int),
        {key: as_ids(column, []) for key, column in ignored.items() if column.dtype != object},
        options,
        None if series is None else series[whole.index.isin(frame.index)],
    )


def _understanding(table: Table, file: str, rare: list[str], no_rows: str) -> str:
    if table.series is not None:
        return f"read {file} as {describe_series(table.series)}"
    categories, texts = table.of_kind("categories"), table.of_kind("text")
    rows, numbers = counted(len(table.labels), "row"), len(table.inputs) - len(categories) - len(texts)
    text = f"read {file} as {rows}, with {counted(numbers, 'column')} of numbers and {len(categories):,} of categories"
    remarks = {
        " ({})": categories,
        ". Free text is in {}": texts,
        ". Dates and durations count in days in {}": table.of_kind("times"),
        ". Values that differ only in letter case or zeros stay apart in {}": [
            name for name in categories if table.readings[name]["exact"]
        ],
        ". Values that only one or two rows have are no categories in {}": rare,
        ". It passed over {}": [no_rows] * bool(no_rows),
    }
    return text + "".join(remark.format(abridged(names, 8)) for remark, names in remarks.items() if names)
