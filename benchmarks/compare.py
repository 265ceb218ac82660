"""Time us and DomainBed (the clone in DOMAINBED_DIR) in turn on the same work. Without a clone, time us alone."""

import argparse
import os
import platform
import shutil
import sys
import tempfile
from collections import defaultdict
from importlib.metadata import version
from pathlib import Path
from statistics import median

from tabulate import tabulate

from timing import OURS, THEIRS, has_clone
from workloads import WORKLOADS, Bench, Measured


def duration(seconds: float) -> str:
    unit, factor = ("s", 1) if seconds >= 0.1 else ("ms", 1e3)
    return f"{float(f'{seconds * factor:.3g}'):,g} {unit}"


def cost(repeats: list[Measured]) -> str:
    return (
        f"{duration(median(m.seconds for m in repeats))}, {max(m.megabytes for m in repeats):,.0f} MB"
        if repeats
        else ""
    )


def ratio(slower: list[Measured], faster: list[Measured]) -> str:
    ratios = [a.seconds / b.seconds for a, b in zip(slower, faster, strict=False)]
    return f"{median(ratios):.3g}× ({min(ratios):.3g} to {max(ratios):.3g})" if ratios else ""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--data_dir", type=Path, default="datasets", help="with PACS, if you have it")
    parser.add_argument("--reference_sweep", type=Path, help="default: the test sweep in DomainBed's clone")
    options = parser.parse_args()
    sides = [OURS, THEIRS] if has_clone() else [OURS]
    if THEIRS in sides and not options.reference_sweep:
        options.reference_sweep = Path(os.environ["DOMAINBED_DIR"], "domainbed/misc/test_sweep_data")

    found: dict[str, dict[str, list[Measured]]] = defaultdict(lambda: defaultdict(list))
    with tempfile.TemporaryDirectory() as scratch:
        # A copy, since DomainBed's collector writes into the folder that it reads.
        reference = options.reference_sweep and shutil.copytree(options.reference_sweep, Path(scratch, "reference"))
        bench = Bench(Path(scratch), options.data_dir.absolute(), reference)
        for name in options.only:
            for repeat in range(options.repeats):
                for side in sides:
                    for line, measured in WORKLOADS[name](bench, side).items():
                        found[line][side].append(measured)
                        print(f"{line} ({side}, {repeat + 1}): {cost([measured])}", file=sys.stderr)

    cores = len(os.sched_getaffinity(0))
    print(f"{cores} cores, Python {platform.python_version()}, torch {version('torch')}, {options.repeats} repeats\n")
    rows = [
        [line, cost(by[OURS]), cost(by[THEIRS]), ratio(by[THEIRS], by[OURS])] for line, by in found.items() if by[OURS]
    ]
    print(tabulate(rows, ["Work", "Ours", THEIRS, "Speed-up (range)"], "github"))
    if "drm" in options.only:
        drm, erm = (found[f"ColoredMNIST, CNN, {algorithm}, a job"][OURS] for algorithm in ("DRM", "ERM"))
        print(f"\nDRM takes {ratio(drm, erm)} ERM's time.")


if __name__ == "__main__":
    main()
