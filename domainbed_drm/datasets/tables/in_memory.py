"""A DataFrame or arrays from Python, written as a file, which workers and later commands can open."""

import hashlib
import io
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet

from domainbed_drm.core.store.files import atomic_writer, make_folder
from domainbed_drm.datasets.header import Columns
from domainbed_drm.datasets.names import plain_text
from domainbed_drm.datasets.tables.arrays import point_out_subjects
from domainbed_drm.datasets.tables.file_formats import UNWRITTEN, numbered
from domainbed_drm.datasets.tables.inputs import as_matrix, holds_lists
from domainbed_drm.datasets.tables.options import TableOptions

NAME = "data"


@contextmanager
def stored_reference(
    data: pd.DataFrame | Mapping[str, Any], dataset_options: Mapping[str, Any], folder: Path, *, dry_run: bool
) -> Iterator[str]:
    """The file lies in a subfolder that is named by its content, so it never replaces what a run has read."""
    buffer, options = io.BytesIO(), TableOptions.of(dataset_options)
    if isinstance(data, pd.DataFrame):
        kind, name = "table", f"{Path(str(data.attrs.get('name', NAME))).name}.parquet"
        pa.parquet.write_table(_storable(data, options), buffer)
    else:
        kind, name = "arrays", f"{NAME}.npz"
        wanted = {own.lower() for own in ("x", "y", "group", options.subject or "subject", *options.roles)}
        point_out_subjects(list(map(str, data)), wanted)
        arrays: dict[str, Any] = {key: np.asarray(data[key]) for key in data if str(key).lower() in wanted}
        texts = np.vectorize(plain_text, [str])
        np.savez(buffer, **{key: texts(own) if own.dtype == object else own for key, own in arrays.items()})
    file = folder / hashlib.sha256(buffer.getbuffer()).hexdigest()[:16] / name
    if dry_run:
        UNWRITTEN[file] = buffer.getvalue()
    elif not file.exists():
        make_folder(file.parent)
        file.parent.chmod(0o700)
        with atomic_writer(file) as output:
            os.fchmod(output.fileno(), 0o600)
            output.write(buffer.getbuffer())
    del buffer
    try:
        yield f"{kind}:{file}"
    finally:
        UNWRITTEN.pop(file, None)


def _storable(frame: pd.DataFrame, options: TableOptions) -> pa.Table:
    """Of an ignored column, only the name. Parquet takes each name once, and one type for each column."""
    frame = numbered(frame, options.named)
    columns = Columns(frame.columns)
    needed = {place for name in options.roles if name in columns for place in columns.places(name)}
    ignored = {place for name in options.ignore for place in columns.places(name)} - needed
    stored, left_out = {}, []
    for place, (_, column) in enumerate(frame.items()):
        name = columns.names[place]
        first = columns.places(name)[0]
        is_repeat = first < place
        if not name or (is_repeat and first in ignored):
            continue
        if place in ignored:
            left_out.append(columns.keys[place] if is_repeat else name)
        elif not (is_repeat and frame.iloc[:, first].equals(column)):
            stored[columns.keys[place] if is_repeat else name] = _of_one_type(column, is_role=place in needed)
    table = pa.Table.from_pandas(pd.DataFrame(stored), preserve_index=False)
    return table.replace_schema_metadata({"ignored": json.dumps(left_out)})


def _of_one_type(column: pd.Series, *, is_role: bool) -> pd.Series:
    if isinstance(column.dtype, pd.CategoricalDtype):
        if not is_role:  # Parquet keeps categories only if they are text
            return column.astype(object).map(plain_text).astype("category")
        column = column.astype(object)
    if holds_lists(column):
        return pd.Series(list(as_matrix(column)), column.index)
    if column.dtype != object or pd.api.types.infer_dtype(column) in ("boolean", "integer", "floating"):
        return column
    return column.map(plain_text)
