"""Lists images from text files of `PATH LABEL` lines, with a file for each domain, or for each domain and split."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from domainbed_drm.core.errors import InputError, abridged, counted
from domainbed_drm.core.files import read_text
from domainbed_drm.datasets.images.folders import EXTENSIONS, entries
from domainbed_drm.datasets.images.index import ImageIndex, find_image, is_hidden, make_index, refuse_too_many
from domainbed_drm.datasets.names import composed, is_split_name, trimmed

MAX_LIST_MB = 256
_LINE = re.compile(rf"(?i)([^,;\t]+(?:{'|'.join(map(re.escape, EXTENSIONS))}))[\s,;]+([^\s,;]+)")
_FILLERS = ("kfold", "list", "labels", "labeled", "labelled", "split")


def is_list(text: str) -> bool:
    return _LINE.fullmatch(trimmed(text.lstrip().partition("\n")[0])) is not None


def read_lists(folder: str) -> ImageIndex:
    """Those in the folder or, if it has none, those in its subfolders."""
    lists = _lists_in([folder]) or _lists_in([e.path for e in entries(folder) if e.is_dir() and not is_hidden(e.name)])
    if not lists:
        raise InputError(
            f"{folder} has no .txt file with lines such as 'photo/dog/1.jpg 0'. Name a CSV or JSON file after "
            f"manifest:, or use folder:{folder}"
        )
    label_of: dict[str, dict[str, str]] = defaultdict(dict)  # by domain and path
    lines = 0
    for file, text in lists.items():
        own = label_of[_domain_of(file, folder)]
        for place, path, label in _rows(file, text):
            lines += 1
            refuse_too_many(lines, folder)
            if own.setdefault(path, label) != label:
                raise InputError(f"{place} gives {path} the label {label}, and an earlier line gave it {own[path]}")
    names = _class_names([pair for own in label_of.values() for pair in own.items()])
    images: dict[str, dict[str, list[str]]] = {domain: defaultdict(list) for domain in sorted(label_of)}
    for domain, own in label_of.items():
        for path, label in own.items():
            images[domain][names[label]].append(path)
    understanding = f"read {counted(len(lists), 'list')} in {folder}, and took the domains from their names"
    if len(lists) > len(images):
        understanding += ". A domain's lists were pooled, since a run makes its own splits"
    if repeats := lines - sum(map(len, label_of.values())):
        understanding += f"; {counted(repeats, 'repeated line')} count once"
    return replace(make_index(folder, images), understanding=understanding)


def _lists_in(folders: Sequence[str]) -> dict[str, str]:
    files = [e.path for folder in folders for e in entries(folder) if e.is_file() and not is_hidden(e.name)]
    texts = {file: read_text(Path(file), "list", MAX_LIST_MB) for file in files if file.lower().endswith(".txt")}
    return {file: text for file, text in texts.items() if is_list(text)}


def _domain_of(file: str, root: str) -> str:
    """The file's name without the words for a split, or else the name of its subfolder."""
    words = re.findall(r"[\s_.-]*[^\s_.-]+", Path(file).stem)
    name = "".join(word for word in words if not is_split_name(word) and word.strip(" _.-").lower() not in _FILLERS)
    if not name and Path(file).parent == Path(root):
        raise InputError(f"the name of the list {file} gives no domain; name the lists like photo_{Path(file).name}")
    return composed(name.strip(" _.-") or Path(file).parent.name)


def _rows(file: str, text: str) -> list[tuple[str, str, str]]:
    rows, base = [], ""
    for number, line in enumerate(map(trimmed, text.split("\n")), 1):
        if not line or line.startswith("#"):
            continue
        place = f"line {number} of {file}"
        if not (match := _LINE.fullmatch(line)):
            raise InputError(f"{place} isn't an image's path followed by its label")
        if not is_hidden(re.split(r"[/\\]", match[1])[-1]):
            base = base or _base_of(match[1], file)
            rows.append((place, find_image(place, match[1], base), composed(match[2])))
    return rows


def _base_of(first: str, file: str) -> str:
    """Paths may start at the list's folder, up to two levels above it, or in a folder beside it."""
    above = [str(folder) for folder in Path(file).absolute().parents[:3]]
    beside = [entry.path for folder in above[:2] for entry in entries(folder) if entry.is_dir()]
    found = [folder for folder in above + beside if os.path.isfile(os.path.join(folder, first.replace("\\", "/")))]
    if len(found) > 1 and found[0] not in above:
        raise InputError(f"the paths in {file} could start at {abridged(found)}; move the list into one of them")
    return found[0] if found else above[0]


def _class_names(pairs: Sequence[tuple[str, str]]) -> dict[str, str]:
    """By label. Numbers give way to the names of the images' folders, where those match them one to one."""
    matches = {(label, composed(os.path.basename(os.path.dirname(path)))) for path, label in pairs}
    labels, folders = (set(column) for column in zip(*matches, strict=True))
    if len(matches) == len(labels) == len(folders) and all(label.isdigit() for label in labels):
        return dict(matches)
    return {label: label for label in labels}
