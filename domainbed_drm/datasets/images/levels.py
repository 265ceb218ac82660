"""Works out which levels of a tree of folders are the domains and the classes. Splits and wrappers may lie between."""

import os
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain

from domainbed_drm.core.errors import InputError, abridged, counted, log
from domainbed_drm.datasets.images.content import contents_of_files
from domainbed_drm.datasets.names import are_splits, composed, is_split_name

_HOW_TO_SETTLE = (
    """name the levels, with * for one to pool: --dataset_options '{"layout": "domain/*/class"}' or "*/domain/class\""""
)


@dataclass(eq=False)
class Folder:
    path: str
    images: list[str] = field(default_factory=list)
    children: list["Folder"] = field(default_factory=list)
    has_other_files: bool = False  # at any depth, and not counting pictures of a type that we don't read

    @property
    def name(self) -> str:
        return composed(os.path.basename(self.path))

    @cached_property
    def height(self) -> int:
        """How many levels of folders lie above its deepest image; -1 if it has none."""
        return max((child.height + 1 for child in self.children if child.height >= 0), default=bool(self.images) - 1)

    def all_images(self) -> list[str]:
        return [*self.images, *chain.from_iterable(child.all_images() for child in self.children)]


ByName = dict[str, list[Folder]]


def _inside(folders: Iterable[Folder]) -> list[Folder]:
    return [child for folder in folders for child in folder.children if child.height >= 0]


def _by_name(folders: Iterable[Folder]) -> ByName:
    named: ByName = defaultdict(list)
    for folder in folders:
        named[folder.name].append(folder)
    return dict(sorted(named.items()))


def _look_like_domains(named: ByName) -> bool:
    """Domains hold no images of their own, and their subfolders have the same names: the classes."""
    names = [{child.name for child in _inside(own)} for own in named.values()]
    if len(names) < 2 or any(folder.height < 1 for own in named.values() for folder in own):
        return False
    recurring = {name for name in set().union(*names) if sum(name in own for own in names) > 1}
    return len(recurring) > 1 and not all(map(is_split_name, recurring))


class LayoutReader:
    def __init__(self, root: str, layout: str = ""):
        """`layout` names the levels, as in `*/domain/class`. Without it they are inferred."""
        self.root = root
        self.skipped: list[str] = []  # files and folders that have no place in the layout
        self._passed: dict[str, dict[int, set[str]]] = {
            "above": defaultdict(set),
            "between": defaultdict(set),
        }  # by depth
        self._subfolders: dict[frozenset[str], list[str]] = defaultdict(list)  # and the classes that hold just those
        self._repeats = 0
        self._levels = [level.strip().lower() for level in layout.strip("/").split("/")] if layout else []
        if layout and [level for level in self._levels if level != "*"] != ["domain", "class"]:
            raise InputError(f"the layout {layout!r} needs domain and then class; {_HOW_TO_SETTLE}")

    def domain_folders(self, tree: Folder) -> ByName:
        """Each name has several where splits lie above the domains."""
        holders = [tree]
        for _ in range(self._levels.index("domain") if self._levels else 0):
            holders = self._descend(holders, "above")
        while not self._levels and self._lies_above_domains(_inside(holders)):
            holders = self._descend(holders, "above")
        self.skipped += [image for holder in holders for image in holder.images]
        children = [child for holder in holders for child in holder.children]
        # A folder of lists or notes is no domain. An empty one is a mistake, and `images` reports it.
        others = [child for child in children if child.height < 0 and child.has_other_files]
        self.skipped += [folder.path for folder in others]
        return _by_name(child for child in children if child not in others)

    def images(self, domains: Mapping[str, Sequence[Folder]]) -> dict[str, dict[str, list[str]]]:
        """By domain and class."""
        listed = (_by_name(_inside(folders)) for folders in domains.values())
        classes = {name for named in listed if len(named) > 1 for name in named}
        images = {name: self._by_class(folders, classes) for name, folders in domains.items()}
        if not self._levels:
            self._warn_of_other_readings(list(domains))
        return images

    def _warn_of_other_readings(self, domains: Sequence[str]) -> None:
        for inner, holders in self._subfolders.items():
            if len(holders) >= len(domains):
                log.warning(
                    "in %s, the classes %s hold nothing but the folders %s. If those are the real classes, %s",
                    *(self.root, abridged(sorted(set(holders)), 3), abridged(sorted(inner), 3), _HOW_TO_SETTLE),
                )
                return
        if len(domains) > 1 and are_splits(domains):
            log.warning(
                "the domains of %s are named like splits (%s); is a level missing?", self.root, abridged(domains)
            )

    @property
    def is_plain(self) -> bool:
        return not any(self._passed.values())

    def understanding(self) -> str:
        """How the images were found, in words."""
        above, between = ([sorted(own[depth]) for depth in sorted(own)] for own in self._passed.values())
        levels = [*above, ["DOMAIN"], *between, ["CLASS"], ["IMAGE"]]
        pattern = "/".join(names[0] if len(names) == 1 else f"{{{abridged(names, 6)}}}" for names in levels)
        text = f"read {self.root} as {pattern}"
        if any(len(names) > 1 for names in levels):
            text += ". The folders in braces were pooled, since a run makes its own splits"
        if self._repeats:
            text += f", and {counted(self._repeats, 'image')} that they repeat count once"
        return text

    def _open(self, holders: Sequence[Folder]) -> list[Folder]:
        """Their subfolders that have images. All else in them is skipped."""
        self.skipped += [image for holder in holders for image in holder.images]
        self.skipped += [child.path for holder in holders for child in holder.children if child.height < 0]
        return _inside(holders)

    def _descend(self, holders: Sequence[Folder], place: str) -> list[Folder]:
        inner = self._open(holders)
        for folder in inner:
            self._passed[place][folder.path.count("/")].add(folder.name)
        return inner

    def _lies_above_domains(self, level: Sequence[Folder]) -> bool:
        deep = [folder for folder in level if folder.height >= 2]
        below = _by_name(_inside(deep))
        if len(deep) < len(level) and are_splits(_by_name(level)) and _look_like_domains(below):
            shallow = next(folder for folder in level if folder not in deep)
            raise InputError(f"{deep[0].path} holds DOMAIN/CLASS/IMAGE, and {shallow.path} lacks a level; move it away")
        if not deep or len(deep) < len(level):
            return False
        if len(_by_name(level)) == 1:
            return True
        return (len(below) == 1 or _look_like_domains(below) or are_splits(below)) and self._all_splits(level)

    def _lies_above_classes(self, level: Sequence[Folder], classes: set[str]) -> bool:
        if not level or any(folder.height < 1 for folder in level):
            return False
        names = list(_by_name(level))
        is_wrapper = len(names) == 1 and names[0] not in classes
        return is_wrapper or self._all_splits(level)

    def _all_splits(self, level: Sequence[Folder]) -> bool:
        splits = [name for name in _by_name(level) if is_split_name(name)]
        others = [name for name in _by_name(level) if name not in splits]
        if len(splits) > 1 and are_splits(splits) and others:
            raise InputError(
                f"{os.path.dirname(level[0].path)} has the splits {abridged(splits)} beside {abridged(others)}, so "
                f"its layout is unclear. Move those away, or {_HOW_TO_SETTLE}"
            )
        return not others and are_splits(splits)

    def _by_class(self, folders: Sequence[Folder], classes: set[str]) -> dict[str, list[str]]:
        holders = list(folders)
        for _ in range(self._levels.index("class") - self._levels.index("domain") - 1 if self._levels else 0):
            holders = self._descend(holders, "between")
        while not self._levels and self._lies_above_classes(_inside(holders), classes):
            holders = self._descend(holders, "between")
        named = _by_name(self._open(holders))
        if not named:
            raise InputError(f"the domain {folders[0].path} is empty: expected images as DOMAIN/CLASS/IMAGE")
        if not self._levels and len(named) > 1 and are_splits(named):
            raise InputError(f"{folders[0].path} holds splits ({abridged(list(named))}) with no class folders in them")
        for name, own in named.items():
            inner = frozenset(_by_name(_inside(own)))
            if len(inner) > 1 and not are_splits(inner) and not any(folder.images for folder in own):
                self._subfolders[inner].append(name)
        return {name: self._pooled(own) for name, own in named.items()}

    def _pooled(self, folders: Sequence[Folder]) -> list[str]:
        parts = [folder.all_images() for folder in folders]
        if len(folders) == 1 and not folders[0].images and are_splits(_by_name(_inside(folders))):
            parts = [split.all_images() for split in _inside(folders)]
        kept = without_repeats(parts)
        self._repeats += sum(map(len, parts)) - len(kept)
        return kept


def without_repeats(parts: Sequence[Sequence[str]]) -> list[str]:
    """A split such as full/ repeats others, and its copies would land in both training and validation."""
    if len(parts) == 1:
        return list(parts[0])
    paths = [path for part in parts for path in part]
    contents = dict(zip(paths, contents_of_files(paths), strict=True))
    kept: list[str] = []
    for part in parts:
        seen = {contents[path] for path in kept}
        kept += [path for path in part if contents[path] not in seen]
    return kept
