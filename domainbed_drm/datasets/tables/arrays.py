"""Reads arrays, from an .npz or .mat file or a folder with one for each domain, as a table. Imports no torch."""

import io
import math
import zipfile
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from domainbed_drm.core.errors import InputError, abridged, describe, log
from domainbed_drm.datasets.series import as_series, fingerprints
from domainbed_drm.datasets.tables.file_formats import UNWRITTEN, files_in, joined, refuse_too_large
from domainbed_drm.datasets.tables.numerals import suspect_gap
from domainbed_drm.datasets.tables.options import TableOptions
from domainbed_drm.datasets.ties import SUBJECT_NAME

SUFFIXES = (".npz", ".mat")
_USUAL_NAMES = {"x": ("x", "fts", "fea", "feas", "features", "data"), "label": ("y", "label", "labels", "gnd")}


def holds_arrays(path: Path) -> bool:
    return any(file.suffix.lower() in SUFFIXES for file in (path.iterdir() if path.is_dir() else [path]))


def frame_of_arrays(path: Path, options: TableOptions) -> tuple[pd.DataFrame, np.ndarray | None]:
    """And the series, if x has them. Each then stands in the frame as one cell."""
    if not path.is_dir():
        return _frame_of(path, options, [options.domain])
    if not (files := files_in(path, SUFFIXES)):
        raise InputError(f"the folder {path} has no .npz or .mat file")
    frames, series = zip(*(_frame_of(file, options, []) for file in files), strict=True)
    if len({None if own is None else own.shape[1:] for own in series}) > 1:
        raise InputError(f"the series in {path} differ in their channels or their length")
    return joined(files, frames, options.domain), None if series[0] is None else np.concatenate(series)


def frame_of_inputs(x: Any) -> pd.DataFrame:
    """An array of numbers as a table, whose columns' names sort as the numbers of the columns do."""
    x = np.asarray(x)
    if x.ndim != 2 or x.dtype.kind not in "fiub":
        raise InputError(f"x must be numbers of the shape (samples, features), and is {x.dtype} of the shape {x.shape}")
    names = [f"x{column:0{len(str(x.shape[1]))}}" for column in range(x.shape[1])]
    return pd.DataFrame(x.astype(np.uint8) if x.dtype == bool else x, pd.RangeIndex(1, len(x) + 1), names)


def read_arrays(path: Path, *names: str) -> dict[str, np.ndarray]:
    """x, and those of the named arrays that the file has. No pickle in it is ever loaded."""
    try:
        if path.suffix.lower() == ".mat":
            from scipy.io import loadmat, whosmat

            refuse_too_large(sum(math.prod(shape) for _, shape, _ in whosmat(str(path))))
            return _picked(loadmat(str(path)), names, path)
        source: Any = io.BytesIO(UNWRITTEN[path]) if path in UNWRITTEN else path
        with zipfile.ZipFile(source) as archive:
            refuse_too_large(math.ceil(sum(member.file_size for member in archive.infolist()) / 8))
        with np.lib.npyio.NpzFile(source, allow_pickle=False) as stored:
            return _picked(stored, names, path)
    except InputError:
        raise
    except Exception as error:  # each format's reader has errors of its own
        advice = "Write it with numpy.savez, and give names as text arrays, as in labels.astype(str)"
        raise InputError(f"can't read the arrays in {path} ({describe(error)}). {advice}") from error


def point_out_subjects(present: Collection[str], wanted: Collection[str]) -> None:
    """By the names of arrays."""
    unread = {name.lower() for name in present} - {name.lower() for name in wanted}
    if "subject" in wanted and "subject" not in map(str.lower, present):
        for name in sorted(filter(SUBJECT_NAME.fullmatch, unread)):
            log.warning("the array %r looks like a subject. If it is one, name it in the dataset option subject", name)


def _picked(stored: Any, names: tuple[str, ...], path: Path) -> dict[str, np.ndarray]:
    spellings = {name.lower(): name for name in stored if not name.startswith("__")}
    point_out_subjects(spellings, names)
    arrays = {}
    for name in ("x", *names):
        if found := [usual for usual in _USUAL_NAMES.get(name, [name.lower()]) if usual in spellings]:
            array = stored[spellings[found[0]]]
            arrays[name] = array.toarray() if hasattr(array, "toarray") else array
    if "x" not in arrays:
        raise InputError(f"{path} lacks the array x; found {abridged(list(spellings.values())) or 'none'}")
    return arrays


def _frame_of(path: Path, options: TableOptions, needed: list[str]) -> tuple[pd.DataFrame, np.ndarray | None]:
    arrays = read_arrays(path, options.label, options.domain, options.group or "group", options.subject or "subject")
    if lacking := ["y" if name == "label" else name for name in (options.label, *needed) if name not in arrays]:
        raise InputError(f"{path} needs the arrays x, y and domain, and lacks {abridged(lacking)}")
    x = arrays.pop("x")
    series = as_series(x, options.channels) if x.ndim == 3 else None
    if series is not None and options.missing != [] and (code := suspect_gap(series.ravel())):
        raise InputError(
            f"in {path}, {code} is unlike all other values of x. If it stands for a gap, fill those gaps. "
            'If it is real, add the dataset option "missing": []'
        )
    frame = frame_of_inputs(x) if series is None else pd.DataFrame({"x": fingerprints(series)}, range(1, len(x) + 1))
    further = {}
    for name, values in arrays.items():
        if values.shape not in ((len(x),), (len(x), 1), (1, len(x))):
            shown = "y" if name == "label" else name
            raise InputError(f"in {path}, x has {len(x):,} rows, and {shown} has the shape {values.shape}")
        values = values.ravel()
        if values.dtype == object:  # MATLAB's cells
            values = np.array([np.ravel(cell)[0] if np.size(cell) else "" for cell in values])
        further[name] = values.astype(str) if values.dtype.kind == "S" else values
    return pd.concat([frame, pd.DataFrame(further, frame.index)], axis=1), series
