"""The one reader of tables and manifests: from a file, or a folder of them, to a DataFrame. Imports no torch."""

import bz2
import gzip
import io
import json
import lzma
import re
import zipfile
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.dataset

from domainbed_drm.core.errors import InputError, abridged, counted, describe, log
from domainbed_drm.core.store.files import read_bytes, text_stream
from domainbed_drm.datasets.header import MOST_TITLE_LINES, Columns, header_among
from domainbed_drm.datasets.names import are_splits, column_key, composed, plain_text
from domainbed_drm.datasets.tables.delimited import read_delimited

MAX_TABLE_MB = 2048
MAX_CELLS = 500_000_000
TEXT = (".csv", ".tsv", ".tab", ".txt", ".dat", ".data")
SPREADSHEETS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
# The formats that name and type their own columns.
TYPED: dict[str, Callable[[bytes], pd.DataFrame]] = {
    **dict.fromkeys([".parquet", ".pq"], lambda data: _from_arrow(pa.dataset.ParquetFileFormat(), data)),
    **dict.fromkeys([".feather", ".arrow"], lambda data: _from_ipc(data)),
    **dict.fromkeys([".json", ".jsonl", ".ndjson"], lambda data: _from_json(text_stream(data).read())),
    ".orc": lambda data: _from_arrow(pa.dataset.OrcFileFormat(), data),
    ".dta": lambda data: pd.read_stata(io.BytesIO(data)),
    ".arff": lambda data: _from_arff(text_stream(data)),
}
COMPRESSED: dict[str, Callable[[Any], Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
COMPRESSED[".zst"] = lambda stream: pa.CompressedInputStream(stream, "zstd")
SUFFIXES = (*TEXT, *SPREADSHEETS, *TYPED)
ENDINGS = (*SUFFIXES, *COMPRESSED, ".zip")
UNWRITTEN: dict[Path, bytes] = {}  # a dry run's files, which exist only here
_NULLABLE = {pa.int64(): pd.Int64Dtype(), pa.uint64(): pd.UInt64Dtype()}  # a float would round these


def read_frame(
    file: str,
    expected: Collection[str],
    *,
    named: Collection[str] = (),
    columns: Sequence[str] = (),
    sheet: str | None = None,
    domain: str = "",
    kind: str = "table",
    max_mb: int = MAX_TABLE_MB,
) -> pd.DataFrame:
    """The header is the row with the `expected` names, and `columns` stands in for it where there is none.

    The index has each row's number in the file. A stored index is a column only if it is `expected` or `named`.
    In a folder, the files' names fill the column `domain`. Empty rows are left out, and see `passed_over`.
    """
    path = Path(file)
    if path.is_dir() and not any(path.glob("*=*/")):
        files = files_in(path, ENDINGS)
        own = [name for name in expected if name != domain]
        parts = [read_frame(str(part), own, named=[*named, domain], columns=columns, sheet=sheet) for part in files]
        return joined(files, parts, domain)
    data = b"" if path.is_dir() else UNWRITTEN.get(path) or read_bytes(path, kind, max_mb)
    suffix = ".parquet" if path.is_dir() else path.suffix.lower()
    try:
        if path.is_dir():
            frame = numbered(_from_dataset(pa.dataset.dataset(path, partitioning="hive")), [*expected, *named])
        else:
            suffix, data = _unpacked(path.name, data, max_mb)
            if suffix in TYPED:
                frame = numbered(TYPED[suffix](data), [*expected, *named])
            elif suffix in SPREADSHEETS:
                frame = _from_spreadsheet(data, expected, columns, sheet)
            else:
                frame = read_delimited(text_stream(data), expected, columns)
    except Exception as error:  # each format's reader has errors of its own
        if suffix not in ENDINGS:
            raise _unknown_format(file, kind, suffix, f" ({error})" * isinstance(error, InputError)) from error
        if isinstance(error, InputError):
            raise InputError(f"in the {kind} {file}, {error}") from error
        if isinstance(error, UnicodeError):
            raise InputError(f"the {kind} {file} is no text in an encoding that we read; save it as UTF-8") from error
        raise InputError(f"can't read the {kind} {file} as {suffix}: {describe(error)}") from error
    if suffix not in SUFFIXES and not header_among([frame.columns], expected)[1]:
        raise _unknown_format(file, kind, suffix, " (as text, it lacks the columns)")
    return _only_rows(frame)


def passed_over(frame: pd.DataFrame) -> str:
    """Words on the lines of its file that hold something, and yet are no rows. Empty if there is none."""
    lines = frame.attrs.get("no_rows", ())
    return f"{counted(len(lines), 'line')} of titles, comments or further headers ({abridged(lines)})" * bool(lines)


def refuse_too_large(cells: int) -> None:
    if cells > MAX_CELLS:
        raise InputError(f"there are {cells:,} values, and the limit is {MAX_CELLS:,}")


def numbered(frame: pd.DataFrame, wanted: Collection[str]) -> pd.DataFrame:
    """With its rows numbered from 1."""
    return with_index_columns(frame, wanted).set_axis(pd.RangeIndex(1, len(frame) + 1, name="row"))


def with_index_columns(frame: pd.DataFrame, wanted: Collection[str]) -> pd.DataFrame:
    """An index tells rows apart, so it becomes a column only where it is asked for by name."""
    keys = set(map(column_key, wanted)) - set(map(column_key, frame.columns)) - {""}
    levels = [name for name in frame.index.names if column_key(name) in keys]
    return frame.reset_index(levels).set_axis(frame.index) if levels else frame


def files_in(folder: Path, suffixes: Collection[str]) -> list[Path]:
    """Each of the others might have been a domain, so a warning names them."""
    listed = [file for file in sorted(folder.iterdir()) if not re.match(r"(?i)[._~]|(readme|licen[cs]e)\b", file.name)]
    if others := [file.name for file in listed if file.suffix.lower() not in suffixes]:
        log.warning("in %s, these have another format, and are left out: %s", folder, abridged(others))
    return [file for file in listed if file.suffix.lower() in suffixes]


def joined(files: Sequence[Path], frames: Sequence[pd.DataFrame], domain: str) -> pd.DataFrame:
    """The files of one folder. Each is a domain, unless they have the column `domain` themselves."""
    if not files:
        raise InputError(f"the folder has no file that ends in {', '.join(SUFFIXES)}, .npz or .mat")
    stems = [composed(re.sub(r"(?i)\.\w+(\.(gz|bz2|xz|zst|zip))?$", "", file.name)) for file in files]
    if len(set(stems)) < len(stems):
        raise InputError(f"{files[0].parent} has two files for {max(stems, key=stems.count)!r}; keep one")
    first, parts, lines = Columns(frames[0].columns), [], []
    for file, stem, frame in zip(files, stems, frames, strict=True):
        places = {key: place for place, key in enumerate(Columns(frame.columns).keys) if key}
        if odd := sorted(places.keys() ^ set(filter(None, first.keys))):
            raise InputError(f"only one of {files[0]} and {file} has the columns {abridged(odd)}")
        part = frame.iloc[:, [places[key] for key in first.keys if key]].set_axis(range(len(places)), axis=1)
        if domain and domain not in first:
            part = pd.concat([part, pd.Series(stem, part.index, name=-1)], axis=1)
        parts.append(part.set_axis(part.index.astype(str) + f" of {file.name}"))
        lines += [f"{line} of {file.name}" for line in frame.attrs.get("no_rows", ())]
    names = list(filter(None, first.names))
    if domain and domain not in first:
        if are_splits(stems):
            raise InputError(f"the files of {files[0].parent} are splits and not domains, and lack a column {domain!r}")
        names.append(domain)
    whole = pd.concat(parts).set_axis(names, axis=1)
    whole.attrs = frames[0].attrs | {"no_rows": lines}
    return whole


def _unknown_format(file: str, kind: str, suffix: str, cause: str) -> InputError:
    return InputError(
        f"the {kind} {file} has the unknown format {suffix!r}{cause}. Save it as one of {', '.join(SUFFIXES)}"
    )


def _unpacked(name: str, data: bytes, max_mb: int) -> tuple[str, bytes]:
    """The format's suffix, and the content."""
    stem, suffix = Path(name).stem, Path(name).suffix.lower()
    if suffix == ".zip":
        archive = zipfile.ZipFile(io.BytesIO(data))
        members = [member for member in archive.namelist() if not re.search(r"/$|(^|/)\.", member)]
        if len(members) != 1:
            raise InputError(f"a .zip must hold one file, and this has {len(members)}: unpack it")
        stem, stream = members[0], archive.open(members[0])
    elif suffix in COMPRESSED:
        stream = COMPRESSED[suffix](io.BytesIO(data))
    else:
        return suffix or ".txt", data
    if len(data := stream.read(max_mb * 2**20 + 1)) > max_mb * 2**20:
        raise InputError(f"the content is larger than the limit of {max_mb:,} MB")
    return Path(stem).suffix.lower() or ".txt", data


def _from_arrow(file_format: Any, data: bytes) -> pd.DataFrame:
    return _from_dataset(file_format.make_fragment(pa.py_buffer(data)))


def _from_ipc(data: bytes) -> pd.DataFrame:
    """Hugging Face's datasets write Arrow as a stream, and pandas as a file."""
    if data.startswith(b"ARROW1"):
        return _from_arrow(pa.dataset.IpcFileFormat(), data)
    return _from_dataset(pa.dataset.dataset(pa.ipc.open_stream(data).read_all()))


def _from_dataset(source: Any) -> pd.DataFrame:
    refuse_too_large(source.count_rows() * len(source.head(0).schema))
    table = source.to_table()
    frame = table.to_pandas(types_mapper=_NULLABLE.get)
    # The copy of a DataFrame has only the names of its ignored columns.
    return frame.assign(**dict.fromkeys(json.loads((table.schema.metadata or {}).get(b"ignored", "[]"))))


def _from_json(text: str) -> pd.DataFrame:
    """A list of objects, an object that holds one such list, one object after another, or what pandas writes."""
    decoder, start, values, end = json.JSONDecoder(), re.compile(r"[^\s\ufeff]"), [], 0
    while found := start.search(text, end):
        value, end = decoder.raw_decode(text, found.start())
        values += value if isinstance(value, list) else [value]
    if not all(isinstance(value, dict) for value in values):
        raise InputError("each entry must be an object, with a value for each column")
    if len(values) == 1:
        parts = values[0].values()
        lists = [part for part in parts if isinstance(part, list) and part and isinstance(part[0], dict)]
        if len(lists) == 1:
            values = lists[0]
        elif {"columns", "data"} <= values[0].keys():
            return pd.DataFrame(values[0]["data"], columns=values[0]["columns"], dtype=object)
        elif all(isinstance(part, dict | list) for part in parts):
            return pd.DataFrame(values[0], dtype=object)
    return pd.DataFrame(values, dtype=object)


def _from_arff(stream: IO[str]) -> pd.DataFrame:
    from scipy.io.arff import loadarff

    frame = pd.DataFrame(loadarff(stream)[0])
    return frame.apply(lambda column: column.str.decode("ascii").astype("category") if column.dtype == "O" else column)


def _from_spreadsheet(data: bytes, expected: Collection[str], columns: Sequence[str], sheet: str | None) -> Any:
    sheets = pd.read_excel(io.BytesIO(data), None, header=None, dtype=object, na_filter=False, engine="calamine")
    if sheet is not None and sheet not in sheets:
        raise InputError(f"there is no sheet {sheet!r}; found {', '.join(sheets)}")
    frames, fitting = {}, []
    for name, cells in sheets.items():
        if sheet not in (None, name) or cells.empty:
            continue
        cells = cells.set_axis(cells.index + 1).rename_axis("row")
        row, matches = header_among(cells.head(MOST_TITLE_LINES).to_numpy(), expected)
        if matches < len(set(expected)) and len(columns) == cells.shape[1]:
            frames[name], matches = cells.set_axis(columns, axis=1), len(set(expected))
        else:
            frames[name] = cells.iloc[row + 1 :].set_axis(list(map(plain_text, cells.iloc[row])), axis=1)
            frames[name].attrs["no_rows"] = cells.index[:row][(cells[:row] != "").any(axis=1)].tolist()
        fitting += [name] * (matches == len(set(expected)))
    if len(fitting) > 1:
        raise InputError(
            f"the sheets {', '.join(fitting)} all have these columns; name one as the dataset option sheet"
        )
    return frames[(fitting or list(frames))[0]] if frames else pd.DataFrame()


def _only_rows(frame: pd.DataFrame) -> pd.DataFrame:
    """Without empty rows, and without the further headers of files that were joined."""
    empty = _rows_where(frame, lambda _: "")
    headers = _rows_where(frame, column_key)
    headers = headers[~np.isin(headers, empty)] if frame.shape[1] > 1 else headers[:0]
    lines = sorted([*frame.attrs.get("no_rows", ()), *frame.index[headers]])
    within = frame.index[empty[empty < len(frame) - len(empty) + np.arange(len(empty))]].tolist()  # not at the end
    if len(empty) or len(headers):
        frame = frame.iloc[np.delete(np.arange(len(frame)), [*empty, *headers])]
    frame.attrs |= {"no_rows": lines, "empty": within}
    return frame


def _rows_where(frame: pd.DataFrame, text_for: Callable[[Any], str]) -> np.ndarray:
    """The places of the rows in which each cell has the text that follows from its column's name."""
    rows = np.arange(len(frame))
    for name, column in frame.items():
        if not len(rows):
            break
        if not isinstance(column.dtype, pd.ArrowDtype | pd.StringDtype) and column.dtype != object:
            rows = rows[column.iloc[rows].isna().to_numpy() & (not text_for(name))]
            continue
        cells = column.iloc[rows].map(plain_text) if column.dtype == object else column.iloc[rows].fillna("")
        texts = cells.str.strip(' \t\xa0\ufeff"#' if text_for(name) else None).str.lower()
        rows = rows[texts.isin([text_for(name), plain_text(name).lower() * bool(text_for(name))]).to_numpy(bool)]
    return rows
