"""Lists images from a table with the columns path, label, domain and, optionally, group."""

import csv
import io
import json
import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from domainbed_drm.core.errors import InputError, abridged, log
from domainbed_drm.core.files import read_text
from domainbed_drm.datasets.header import MOST_TITLE_LINES, find_header, position_of
from domainbed_drm.datasets.images.index import ImageIndex, find_image, is_hidden, make_index, refuse_too_many
from domainbed_drm.datasets.images.lists import is_list
from domainbed_drm.datasets.names import column_key, composed, plain_text, trimmed

COLUMNS = ("path", "label", "domain")
MAX_MANIFEST_MB = 256
_HOW_TO_NAME = """. Name them like this: --dataset_options '{"path": "file", "label": "y", "domain": "place"}'"""
Row = tuple[str, Sequence[Any]]  # where it stands, and its values in the order of COLUMNS, then its group if it has one


def read_manifest(file: str, options: Mapping[str, str] | None = None) -> ImageIndex:
    """`options` has the names of those columns that aren't called path, label, domain and group."""
    text = read_text(Path(file), "manifest", MAX_MANIFEST_MB)
    columns = {role: role for role in COLUMNS} | dict(options or {})
    if is_list(text):
        raise InputError(
            f"the list {file} is one domain, and at least two are needed. To read all the lists beside it, give their "
            f"folder: manifest:{os.path.dirname(file)}"
        )
    if text.startswith("PK\x03\x04"):
        raise InputError(f"the manifest {file} is a spreadsheet or an archive; save it as CSV")
    is_json = file.lower().endswith((".json", ".jsonl", ".ndjson")) or re.match(r'\s*(\{\s*"|\[\s*\{)', text)
    images: dict[str, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    ignored, repeated, group_of = [], [], {}
    try:
        for count, (place, values) in enumerate((_json_rows if is_json else _table_rows)(text, columns), 1):
            refuse_too_many(count, "it")
            written, label, domain = (_text(place, *pair) for pair in zip(COLUMNS, values, strict=False))
            if is_hidden(re.split(r"[/\\]", written)[-1]):
                ignored.append(written)
                continue
            path, known = find_image(place, written, os.path.dirname(file)), images[composed(domain)][composed(label)]
            repeated += [place] * (path in known)
            known.add(path)
            if values[3:] and (group := plain_text(values[3])):
                group_of[path] = composed(group)
    except InputError as error:
        raise InputError(f"in the manifest {file}, {error}") from error
    if repeated:
        log.warning("in the manifest %s, repeated rows count once: %s", file, abridged(repeated))
    by_domain = {domain: {label: list(paths) for label, paths in images[domain].items()} for domain in sorted(images)}
    understanding = f"read {file} by its columns {', '.join(columns[role] for role in COLUMNS)}"
    if "split" in columns:
        understanding += f". All values of {columns['split']} were pooled, since a run makes its own splits"
    return replace(make_index(file, by_domain, ignored, group_of), understanding=understanding)


def _text(place: str, column: str, value: Any) -> str:
    if isinstance(value, list | dict):
        raise InputError(f"{place}: the {column} must be one text or number")
    if not (text := plain_text(value)):
        raise InputError(f"{place} has no {column}")
    return text


def _positions(names: Sequence[str], columns: Mapping[str, str], place: str) -> list[int]:
    """In the order of a Row."""
    if "group" in map(column_key, names):
        columns = {"group": "group"} | dict(columns)
    try:
        found = {role: position_of(name, names, _HOW_TO_NAME) for role, name in columns.items()}
    except InputError as error:
        raise InputError(f"{place}: {error}") from error
    return [found[role] for role in (*COLUMNS, "group") if role in found]


def _table_rows(text: str, columns: Mapping[str, str]) -> Iterator[Row]:
    if not text.strip():
        raise InputError("there is nothing: the file is empty")
    stream = io.StringIO(text)
    head = [line[:10_000] for line in islice(stream, MOST_TITLE_LINES)]
    skipped, separator, header = find_header(head, columns.values())
    positions = _positions(header, columns, f"line {skipped + 1}")
    headings = [column_key(columns[role]) for role in COLUMNS]
    stream.seek(0)
    reader = csv.reader(islice(stream, skipped + 1, None), delimiter=separator, skipinitialspace=True)
    start = skipped + 2
    try:
        for row in reader:
            place, start = f"line {start}", skipped + 2 + reader.line_num
            filled = [cell for cell in row if trimmed(cell)]
            values = [row[position] if position < len(row) else None for position in positions]
            is_comment = len(filled) < len(COLUMNS) and row and row[0].startswith("#")
            if not filled or is_comment or list(map(column_key, values[:3])) == headings:
                continue
            if any(map(trimmed, row[len(header) :])):
                raise InputError(f"{place} has more cells than the header; quote a value that holds {separator!r}")
            if any("\n" in trimmed(value or "") for value in values[:3]):
                raise InputError(f"{place} has a line break inside a value; is a quotation mark left open?")
            yield place, values
    except csv.Error as error:
        raise InputError(f"line {start} can't be read: {error}") from error


def _json_rows(text: str, columns: Mapping[str, str]) -> Iterator[Row]:
    for place, row in _json_objects(text, set(map(column_key, columns.values()))):
        if not isinstance(row, dict):
            raise InputError(f"{place} must be an object with {', '.join(COLUMNS)}")
        if any(value not in (None, "") for value in row.values()):
            values = list(row.values())
            yield place, [values[position] for position in _positions(list(row), columns, place)]


def _json_objects(text: str, keys: Collection[str]) -> Iterator[tuple[str, Any]]:
    """A list of objects, an object that holds one such list, or one object after another (JSON Lines)."""
    decoder, space = json.JSONDecoder(), re.compile(r"[\s\ufeff]*")
    line, position = 1, 0
    while (start := space.match(text, position).end()) < len(text):  # type: ignore[union-attr]
        line += text.count("\n", position, start)
        try:
            value, position = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise InputError(f"the JSON is broken: {error}") from error
        if isinstance(value, dict) and not any(column_key(key) in keys for key in value):
            lists = [item for item in value.values() if isinstance(item, list) and item and isinstance(item[0], dict)]
            value = lists[0] if len(lists) == 1 else value
        if isinstance(value, list):
            yield from ((f"entry {number}", row) for number, row in enumerate(value, 1))
        else:
            yield f"line {line}", value
        line += text.count("\n", start, position)
