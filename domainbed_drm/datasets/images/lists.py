"""Lists images from text files of `PATH LABEL` lines, with a file for each domain, or for each domain and split."""

import glob
import os
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence, Set
from dataclasses import replace
from itertools import permutations
from pathlib import Path

from domainbed_drm.core.errors import InputError, abridged, counted, log
from domainbed_drm.core.store.files import read_text
from domainbed_drm.datasets.images.folders import EXTENSIONS, entries
from domainbed_drm.datasets.images.index import ImageIndex, file_at, find_image, is_hidden, make_index, refuse_too_many
from domainbed_drm.datasets.images.levels import without_repeats
from domainbed_drm.datasets.names import composed, is_split_name, trimmed

MAX_LIST_MB = 256
_LINE = re.compile(rf"(?i)([^,;\t]+(?:{'|'.join(map(re.escape, EXTENSIONS))}))[\s,;]+([^\s,;]+)")
_FILLERS = ("kfold", "list", "labels", "labeled", "labelled", "split")


def is_list(text: str) -> bool:
    lines = [line for line in map(trimmed, text[:100_000].split("\n")) if line and not line.startswith("#")]
    return any(map(_LINE.fullmatch, lines[:1]))


def read_lists(folder: str) -> ImageIndex:
    """Those in the folder or, if it has none, those in its subfolders."""
    texts = _texts_in([folder])
    if not any(map(is_list, texts.values())):
        texts = _texts_in([entry.path for entry in entries(folder) if entry.is_dir() and not is_hidden(entry.name)])
    lists = {file: _labels_in(file, text) for file, text in texts.items() if is_list(text)}
    if not lists:
        raise InputError(
            f"{folder} has no .txt file with lines such as 'photo/dog/1.jpg 0'. Name a CSV or JSON file after "
            f"manifest:, or use folder:{folder}"
        )
    if others := [file for file in texts if file not in lists]:
        log.warning("ignored %s, whose first line isn't an image's path and its label", abridged(others))
    refuse_too_many(listed := sum(map(len, lists.values())), folder)
    names = _class_names(lists)
    parts: dict[tuple[str, str], dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))  # then by list
    for file, label_of in lists.items():
        domain = _domain_of(file, folder)
        for path, label in label_of.items():
            parts[domain, names[label]][file].append(path)
    images: dict[str, dict[str, list[str]]] = defaultdict(dict)
    for domain, name in sorted(parts):
        images[domain][name] = without_repeats(list(parts[domain, name].values()))
    for one, other in permutations(images, 2):
        if re.match(rf"{re.escape(one)}[\s_.-]", other):
            log.warning("the lists make %s and %s two domains. If they are one, join their lists", one, other)
    index = make_index(folder, images, others)
    understanding = f"read {counted(len(lists), 'list')} in {folder}, and took the domains from their names"
    if len(lists) > len(images):
        understanding += ". A domain's lists were pooled, since a run makes its own splits"
    if repeats := listed - sum(len(files.paths) for files in index.domains):
        understanding += f"; {counted(repeats, 'repeated line')} count once"
    return replace(index, understanding=understanding)


def _texts_in(folders: Sequence[str]) -> dict[str, str]:
    files = [e.path for folder in folders for e in entries(folder) if e.is_file() and not is_hidden(e.name)]
    return {file: read_text(Path(file), "list", MAX_LIST_MB) for file in files if file.lower().endswith(".txt")}


def _domain_of(file: str, root: str) -> str:
    """The file's name without the words for a split, or else the name of its subfolder."""
    words = re.findall(r"[\s_.-]*[^\s_.-]+", Path(file).stem)
    name = "".join(word for word in words if not is_split_name(word) and word.strip(" _.-").lower() not in _FILLERS)
    if not name and Path(file).parent == Path(root):
        raise InputError(f"the name of the list {file} gives no domain; name the lists like photo_{Path(file).name}")
    return composed(name.strip(" _.-") or Path(file).parent.name)


def _labels_in(file: str, text: str) -> dict[str, str]:
    """By each image's path."""
    label_of: dict[str, str] = {}
    base = ""
    for number, line in enumerate(map(trimmed, text.split("\n")), 1):
        if not line or line.startswith("#"):
            continue
        place = f"line {number} of {file}"
        if not (match := _LINE.fullmatch(line)):
            raise InputError(f"{place} isn't an image's path followed by its label")
        if not is_hidden(re.split(r"[/\\]", match[1])[-1]):
            base = base or _base_of(match[1], file)
            _add_label(label_of, find_image(place, match[1], base), composed(match[2]), place)
    return label_of


def _add_label(label_of: dict[str, str], path: str, label: str, place: str) -> None:
    if label_of.setdefault(path, label) != label:
        raise InputError(f"{place} gives {path} the label {label}, and an earlier line gave it {label_of[path]}")


def folders_near(file: str) -> list[str]:
    """Where its paths may start: at its own folder, up to two levels above it, or in a folder beside either."""
    above = Path(file).absolute().parents[:3]
    beside = [own for folder in above[:2] for own in sorted(glob.glob(f"{glob.escape(str(folder))}/*/"))]
    return list(dict.fromkeys(map(os.path.normpath, [*map(str, above), *beside])))


def _base_of(first: str, file: str) -> str:
    above = [str(folder) for folder in Path(file).absolute().parents[:3]]
    found = [folder for folder in folders_near(file) if file_at(first, folder)]
    if len(found) > 1 and found[0] not in above:
        raise InputError(f"the paths in {file} could start at {abridged(found)}; move the list into one of them")
    return found[0] if found else above[0]


def _class_names(lists: Mapping[str, Mapping[str, str]]) -> dict[str, str]:
    """By label. Numbers give way to the names of the images' folders, where those match them one to one."""
    all_labels: dict[str, str] = {}
    matches: dict[str, set[tuple[str, str]]] = defaultdict(set)  # of labels and folders, by list
    for file, label_of in lists.items():
        for path, label in label_of.items():
            _add_label(all_labels, path, label, file)
            matches[file].add((label, composed(os.path.basename(os.path.dirname(path)))))
    together = set().union(*matches.values())
    folders = Counter(folder for _, folder in together)
    if all(len(own) > 1 and _is_one_to_one(own) for own in matches.values()) and max(folders.values()) > 1:
        ((folder, _),) = folders.most_common(1)
        raise InputError(f"the lists {abridged(list(lists), 3)} disagree on the label of the images in {folder}/")
    if _is_one_to_one(together) and all(label.isdigit() for label, _ in together):
        return dict(together)
    return {label: label for label, _ in together}


def _is_one_to_one(pairs: Set[tuple[str, str]]) -> bool:
    return all(len(set(column)) == len(pairs) for column in zip(*pairs, strict=True))
