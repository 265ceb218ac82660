"""Reads a CSV, TSV, Excel or Parquet file into a DataFrame, through pandas."""

import csv
import io
import re
import warnings
from collections import Counter
from collections.abc import Collection, Sequence
from itertools import islice
from pathlib import Path

import pandas as pd

from domainbed_drm.core.errors import InputError, abridged, describe, log
from domainbed_drm.core.files import encoding_of, read_bytes
from domainbed_drm.datasets.header import MOST_TITLE_LINES, find_header, header_row
from domainbed_drm.datasets.names import column_key, plain_text

MAX_TABLE_MB = 2048
MAX_CELLS = 500_000_000
SPREADSHEETS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
PARQUET = (".parquet", ".pq")
SUFFIXES = (".csv", ".tsv", ".tab", ".txt", *SPREADSHEETS, *PARQUET)
# What people and programs write for a value that they don't have.
GAPS = ("", "?", "NA", "N/A", "n/a", "n.a.", "NaN", "nan", "NULL", "null", "#N/A")
# By the decimal mark. The other mark may stand between thousands.
NUMBER = {
    ".": re.compile(r"[+-]?(\d+\.?\d*|\.\d+|[1-9]\d{0,2}(,\d{3})+(\.\d*)?)(e[+-]?\d+)?"),
    ",": re.compile(r"[+-]?(\d+,?\d*|,\d+|[1-9]\d{0,2}(\.\d{3})+(,\d*)?)(e[+-]?\d+)?"),
}
_SAMPLE_LINES = 2000


def read_frame(
    file: str, expected: Collection[str], text: Collection[str], sheet: str | None = None, decimal: str | None = None
) -> pd.DataFrame:
    """The header is the row with the `expected` names. The columns in `text` stay as they are written.

    The index gives each row's number in the file, and `attrs["decimal"]` the file's decimal mark. `decimal`
    decides that where the file's numbers don't.
    """
    path = Path(file)
    data = read_bytes(path, "table", MAX_TABLE_MB)
    try:
        if path.suffix.lower() in PARQUET:
            return _from_parquet(data)
        if path.suffix.lower() in SPREADSHEETS:
            return _from_spreadsheet(data, expected, sheet)
        encoding = encoding_of(data, f"table {file}")
        del data  # pandas streams the file, in far less memory
        return _from_text(path, encoding, expected, text, decimal)
    except InputError:
        raise
    except Exception as error:  # each format's reader has errors of its own
        raise InputError(f"can't read the table {file}: {describe(error)}") from error


def refuse_too_large(cells: int) -> None:
    if cells > MAX_CELLS:
        raise InputError(f"the table has {cells:,} values, and the limit is {MAX_CELLS:,}")


def _from_parquet(data: bytes) -> pd.DataFrame:
    from pyarrow.parquet import read_metadata

    metadata = read_metadata(io.BytesIO(data))
    refuse_too_large(metadata.num_rows * metadata.num_columns)
    return numbered(pd.read_parquet(io.BytesIO(data)))


def numbered(frame: pd.DataFrame) -> pd.DataFrame:
    """With its rows numbered from 1. An index that has a name becomes a column."""
    named = [name for name in frame.index.names if name is not None and name not in frame.columns]
    frame = frame.reset_index(named) if named else frame
    return frame.set_axis(pd.RangeIndex(1, len(frame) + 1))


def _from_spreadsheet(data: bytes, expected: Collection[str], sheet: str | None) -> pd.DataFrame:
    sheets = pd.read_excel(io.BytesIO(data), None, header=None, dtype=object, na_filter=False, engine="calamine")
    if sheet is not None and sheet not in sheets:
        raise InputError(f"there is no sheet {sheet!r}; found {', '.join(sheets)}")
    frames = {name: _below_header(own, expected) for name, own in sheets.items() if sheet in (None, name) and len(own)}
    keys = set(map(column_key, expected))
    fitting = [name for name, frame in frames.items() if keys <= set(map(column_key, frame.columns))]
    if len(fitting) > 1:
        raise InputError(
            f"the sheets {', '.join(fitting)} all have these columns; name one as the dataset option sheet"
        )
    return frames[(fitting or list(frames))[0]] if frames else pd.DataFrame()


def _below_header(cells: pd.DataFrame, expected: Collection[str]) -> pd.DataFrame:
    row = header_row(cells.head(MOST_TITLE_LINES).to_numpy().tolist(), expected)
    frame = cells.iloc[row + 1 :].set_axis(list(map(plain_text, cells.iloc[row])), axis=1)
    return frame.set_axis(frame.index + 1)


def _from_text(
    path: Path, encoding: str, expected: Collection[str], text: Collection[str], decimal: str | None
) -> pd.DataFrame:
    with path.open(encoding=encoding) as stream:
        head = list(islice(stream, _SAMPLE_LINES))
        if not "".join(head).strip():
            raise InputError(f"the table {path} is empty")
        if "\0" in head[0]:
            raise InputError(
                f"the table {path} isn't text. A spreadsheet's name must end in .xlsx, and Parquet's in .parquet"
            )
        skipped, separator, names = find_header(head[:MOST_TITLE_LINES], expected)
        decimal = _decimal_mark(head[skipped + 1 :], separator, decimal)
        text_keys = set(map(column_key, text))
        texts = [place for place, name in enumerate(names) if column_key(name) in text_keys]
        stream.seek(0)
        for _ in range(skipped + 1):
            stream.readline()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", pd.errors.DtypeWarning)  # cells.py sorts out mixed columns
            frame = pd.read_csv(
                stream,
                sep=separator,
                decimal=decimal,
                names=range(len(names) + 1),  # one more, to catch a row that has too many cells
                dtype=dict.fromkeys(texts, object),
                keep_default_na=False,
                na_values={place: [""] if place in texts else GAPS for place in range(len(names) + 1)},
                skipinitialspace=True,
                skip_blank_lines=False,
            )
    if not isinstance(frame.index, pd.RangeIndex) or frame[len(names)].notna().any():
        line = skipped + 2 + (frame[len(names)].notna().argmax() if isinstance(frame.index, pd.RangeIndex) else 0)
        raise InputError(
            f"line {line} of {path} has more cells than the header; quote a value that holds {separator!r}"
        )
    del frame[len(names)]
    frame.columns, frame.index = names, frame.index + skipped + 2
    frame.attrs["decimal"] = decimal
    if frame.iloc[:, -1].isna().any():  # pandas fills a short row up without a word
        with path.open(encoding=encoding) as stream:
            rows = enumerate(csv.reader(islice(stream, skipped + 1, None), delimiter=separator), skipped + 2)
            if short := [number for number, row in rows if 1 < len(row) < len(names) and any(row)]:
                log.warning(
                    "in %s, these lines have fewer cells than the header, and may be shifted: %s", path, abridged(short)
                )
    return frame


def _decimal_mark(lines: Sequence[str], separator: str, usual: str | None) -> str:
    """By the cells that can be read as a number in only one way."""
    cells = [cell.strip() for row in csv.reader(lines, delimiter=separator) for cell in row]
    readings = {cell: [mark for mark in NUMBER if NUMBER[mark].fullmatch(cell)] for cell in cells}
    if votes := Counter(marks[0] for marks in readings.values() if len(marks) == 1):
        return votes.most_common(1)[0][0]
    unclear = next((cell for cell, marks in readings.items() if marks and re.search("[.,]", cell)), "")
    if usual or separator == "," or not unclear:
        return usual or "."
    mark = "," if "," in unclear else "."
    log.warning(
        "%s is read as a number with decimals. If it has thousands instead, set the dataset option decimal", unclear
    )
    return mark
