"""Lists images from a table with the columns path, label, domain and, optionally, group."""

import csv
import io
import json
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from domainbed_drm.core.errors import InputError, abridged, log
from domainbed_drm.core.files import read_text
from domainbed_drm.datasets.images.index import ImageIndex, composed, is_hidden, make_index, refuse_too_many

COLUMNS = ("path", "label", "domain")
MAX_MANIFEST_MB = 256
_MOST_TITLE_LINES = 100

Row = tuple[str, Sequence[Any]]  # where it stands, and its values in the order of COLUMNS, then its group if it has one


def read_manifest(file: str) -> ImageIndex:
    text = read_text(Path(file), "manifest", MAX_MANIFEST_MB)
    if text.startswith("PK\x03\x04"):
        raise InputError(f"the manifest {file} is a spreadsheet or an archive; save it as CSV")
    is_json = file.lower().endswith((".json", ".jsonl", ".ndjson")) or re.match(r'\s*(\{\s*"|\[\s*\{)', text)
    images: dict[str, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    ignored, repeated, group_of = [], [], {}
    try:
        for count, (place, values) in enumerate(_json_rows(text) if is_json else _table_rows(text), 1):
            refuse_too_many(count, "it")
            written, label, domain = (_text(place, *pair) for pair in zip(COLUMNS, values, strict=False))
            if is_hidden(re.split(r"[/\\]", written)[-1]):
                ignored.append(written)
                continue
            path, known = _find(place, written, os.path.dirname(file)), images[composed(domain)][composed(label)]
            repeated += [place] * (path in known)
            known.add(path)
            if values[3:] and (group := _plain_text(values[3])):
                group_of[path] = composed(group)
    except InputError as error:
        raise InputError(f"in the manifest {file}, {error}") from error
    if repeated:
        log.warning("in the manifest %s, repeated rows count once: %s", file, abridged(repeated))
    by_domain = {domain: {label: list(paths) for label, paths in images[domain].items()} for domain in sorted(images)}
    return make_index(file, by_domain, ignored, group_of)


def _text(place: str, column: str, value: Any) -> str:
    if isinstance(value, list | dict):
        raise InputError(f"{place}: the {column} must be one text or number")
    if not (text := _plain_text(value)):
        raise InputError(f"{place} has no {column}")
    return text


def _plain_text(value: Any) -> str:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return "" if value is None or value != value else _trimmed(str(value))


def _trimmed(text: str) -> str:
    return text.strip().strip("\ufeff\u200b").strip()


def _find(place: str, written: str, folder: str) -> str:
    def spellings() -> Iterator[str]:
        yield written
        forward = os.path.expanduser(written.replace("\\", "/"))
        yield from (forward, composed(forward), unicodedata.normalize("NFD", forward))

    for spelling in spellings():
        path = os.path.join(folder, spelling)
        if os.path.isfile(path):
            tidy = os.path.normpath(path)  # which is another file where ".." follows a link
            return tidy if ".." not in spelling or (os.path.exists(tidy) and os.path.samefile(tidy, path)) else path
    raise InputError(f"{place}: the image {os.path.join(folder, written)} doesn't exist")


def _positions(names: Sequence[str], place: str) -> list[int]:
    keys = [_trimmed(name).lower() for name in names]
    for column in COLUMNS:
        if keys.count(column) != 1:
            problem = "is given twice" if column in keys else "is missing"
            raise InputError(f"{place}: the column {column!r} {problem}; found {abridged(names, 8) or 'none'}")
    return [keys.index(column) for column in (*COLUMNS, "group") if column in keys]


def _likeness_to_header(line: str) -> tuple[int, bool]:
    """Title lines may stand above the header."""
    cells = {_trimmed(cell).strip('#" ').lower() for cell in re.split(r"[,;\t|]", line)}
    return len(cells & set(COLUMNS)), len(cells) > 1


def _table_rows(text: str) -> Iterator[Row]:
    if not text.strip():
        raise InputError("there is nothing: the file is empty")
    stream = io.StringIO(text)
    head = [line[:10_000] for line in islice(stream, _MOST_TITLE_LINES)]
    skipped = max(range(len(head)), key=lambda number: _likeness_to_header(head[number]))
    try:
        # Only what stands beside our columns' names can be the separator: other names may hold commas.
        beside = re.findall(r'(?i)(?:path|label|domain)[" ]*([,;\t|])', head[skipped])
        separator = csv.Sniffer().sniff(head[skipped], "".join(beside) or ",;\t|").delimiter
    except csv.Error as error:
        raise InputError(f"line {skipped + 1} must name the columns {', '.join(COLUMNS)}") from error
    header = [
        cell.lstrip("# ") for cell in next(csv.reader([head[skipped]], delimiter=separator, skipinitialspace=True))
    ]
    positions = _positions(header, f"line {skipped + 1}")

    stream.seek(0)
    reader = csv.reader(islice(stream, skipped + 1, None), delimiter=separator, skipinitialspace=True)
    start = skipped + 2
    try:
        for row in reader:
            place, start = f"line {start}", skipped + 2 + reader.line_num
            filled = [cell for cell in row if _trimmed(cell)]
            values = [row[position] if position < len(row) else None for position in positions]
            is_comment = len(filled) < len(COLUMNS) and row and row[0].startswith("#")
            if not filled or is_comment or tuple(_trimmed(v or "").lower() for v in values[:3]) == COLUMNS:
                continue
            if any(map(_trimmed, row[len(header) :])):
                raise InputError(f"{place} has more cells than the header; quote a value that holds {separator!r}")
            if any("\n" in _trimmed(value or "") for value in values[:3]):
                raise InputError(f"{place} has a line break inside a value; is a quotation mark left open?")
            yield place, values
    except csv.Error as error:
        raise InputError(f"line {start} can't be read: {error}") from error


def _json_rows(text: str) -> Iterator[Row]:
    for place, row in _json_objects(text):
        if not isinstance(row, dict):
            raise InputError(f"{place} must be an object with {', '.join(COLUMNS)}")
        if any(value not in (None, "") for value in row.values()):
            values = list(row.values())
            yield place, [values[position] for position in _positions(list(row), place)]


def _json_objects(text: str) -> Iterator[tuple[str, Any]]:
    """A list of objects, an object that holds one such list, or one object after another (JSON Lines)."""
    decoder, space = json.JSONDecoder(), re.compile(r"[\s\ufeff]*")
    line, position = 1, 0
    while (start := space.match(text, position).end()) < len(text):  # type: ignore[union-attr]
        line += text.count("\n", position, start)
        try:
            value, position = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise InputError(f"the JSON is broken: {error}") from error
        if isinstance(value, dict) and not any(key.strip().lower() in COLUMNS for key in value):
            lists = [item for item in value.values() if isinstance(item, list) and item and isinstance(item[0], dict)]
            value = lists[0] if len(lists) == 1 else value
        if isinstance(value, list):
            yield from ((f"entry {number}", row) for number, row in enumerate(value, 1))
        else:
            yield f"line {line}", value
        line += text.count("\n", start, position)
