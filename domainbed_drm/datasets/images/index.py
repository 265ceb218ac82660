"""Which image files a dataset has, and their classes. Imports no torch and opens no image."""

import os
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from domainbed_drm.core.errors import InputError, abridged, log
from domainbed_drm.core.store.files import digest_of
from domainbed_drm.datasets.names import composed, refuse_near_twins

if TYPE_CHECKING:
    from domainbed_drm.datasets.ties import Ties

MAX_IMAGES = 2_000_000
_SYSTEM_NAMES = {
    *("__macosx", "__pycache__", "@eadir", "#recycle", "#snapshot", "$recycle.bin", "lost+found"),
    *("system volume information", "thumbs.db", "desktop.ini", "icon\r"),
}


def is_hidden(name: str) -> bool:
    """Whether an operating system or a tool put this entry there."""
    return name.startswith(".") or name.lower() in _SYSTEM_NAMES


@contextmanager
def reading_images() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"can't read the image {error.filename}: {error.strerror}") from error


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
    understanding: str = ""  # how its layout was read, in words
    subject_of: Mapping[str, int] | None = None  # by path
    hints: Sequence[str] = ()  # on a manifest's columns that look like subjects
    ties: "Ties | None" = None  # of the user's own images

    @cached_property
    def digest(self) -> str:
        """Of the names and the file sizes, which is quick. `content.index_digest` covers the bytes."""
        with reading_images():
            sizes = [[os.path.getsize(path) for path in domain.paths] for domain in self.domains]
        return digest_of([self.classes, [[d.name, d.labels.tolist()] for d in self.domains], sizes])


def make_index(
    where: str,
    images: Mapping[str, Mapping[str, Sequence[str]]],
    ignored: Sequence[str] = (),
    group_of: Mapping[str, str] | None = None,
    has_twins: bool = False,
) -> ImageIndex:
    """`images` gives paths by domain, in the domains' order, and by class. One class list serves all domains.

    Names that differ as by a slip are refused, unless `has_twins`.
    """
    if len(images) < 2:
        found = f"only one domain, {next(iter(images))!r}" if images else "no domain with images"
        raise InputError(f"{where} has {found}; domain generalization needs at least two")
    classes = sorted({name for by_class in images.values() for name, paths in by_class.items() if paths})
    for kind, names in () if has_twins else (("domain", list(images)), ("class", classes)):
        refuse_near_twins(kind, names, f". In {where}, name them alike or further apart")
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


def find_image(place: str, written: str, folder: str) -> str:
    """The file that a manifest or a list means. `place` says where in it the path stands."""
    if path := file_at(written, folder):
        return path
    raise InputError(f"{place}: the image {os.path.join(folder, written)} doesn't exist")


def file_at(written: str, folder: str) -> str | None:
    for spelling in _spellings(written):
        path = os.path.join(folder, spelling)
        if os.path.isfile(path):
            tidy = os.path.normpath(path)  # which is another file where ".." follows a link
            return tidy if ".." not in spelling or (os.path.exists(tidy) and os.path.samefile(tidy, path)) else path
    return None


def _spellings(written: str) -> Iterator[str]:
    yield written
    forward = os.path.expanduser(written.replace("\\", "/"))
    yield from (forward, composed(forward), unicodedata.normalize("NFD", forward))


def refuse_too_many(count: int, where: str) -> None:
    if count > MAX_IMAGES:
        raise InputError(f"{where} has more than the limit of {MAX_IMAGES:,} images")


def _file_order(path: str) -> tuple[str, str]:
    """By folder and then by name, as torchvision's ImageFolder, on whose order DomainBed's splits depend."""
    folder, _, name = composed(path).rpartition("/")
    return folder, name
