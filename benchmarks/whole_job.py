"""Time one whole ColoredMNIST job with the CNN, ours and DomainBed's (the clone in DOMAINBED_DIR), from start to exit.

With --cell, also extrapolate to a cell of the table, from the records of the sweep that `halving.py time` has left.
"""

import argparse
import sys
import tempfile
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from timing import OURS, THEIRS, has_clone, module, records_of, share_scored, timed

IMAGES, SOURCES, FULL_STEPS, FULL_RECORDS = 70000, 2, 5001, 51


class Costs(NamedTuple):
    """In seconds."""

    job: float
    start: float  # all that isn't a step or an evaluation
    trained_image: float
    scored_image: float


def images_scored(record: dict) -> float:
    return IMAGES * share_scored(record)


def measure(side: str, steps: int, data_dir: Path) -> Costs:
    with tempfile.TemporaryDirectory() as folder:
        run = Path(folder, "run")
        flags = ["--dataset", "ColoredMNIST", "--data_dir", data_dir, "--steps", steps, "--output_dir", run]
        result = timed(side, *module(side, "train"), *flags, watch=run / "results.jsonl", CUDA_VISIBLE_DEVICES="")
        first, *later = records_of(run)
    step_time = fmean(record["step_time"] for record in later)
    scoring = result.line_times[-1] - result.line_times[0] - (steps - 1) * step_time
    scored_image = scoring / sum(map(images_scored, later))
    start = result.seconds - steps * step_time - scoring - scored_image * images_scored(first)
    return Costs(result.seconds, max(0, start), step_time / (SOURCES * first["hparams"]["batch_size"]), scored_image)


def cell_seconds(costs: Costs, runs: list[list[dict]], *, in_full: bool) -> float:
    """Time is taken to be in proportion to the images. `in_full` gives each draw all steps, and scores everything."""
    seconds = 0.0
    for records in runs:
        steps = FULL_STEPS if in_full else records[-1]["step"] + 1
        scored = FULL_RECORDS * IMAGES if in_full else sum(map(images_scored, records))
        seconds += costs.start + steps * SOURCES * records[0]["hparams"]["batch_size"] * costs.trained_image
        seconds += scored * costs.scored_image
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data_dir", type=Path, default="datasets", help="with MNIST")
    parser.add_argument("--steps", type=int, default=1001)
    parser.add_argument("--cell", type=Path, help="the halved sweep's folder")
    options = parser.parse_args()
    if not has_clone():
        sys.exit("error: DOMAINBED_DIR must name a clone of DomainBed")
    costs = {}
    for side in (OURS, THEIRS):
        costs[side] = measure(side, options.steps, options.data_dir.absolute())
        print(f"{side}: {costs[side]}", flush=True)
    print(f"A job of {options.steps:,} steps: {costs[THEIRS].job / costs[OURS].job:.2f}×")
    if options.cell:
        runs = [records_of(file.parent) for file in options.cell.glob("*/results.jsonl")]
        ours, theirs = (cell_seconds(costs[side], runs, in_full=side == THEIRS) for side in (OURS, THEIRS))
        print(f"A cell, extrapolated: {ours / 3600:.1f} h against {theirs / 3600:.1f} h, {theirs / ours:.1f}×")


if __name__ == "__main__":
    main()
