"""Which image files a dataset has, and their classes. Imports no torch and opens no image."""

import os
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from domainbed_drm.core.errors import InputError, abridged, log
from domainbed_drm.core.files import digest_of

MAX_IMAGES = 2_000_000
_SYSTEM_NAMES = {
    *("__macosx", "__pycache__", "@eadir", "#recycle", "#snapshot", "$recycle.bin", "lost+found"),
    *("system volume information", "thumbs.db", "desktop.ini", "icon\r"),
}


def is_hidden(name: str) -> bool:
    """Whether an operating system or a tool put this entry there."""
    return name.startswith(".") or name.lower() in _SYSTEM_NAMES


def composed(text: str) -> str:
    """macOS writes an accent as a separate character. Either way it is the same name."""
    return unicodedata.normalize("NFC", text)


@dataclass(frozen=True, eq=False)
class DomainFiles:
    name: str
    paths: Sequence[str]
    labels: np.ndarray
    groups: np.ndarray | None = None


@dataclass(frozen=True, eq=False)
class ImageIndex:
    classes: Sequence[str]
    domains: Sequence[DomainFiles]
    ignored: Sequence[str] = field(default_factory=list)

    @cached_property
    def digest(self) -> str:
        """Tells datasets apart by their names and file sizes. A copy or a move leaves it as it is."""
        try:
            sizes = [[os.path.getsize(path) for path in domain.paths] for domain in self.domains]
        except OSError as error:
            raise InputError(f"can't read the image {error.filename}: {error.strerror}") from error
        return digest_of([self.classes, [[d.name, d.labels.tolist()] for d in self.domains], sizes])


def make_index(
    where: str,
    images: Mapping[str, Mapping[str, Sequence[str]]],
    ignored: Sequence[str] = (),
    group_of: Mapping[str, str] | None = None,
) -> ImageIndex:
    """`images` gives paths by domain, in the domains' order, and by class. One class list serves all domains."""
    if len(images) < 2:
        found = f"only one domain, {next(iter(images))!r}" if images else "no domain with images"
        raise InputError(f"{where} has {found}; domain generalization needs at least two")
    classes = sorted({name for by_class in images.values() for name, paths in by_class.items() if paths})
    _refuse_case_twins("domain", images, where, {})
    _refuse_case_twins("class", classes, where, {c: p[0] for by in images.values() for c, p in by.items() if p})
    if len(classes) < 2:
        raise InputError(f"{where} has only one class, {classes[0]!r}; classification needs at least two")
    domains = []
    for domain, by_class in images.items():
        if lacking := [name for name in classes if not by_class.get(name)]:
            log.warning("the domain %r of %s has no image of the class %s", domain, where, abridged(lacking))
        in_order = [sorted(by_class.get(name, ()), key=_file_order) for name in classes]
        labels = np.repeat(np.arange(len(classes)), [len(of_class) for of_class in in_order])
        paths = [path for of_class in in_order for path in of_class]
        groups = np.array([group_of.get(path, "") for path in paths]) if group_of else None
        domains.append(DomainFiles(domain, paths, labels, groups))
    return ImageIndex(classes, domains, ignored)


def refuse_too_many(count: int, where: str) -> None:
    if count > MAX_IMAGES:
        raise InputError(f"{where} has more than the limit of {MAX_IMAGES:,} images")


def _file_order(path: str) -> tuple[str, str]:
    """By folder and then by name, as torchvision's ImageFolder, on whose order DomainBed's splits depend."""
    folder, _, name = composed(path).rpartition("/")
    return folder, name


def _refuse_case_twins(kind: str, names: Iterable[str], where: str, examples: Mapping[str, str]) -> None:
    seen: dict[str, str] = {}
    for name in names:
        twin = seen.setdefault(name.casefold(), name)
        if twin != name:
            shown = f" (as in {examples[twin]} and {examples[name]})" if examples else ""
            raise InputError(f"the {kind} names {twin!r} and {name!r} of {where} differ only in letter case{shown}")
