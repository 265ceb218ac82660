"""Where the image benchmarks are under --data_dir, and how large they were published. Imports no torch."""

import os
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from domainbed_drm.datasets.catalogue import CATALOGUE
from domainbed_drm.datasets.folders import BENCHMARK_EXTENSIONS, FolderScan
from domainbed_drm.datasets.index import ImageIndex
from domainbed_drm.errors import InputError, abridged, log
from domainbed_drm.warm import kept_warm


@dataclass(frozen=True)
class Layout:
    folder: str
    n_classes: int
    domains: Mapping[str, int | None]  # each one's folder and number of images, in the order of their indices
    total: int | None = None  # where the domains' own counts aren't all known


LAYOUTS = {
    "PACS": Layout("PACS", 7, {"art_painting": 2048, "cartoon": 2344, "photo": 1670, "sketch": 3929}),
    "VLCS": Layout("VLCS", 5, {"Caltech101": 1415, "LabelMe": 2656, "SUN09": 3282, "VOC2007": 3376}),
    "OfficeHome": Layout("office_home", 65, {"Art": 2427, "Clipart": 4365, "Product": 4439, "Real World": 4357}),
    "TerraIncognita": Layout(
        "terra_incognita", 10, {"location_100": 4879, "location_38": 9767, "location_43": 4020, "location_46": 6122}
    ),
    "DomainNet": Layout(
        "domain_net",
        345,
        {"clipart": 48129, "infograph": 51605, "painting": 72266, "quickdraw": 172500, "real": 172947, "sketch": 69128},
    ),
    "WILDSCamelyon": Layout("camelyon17_v1.0", 2, {"0": None, "1": 34904, "2": 85054, "3": None, "4": None}, 455954),
    "WILDSFMoW": Layout("fmow_v1.1", 62, dict.fromkeys("012345")),
}
# What must be in each WILDS dataset's folder. The first is the mark by which wilds knows it.
WILDS_FILES = {
    "WILDSCamelyon": ("RELEASE_v1.0.txt", "metadata.csv", "patches"),
    "WILDSFMoW": ("RELEASE_v1.1.txt", "rgb_metadata.csv", "country_code_mapping.csv", "images"),
}
# Other copies' names for a domain. Letter case, spaces, - and _ never matter.
_OTHER_NAMES = {
    "Caltech101": ["caltech"],
    "SUN09": ["sun"],
    "VOC2007": ["pascal", "voc", "pascalvoc", "pascalvoc2007"],
    "Real World": ["real"],
    "art_painting": ["art"],
}


def download_hint(name: str, data_dir: str) -> str:
    return f"To get it, run: python -m domainbed_drm download {name} --data_dir {shlex.quote(str(data_dir))}"


def _bare(name: str) -> str:
    return re.sub(r"[\s_-]", "", name).lower()


def match_domains(name: str, folders: Sequence[str]) -> list[list[str]]:
    """For each of the benchmark's domains, those of `folders` that spell it."""
    matches = []
    for official, short in zip(LAYOUTS[name].domains, CATALOGUE[name].domains, strict=True):
        spellings = {_bare(official), _bare(short), *_OTHER_NAMES.get(official, ())}
        matches.append([folder for folder in folders if _bare(os.path.basename(folder)) in spellings])
    return matches


@kept_warm
def scan_benchmark(name: str, data_dir: str) -> ImageIndex:
    layout = LAYOUTS[name]
    root = os.path.join(data_dir, layout.folder)
    expected = f"{name} is expected as {root}/DOMAIN/CLASS/IMAGE, with the domains {', '.join(layout.domains)}"
    if not os.path.isdir(root):
        raise InputError(f"{root} is missing. {expected}. {download_hint(name, data_dir)}")
    scan = FolderScan(BENCHMARK_EXTENSIONS)
    folders = [entry.path for entry in scan.subfolders(root)]
    matches = match_domains(name, folders)
    for official, found in zip(layout.domains, matches, strict=True):
        if len(found) > 1:
            raise InputError(f"{' and '.join(found)} both name the domain {official}; keep one")
        if not found:
            present = abridged([os.path.basename(folder) for folder in folders], 8) or "no folder"
            raise InputError(f"{root} lacks {official}, and has {present}. {expected}. {download_hint(name, data_dir)}")
    if stray := [folder for folder in folders if [folder] not in matches]:
        log.warning("ignored %s: not a domain of %s", abridged(stray), name)
        scan.ignored += stray
    return scan.index(root, {official: found[0] for official, found in zip(layout.domains, matches, strict=True)})


def count_differences(name: str, index: ImageIndex) -> list[str]:
    layout = LAYOUTS[name]
    counts = [
        (f"images in {d.name}", len(d.paths), n) for d, n in zip(index.domains, layout.domains.values(), strict=True)
    ]
    counts.append(("images in all", sum(len(domain.paths) for domain in index.domains), layout.total))
    counts.append(("classes", len(index.classes), layout.n_classes))
    return [f"{ours:,} {what} (published: {theirs:,})" for what, ours, theirs in counts if theirs not in (None, ours)]


def warn_of_counts(name: str, index: ImageIndex) -> None:
    if differences := count_differences(name, index):
        log.warning("this copy of %s has %s, so its results may not be comparable", name, ", ".join(differences))
