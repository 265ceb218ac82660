"""Finds a benchmark under --data_dir, and sets it against its published size. Imports no torch."""

import os
import re
import shlex
from collections.abc import Sequence

from domainbed_drm.core.catalogue import CATALOGUE, LAYOUTS
from domainbed_drm.core.errors import InputError, abridged, log
from domainbed_drm.core.warm import kept_warm
from domainbed_drm.datasets.images.folders import BENCHMARK_EXTENSIONS, FolderScan
from domainbed_drm.datasets.images.index import ImageIndex


class MissingData(InputError):
    """A dataset that the download command can get."""

    def __init__(self, problem: str, name: str, data_dir: str):
        super().__init__(problem, name, data_dir)
        self.problem = problem

    def __str__(self) -> str:
        return f"{self.problem}. {download_hint(*self.args[1:])}"


def download_hint(name: str, data_dir: str) -> str:
    return f"To get it, run: python -m domainbed_drm download {name} --data_dir {shlex.quote(str(data_dir))}"


def _bare(name: str) -> str:
    """Letter case, spaces, - and _ never matter in a domain's name."""
    return re.sub(r"[\s_-]", "", name).lower()


def match_domains(name: str, folders: Sequence[str]) -> list[list[str]]:
    """For each of the benchmark's domains, those of `folders` that spell it."""
    matches = []
    for official, short in zip(LAYOUTS[name].domains, CATALOGUE[name].domains, strict=True):
        spellings = {_bare(official), _bare(short), *LAYOUTS[name].other_names.get(official, ())}
        matches.append([folder for folder in folders if _bare(os.path.basename(folder)) in spellings])
    return matches


@kept_warm
def scan_benchmark(name: str, data_dir: str) -> ImageIndex:
    layout = LAYOUTS[name]
    root = os.path.join(data_dir, layout.folder)
    expected = f"{name} is expected as {root}/DOMAIN/CLASS/IMAGE, with the domains {', '.join(layout.domains)}"
    if not os.path.isdir(root):
        raise MissingData(f"{root} is missing. {expected}", name, data_dir)
    scan = FolderScan(BENCHMARK_EXTENSIONS)
    folders = [entry.path for entry in scan.subfolders(root)]
    matches = match_domains(name, folders)
    for official, found in zip(layout.domains, matches, strict=True):
        if len(found) > 1:
            raise InputError(f"{' and '.join(found)} both name the domain {official}; keep one")
        if not found:
            present = abridged([os.path.basename(folder) for folder in folders], 8) or "no folder"
            raise MissingData(f"{root} lacks {official}, and has {present}. {expected}", name, data_dir)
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
