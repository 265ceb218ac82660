"""Lists the images below a folder."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from domainbed_drm.core.errors import InputError, abridged, counted, log
from domainbed_drm.datasets.images.index import ImageIndex, is_hidden, make_index, refuse_too_many
from domainbed_drm.datasets.images.levels import Folder, LayoutReader
from domainbed_drm.datasets.names import composed

# The benchmarks take exactly what torchvision takes, so that their splits are DomainBed's.
BENCHMARK_EXTENSIONS = (".jpg", ".jpeg", ".png", ".ppm", ".bmp", ".pgm", ".tif", ".tiff", ".webp")
EXTENSIONS = (*BENCHMARK_EXTENSIONS, ".gif", ".jfif", ".jpe", ".avif")
_OTHER_PICTURES = (*EXTENSIONS, ".heic", ".heif", ".svg", ".dng", ".cr2", ".nef", ".jxl", ".psd", ".dcm")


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

    def tree(self, path: str, inside: tuple[str, ...] = ()) -> Folder:
        """A link back to a folder that encloses it is not followed."""
        folder, real = Folder(path), os.path.realpath(path)
        for entry in entries(path):
            name = entry.name.lower()
            if is_hidden(entry.name):
                self.ignored.append(entry.path)
            elif entry.is_dir():
                if entry.is_symlink() and _encloses(os.path.realpath(entry.path), (*inside, real)):
                    self.ignored.append(entry.path)
                    continue
                folder.children.append(child := self.tree(entry.path, (*inside, real)))
                folder.has_other_files |= child.has_other_files
            elif name.endswith(self.extensions):
                self._count += 1
                refuse_too_many(self._count, inside[0] if inside else path)
                folder.images.append(entry.path)
            elif entry.is_symlink() and not os.path.exists(entry.path) and len(inside) < 2:  # a domain or a class
                raise InputError(f"{entry.path} is a link to {os.readlink(entry.path)}, which doesn't exist")
            else:
                self.ignored.append(entry.path)
                folder.has_other_files |= not name.endswith(_OTHER_PICTURES)
        return folder

    def images(self, folder: str) -> Iterator[str]:
        return iter(self.tree(folder).all_images())

    def index(self, reader: LayoutReader, domains: Mapping[str, Sequence[Folder]]) -> ImageIndex:
        images = reader.images(domains)
        folders = tuple(f"{path}/" for path in reader.skipped if os.path.isdir(path))
        ignored = [*reader.skipped, *(path for path in self.ignored if not path.startswith(folders))]
        pictures = [p for p in ignored if p.lower().endswith(_OTHER_PICTURES) and not is_hidden(os.path.basename(p))]
        if pictures:
            count = counted(len(pictures), "picture")
            log.warning(
                "ignored %s outside any class folder, or of a type we don't read: %s", count, abridged(pictures, 3)
            )
        return replace(make_index(reader.root, images, ignored), understanding=reader.understanding())


def _encloses(outer: str, folders: Sequence[str]) -> bool:
    return any(f"{folder}/".startswith(f"{outer.rstrip('/')}/") for folder in folders)


def scan_folder(root: str, layout: str = "") -> ImageIndex:
    scan, reader = FolderScan(), LayoutReader(root, layout)
    return scan.index(reader, reader.domain_folders(scan.tree(root)))
