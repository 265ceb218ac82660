"""From whatever an archive held to the layout that the loaders read, checked."""

import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from domainbed_drm.core.catalogue import LAYOUTS
from domainbed_drm.core.errors import InputError, describe
from domainbed_drm.datasets.images.benchmark_files import match_domains, scan_benchmark, warn_of_counts

_MOST_NESTING = 4
_TERRA_CLASSES = {"bird", "bobcat", "cat", "coyote", "dog", "empty", "opossum", "rabbit", "raccoon", "squirrel"}


def folder_of(name: str) -> str:
    return "MNIST/raw" if name == "MNIST" else LAYOUTS[name].folder


def check_in_place(name: str, data_dir: Path) -> None:
    """Raise InputError unless the loaders would find the dataset."""
    if name == "MNIST":
        from domainbed_drm.datasets.mnist import read_mnist

        read_mnist.__wrapped__(str(data_dir))  # type: ignore[attr-defined]
    elif LAYOUTS[name].wilds_files:
        for entry in LAYOUTS[name].wilds_files:
            if not (data_dir / folder_of(name) / entry).exists():
                raise InputError(f"{data_dir / folder_of(name) / entry} is missing")
    else:
        warn_of_counts(name, scan_benchmark.__wrapped__(name, str(data_dir)))  # type: ignore[attr-defined]


def arrange(name: str, unpacked: Path, target: Path) -> None:
    """Move the dataset from `unpacked` into the new folder `target`."""
    target.mkdir(parents=True)
    if name == "MNIST":
        _arrange_mnist(unpacked, target)
    elif LAYOUTS[name].wilds_files:
        marker, metadata, *_ = LAYOUTS[name].wilds_files
        for entry in _holding(unpacked, metadata).iterdir():
            entry.rename(target / entry.name)
        (target / marker).touch()
    else:
        if name == "TerraIncognita" and not any(any(match_domains(name, s)) for _, s, _ in _levels(unpacked)):
            _sort_camera_traps(unpacked)
        _arrange_domains(name, unpacked, target)
        if name == "DomainNet":
            _keep_listed(unpacked, target)


def _levels(root: Path) -> Iterator[tuple[Path, list[str], list[str]]]:
    """Each folder near the top, the outermost first, with its subfolders' paths and its files' names."""
    level = [root]
    for _ in range(_MOST_NESTING):
        deeper = []
        for folder in level:
            _, subfolders, files = next(os.walk(folder), (None, [], []))
            yield folder, [str(folder / name) for name in sorted(subfolders)], files
            deeper += [folder / name for name in sorted(subfolders)]
        level = deeper


def _holding(root: Path, *names: str) -> Path:
    for folder, _, files in _levels(root):
        if set(names) & set(files):
            return folder
    raise InputError(f"it holds no {names[0]}")


def _arrange_mnist(unpacked: Path, target: Path) -> None:
    from domainbed_drm.datasets.mnist import MNIST_FILES, find_idx, spellings

    for name in MNIST_FILES:
        found = find_idx(_holding(unpacked, *spellings(name)), name)
        found.rename(target / found.name)


def _arrange_domains(name: str, unpacked: Path, target: Path) -> None:
    domains = LAYOUTS[name].domains
    for _, subfolders, _ in _levels(unpacked):
        matches = match_domains(name, subfolders)
        if all(matches):
            for domain, found in zip(domains, matches, strict=True):
                Path(found[0]).rename(target / domain)
            return
    raise InputError(f"it holds no folder with all of {name}'s domains ({', '.join(domains)})")


def _sort_camera_traps(unpacked: Path) -> None:
    """Caltech Camera Traps' images, into a folder for each of DomainBed's locations and classes."""
    tables: dict[str, list[dict]] = {"images": [], "annotations": [], "categories": []}
    try:
        for file in _holding(unpacked, "train_annotations.json").glob("*_annotations.json"):
            content = json.loads(file.read_bytes())
            for key, rows in tables.items():
                rows += content[key]
        classes = {row["id"]: row["name"] for row in tables["categories"]}
        images = {row["id"]: (f"location_{row['location']}", Path(row["file_name"]).name) for row in tables["images"]}
        wanted = {(*images[row["image_id"]], classes[row["category_id"]]) for row in tables["annotations"]}
    except InputError:
        raise
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"its annotations can't be read ({describe(error)})") from error
    folders = {name: folder for folder, _, files in _levels(unpacked) for name in files}
    for location, file_name, label in sorted(wanted):
        if location in LAYOUTS["TerraIncognita"].domains and label in _TERRA_CLASSES:
            if file_name not in folders:
                raise InputError(f"it lacks the image {file_name}; give both the images and the annotations")
            (unpacked / location / label).mkdir(parents=True, exist_ok=True)
            shutil.copyfile(folders[file_name] / file_name, unpacked / location / label / file_name)


def _keep_listed(unpacked: Path, target: Path) -> None:
    """DomainNet's archives hold duplicates, which its train and test lists leave out, as DomainBed does."""
    folders = {name: folder for folder, _, files in _levels(unpacked) for name in files}
    for domain in LAYOUTS["DomainNet"].domains:
        lists = [f"{domain}_{part}.txt" for part in ("train", "test")]
        if all(name in folders for name in lists):
            text = "\n".join((folders[name] / name).read_text(errors="replace") for name in lists)
            listed = {tuple(line.strip().rpartition(" ")[0].split("/")[-2:]) for line in text.splitlines()}
            unlisted = [image for image in (target / domain).glob("*/*") if image.parts[-2:] not in listed]
            for image in unlisted:
                image.unlink()
