"""Finds a benchmark under --data_dir, and sets it against its published size. Imports no torch."""

import glob
import os
import re
import shlex
from collections.abc import Sequence
from pathlib import Path

from domainbed_drm.core.catalogue import CATALOGUE, LAYOUTS
from domainbed_drm.core.errors import InputError, abridged, log, note
from domainbed_drm.core.warm import kept_warm
from domainbed_drm.datasets.images.folders import BENCHMARK_EXTENSIONS, FolderScan
from domainbed_drm.datasets.images.index import ImageIndex
from domainbed_drm.datasets.images.levels import LayoutReader


class MissingData(InputError):
    """A dataset that the download command can get."""

    def __init__(self, problem: str, name: str, data_dir: str, folder: str = ""):
        """`folder` is where it belongs within a data folder."""
        super().__init__(problem, name, data_dir, folder)
        self.problem = problem

    def __str__(self) -> str:
        _, name, data_dir, folder = self.args
        if folder and (other := _data_dir_nearby(Path(os.path.abspath(data_dir)), folder)):
            return f"{self.problem}. There is a {other / folder}, so pass --data_dir {shlex.quote(str(other))}"
        command = f"python -m domainbed_drm download {name} --data_dir {shlex.quote(str(data_dir))}"
        return f"{self.problem}. To get it, run: {command}"


def _data_dir_nearby(data_dir: Path, folder: str) -> Path | None:
    """For a --data_dir that goes too deep, as DomainBed's README has it, or that stops one folder short."""
    if os.path.isdir(data_dir / folder):
        return None
    inside = sorted(map(Path, glob.glob(f"{glob.escape(str(data_dir))}/*/")))
    return next((other for other in (*data_dir.parents[:3], *inside) if os.path.isdir(other / folder)), None)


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
        raise MissingData(f"{root} is missing. {expected}", name, data_dir, layout.folder)
    scan = FolderScan(BENCHMARK_EXTENSIONS)
    layout_reader = LayoutReader(root)
    folders = layout_reader.domain_folders(scan.tree(root))
    matches = match_domains(name, list(folders))
    for official, found in zip(layout.domains, matches, strict=True):
        if len(found) > 1:
            raise InputError(f"in {root}, {' and '.join(found)} both name the domain {official}; keep one")
        if not found:
            present = abridged(list(folders), 8) or "no folder"
            raise MissingData(f"{root} lacks {official}, and has {present}. {expected}", name, data_dir)
    if stray := [folder.path for own in folders if [own] not in matches for folder in folders[own]]:
        log.warning("ignored %s: not a domain of %s", abridged(stray), name)
        scan.ignored += stray
    domains = {official: folders[found] for official, (found,) in zip(layout.domains, matches, strict=True)}
    index = scan.index(layout_reader, domains)
    if not layout_reader.is_plain:
        note("%s", index.understanding)
    return index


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
