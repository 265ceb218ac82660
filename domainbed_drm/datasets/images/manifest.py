"""Lists images from a table with the columns path, label and domain."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from domainbed_drm.core.errors import InputError, abridged, counted, log
from domainbed_drm.core.spec.options import NAME, Option, matching, options_of
from domainbed_drm.core.store.files import read_text
from domainbed_drm.datasets.header import Columns, position_of
from domainbed_drm.datasets.images.folders import EXTENSIONS
from domainbed_drm.datasets.images.index import (
    ImageIndex,
    file_at,
    find_image,
    is_hidden,
    make_index,
    refuse_too_many,
)
from domainbed_drm.datasets.images.lists import folders_near, is_list
from domainbed_drm.datasets.names import composed, plain_text, refuse_near_twins
from domainbed_drm.datasets.tables.cells import as_ids
from domainbed_drm.datasets.tables.file_formats import passed_over, read_frame
from domainbed_drm.datasets.tables.options import TableOptions
from domainbed_drm.datasets.tables.roles import labelled_rows, refuse_regression
from domainbed_drm.datasets.ties import subject_hint

MAX_MANIFEST_MB = 256
_AS_FOR_TABLES = ("label", "domain", "group", "split", "subject", "categorical", "missing", "columns", "sheet")
MANIFEST_OPTIONS = {
    "path": Option(NAME, "the column of the images' paths"),
    "pattern": Option(matching(r".*\{\}.*", 'a path with {} for the cell, such as "images/{}.png"', "PATH"), ""),
    **{name: options_of(TableOptions)[name] for name in _AS_FOR_TABLES},
}
_HOW_TO_NAME = """. Name them like this: --dataset_options '{"path": "file", "label": "y", "domain": "place"}'"""
_HOW_TO_FIND = """Say how a cell becomes a path, like this: --dataset_options '{"pattern": "images/{}.png"}'"""


def read_manifest(file: str, path: str = "path", pattern: str = "", **given: Any) -> ImageIndex:
    """It takes the MANIFEST_OPTIONS."""
    options = TableOptions(**given)
    if (
        file.lower().endswith(".txt")
        and not options.columns
        and is_list(read_text(Path(file), "list", MAX_MANIFEST_MB))
    ):
        raise InputError(
            f"the list {file} is one domain, and at least two are needed. To read all the lists beside it, give their "
            f"folder: manifest:{os.path.dirname(file)}"
        )
    roles = [path, options.label, options.domain]
    reading: dict[str, Any] = {"named": options.named, "columns": options.columns, "sheet": options.sheet}
    frame = read_frame(file, roles, kind="manifest", max_mb=MAX_MANIFEST_MB, **reading)
    understanding = f"read {file} by its columns {', '.join(roles)}"
    if options.split:
        understanding += f". All values of {options.split} were pooled, since a run makes its own splits"
    if no_rows := passed_over(frame):
        understanding += f". It passed over {no_rows}"
    try:
        rows, others = _rows_of(frame, file, path, options)
        if not pattern and len(rows) and (pattern := _pattern_of(rows.path, file)) != "{}":
            understanding += f". Its paths were taken as {pattern}"
        unit, folder = rows.index.name, os.path.dirname(file)
        rows["path"] = [find_image(f"{unit} {n}", pattern.replace("{}", cell), folder) for n, cell in rows.path.items()]
    except InputError as error:
        raise InputError(f"in the manifest {file}, {error}") from error
    return replace(_index_of(rows, others, file), understanding=understanding)


def _rows_of(frame: pd.DataFrame, file: str, path: str, options: TableOptions) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The rows that have an image, a label and a domain: their cells by role, and their other columns."""
    refuse_too_many(len(frame), "it")
    columns = Columns(frame.columns)
    _refuse_embedded_images(frame, frame.columns if path not in columns else [frame.columns[columns.places(path)[0]]])
    names = {"path": path, "label": options.label, "domain": options.domain, "split": options.split}
    names |= {"group": options.group or "group" * ("group" in columns), "subject": options.subject}
    places = {role: position_of(name, frame.columns, _HOW_TO_NAME) for role, name in names.items() if name}
    gaps = options.gaps_by_place(columns)
    frame = labelled_rows(
        frame, places["label"], places["domain"], file, gaps.get(places["label"]), gaps.get(places["domain"])
    )
    written = frame.iloc[:, places["path"]].tolist()
    has_image = [bool(text) and not is_hidden(re.split(r"[/\\]", text)[-1]) for text in map(plain_text, written)]
    if lacking := [number for number, has in zip(frame.index, has_image, strict=True) if not has]:
        count = counted(len(lacking), "row")
        log.warning("left out %s of %s with no path, or that of a hidden file: %s", count, file, abridged(lacking))
        frame = frame[has_image]

    rows = pd.DataFrame(index=frame.index)
    codes = {place for name in options.categorical for place in columns.places(name)}
    for role, place in places.items():
        texts = list(map(plain_text, frame.iloc[:, place].tolist()))
        rows[role] = texts if role == "path" else list(map(composed, texts))
        if role in ("label", "domain") and place not in codes:
            if broken := [number for number, text in rows[role].items() if "\n" in text]:
                raise InputError(f"{rows.index.name} {broken[0]} has a line break inside its {role}")
            remedy = f". Write them alike or, if they differ, list {names[role]!r} in the dataset option categorical"
            refuse_near_twins(role.replace("label", "class"), sorted(set(rows[role])), remedy)
    if places["label"] not in codes:
        refuse_regression(options.label, pd.Categorical(rows.label))
    if options.subject:
        rows["subject"] = as_ids(frame.iloc[:, places["subject"]], gaps.get(places["subject"], [])).codes.astype(int)
    return rows, frame.iloc[:, [place for place in range(frame.shape[1]) if place not in places.values()]]


def _refuse_embedded_images(frame: pd.DataFrame, names: Sequence[Any]) -> None:
    """As Hugging Face's datasets store them."""
    for name, column in frame.items():
        cell = next(iter(column.dropna().head(1)), None)
        if name in names and isinstance(cell.get("bytes") if isinstance(cell, dict) else cell, bytes):
            raise InputError(
                f"the column {name!r} holds the images themselves. Write each one's bytes to a file, and list those "
                "files in a column path"
            )


def _pattern_of(cells: pd.Series, file: str) -> str:
    """Where the first paths lead to no file as they are, they may in exactly one other way."""
    own, first = os.path.dirname(file), cells.iloc[0]
    if any(file_at(cell, own) for cell in cells.head(100)):
        return "{}"
    for folders in ([own], folders_near(file)):
        for endings in ([""], [*EXTENSIONS, *map(str.upper, EXTENSIONS)]):
            # By the file itself, which a link or a file system that ignores case gives several names.
            found = {
                os.stat(image).st_ino: os.path.join(os.path.relpath(folder, own), "{}" + ending).removeprefix("./")
                for folder in reversed(folders)
                for ending in reversed(endings)
                if (image := file_at(first + ending, folder))
            }
            if len(found) > 1:
                raise InputError(f"the path {first} could mean {abridged(sorted(found.values()))}. {_HOW_TO_FIND}")
            if found:
                return found.popitem()[1]
    place = f"{cells.index.name} {cells.index[0]}"
    raise InputError(f"{place}: the image {os.path.join(own, first)} doesn't exist. {_HOW_TO_FIND}")


def _index_of(rows: pd.DataFrame, others: pd.DataFrame, file: str) -> ImageIndex:
    is_repeat = rows.duplicated(["path", "label", "domain"]).to_numpy()
    if is_repeat.any():
        log.warning("in the manifest %s, repeated rows count once: %s", file, abridged(rows.index[is_repeat].tolist()))
    rows, others = rows[~is_repeat], others[~is_repeat]
    images: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for domain, label, path in sorted(zip(rows.domain, rows.label, rows.path, strict=True)):
        images[domain][label].append(path)
    group_of = {path: group for path, group in zip(rows.path, rows.get("group", ()), strict=False) if group}
    index = make_index(file, images, group_of=group_of, has_twins=True)
    if "subject" in rows:
        return replace(index, subject_of=dict(zip(rows.path, rows.subject, strict=True)))
    domains, simple = pd.factorize(rows.domain)[0], [pair for pair in others.items() if _are_simple(pair[1])]
    hints = (subject_hint(str(name), as_ids(column, []).codes, domains) for name, column in simple)
    return replace(index, hints=list(filter(None, hints)))


def _are_simple(cells: pd.Series) -> bool:
    return cells.dtype != object or all(map(pd.api.types.is_scalar, cells))
