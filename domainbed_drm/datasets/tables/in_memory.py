"""A DataFrame or arrays from Python, written as a file, which workers and later commands can open."""

import hashlib
import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from domainbed_drm.core.errors import InputError
from domainbed_drm.core.files import atomic_writer, make_folder
from domainbed_drm.datasets.names import plain_text
from domainbed_drm.datasets.tables.files import numbered

NAME = "data"


def stored_reference(data: pd.DataFrame | Mapping[str, Any], folder: Path) -> str:
    """The file lies in a subfolder that is named by its content, so it never replaces what a run has read."""
    buffer = io.BytesIO()
    if isinstance(data, pd.DataFrame):
        kind, name = "table", f"{Path(str(data.attrs.get('name', NAME))).name}.parquet"
        _storable(data).to_parquet(buffer, index=False)
    else:
        kind, name = "arrays", f"{NAME}.npz"
        arrays: dict[str, Any] = {str(key): np.asarray(values) for key, values in data.items()}
        np.savez(buffer, **{key: own.astype(str) if own.dtype == object else own for key, own in arrays.items()})
    file = folder / hashlib.sha256(buffer.getbuffer()).hexdigest()[:16] / name
    if not file.exists():
        make_folder(file.parent)
        with atomic_writer(file) as output:
            output.write(buffer.getbuffer())
    return f"{kind}:{file}"


def _storable(frame: pd.DataFrame) -> pd.DataFrame:
    """Parquet takes one type for each column, and keeps categories only if they are text."""
    columns = {}
    for name, column in numbered(frame).items():
        if str(name) in columns:
            raise InputError(f"the DataFrame has the column {name!r} twice")
        if column.dtype == object:
            column = column.map(plain_text)
        elif isinstance(column.dtype, pd.CategoricalDtype):
            column = column.astype(object).map(plain_text).astype("category")
        columns[str(name)] = column
    return pd.DataFrame(columns)
