"""Lists images that are kept as domain/class/image."""

import os
from collections import defaultdict
from collections.abc import Iterator, Mapping

from domainbed_drm.core.errors import InputError, abridged, counted, log
from domainbed_drm.datasets.images.index import ImageIndex, composed, is_hidden, make_index, refuse_too_many

# The benchmarks take exactly what torchvision takes, so that their splits are DomainBed's.
BENCHMARK_EXTENSIONS = (".jpg", ".jpeg", ".png", ".ppm", ".bmp", ".pgm", ".tif", ".tiff", ".webp")
EXTENSIONS = (*BENCHMARK_EXTENSIONS, ".gif", ".jfif", ".jpe", ".avif")
_OTHER_PICTURES = (*EXTENSIONS, ".heic", ".heif", ".svg", ".dng", ".cr2", ".nef", ".jxl", ".psd", ".dcm")
_SPLIT_NAMES = {"train", "training", "val", "valid", "validation", "crossval", "test", "testing", "full"}


def entries(folder: str) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as found:
            return sorted(found, key=lambda entry: composed(entry.name))
    except OSError as error:
        raise InputError(f"can't read the folder {folder}: {error.strerror}") from error


class FolderScan:
    def __init__(self, extensions: tuple[str, ...] = EXTENSIONS):
        self.extensions = extensions
        self.ignored: list[str] = []
        self._count = 0

    def subfolders(self, folder: str) -> list[os.DirEntry[str]]:
        found = []
        for entry in entries(folder):
            if not is_hidden(entry.name) and entry.is_symlink() and not os.path.exists(entry.path):
                raise InputError(f"{entry.path} is a link to {os.readlink(entry.path)}, which doesn't exist")
            if is_hidden(entry.name) or not entry.is_dir():
                self.ignored.append(entry.path)
            else:
                found.append(entry)
        return found

    def images(self, folder: str, inside: tuple[str, ...] = ()) -> Iterator[str]:
        """All images below `folder`. A link back to a folder that encloses it is not followed."""
        real = os.path.realpath(folder)
        if any(f"{enclosing}/".startswith(f"{real}/") for enclosing in inside):
            self.ignored.append(folder)
            return
        for entry in entries(folder):
            if is_hidden(entry.name):
                self.ignored.append(entry.path)
            elif entry.is_dir():
                yield from self.images(entry.path, (*inside, real))
            elif entry.name.lower().endswith(self.extensions):
                self._count += 1
                refuse_too_many(self._count, inside[0] if inside else folder)
                yield entry.path
            else:
                self.ignored.append(entry.path)

    def index(self, root: str, domain_folders: Mapping[str, str]) -> ImageIndex:
        images = {name: self._domain(folder) for name, folder in domain_folders.items()}
        pictures = [
            p for p in self.ignored if p.lower().endswith(_OTHER_PICTURES) and not is_hidden(os.path.basename(p))
        ]
        if pictures:
            count = counted(len(pictures), "picture")
            log.warning(
                "ignored %s outside any class folder, or of a type we don't read: %s", count, abridged(pictures, 3)
            )
        return make_index(root, images, self.ignored)

    def _domain(self, folder: str) -> dict[str, list[str]]:
        by_class: dict[str, list[str]] = defaultdict(list)
        for entry in self.subfolders(folder):
            if found := list(self.images(entry.path, (os.path.realpath(folder),))):
                by_class[composed(entry.name)] += found
            else:
                self.ignored.append(entry.path)
        if not by_class:
            raise InputError(f"the domain {folder} is empty: expected images as DOMAIN/CLASS/IMAGE")
        if {name.lower() for name in by_class} <= _SPLIT_NAMES:
            raise InputError(
                f"{folder} holds splits ({', '.join(by_class)}) where classes are expected. "
                "Put each image once in DOMAIN/CLASS/IMAGE; a run makes its own splits"
            )
        return by_class


def scan_folder(root: str) -> ImageIndex:
    scan = FolderScan()
    return scan.index(root, {composed(entry.name): entry.path for entry in scan.subfolders(root)})
