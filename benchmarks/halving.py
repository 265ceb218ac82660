"""What halving saves, and what it changes.

python benchmarks/halving.py time OUTPUT_DIR [DATA_DIR]    times a cell of 20 draws with the MLP, in full and halved
python benchmarks/halving.py replay                        applies halving to the records of each pack in results/
"""

import sys
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np
from tabulate import tabulate

from domainbed_drm.core.errors import log
from domainbed_drm.core.registry import ALGORITHMS
from domainbed_drm.results.reading.loading import load_runs
from domainbed_drm.results.reading.run_scores import RunScores
from domainbed_drm.results.selection.cells import row_of
from domainbed_drm.results.selection.experiments import Experiment
from domainbed_drm.results.selection.grouping import group_runs
from domainbed_drm.results.selection.rows import rows_of
from domainbed_drm.results.selection.rules import source_merit
from domainbed_drm.sweep.planning.rungs import Contenders, halved, rung_steps
from timing import OURS, module, timed

PACKS = Path(__file__).parent.parent / "results"


def time_a_cell(output_dir: str, data_dir: str = "datasets") -> None:
    flags = [
        "--datasets",
        "ColoredMNIST",
        "--algorithms",
        "ERM",
        "--n_trials",
        1,
        "--test_envs",
        0,
        "--single_test_envs",
    ]
    flags += ["--hparams", '{"backbone": "mlp"}', "--eval", "selected", "--data_dir", data_dir, "--skip_confirmation"]
    full, halving = (
        timed(OURS, *module(OURS, "sweep"), "launch", *flags, "--output_dir", f"{output_dir}/{name}", *more).seconds
        for name, more in (("full", []), ("halved", ["--halving"]))
    )
    print(f"{full:.0f} s in full, and {halving:.0f} s halved: {full / halving:.2f}×")


def last_steps(cell: list[RunScores]) -> dict[int, int]:
    """The step at which each draw would have ended."""
    setting, algorithm = cell[0].setting, ALGORITHMS[cell[0].algorithm]
    ends = {run.draw: setting["steps"] - 1 for run in cell}
    contenders: Contenders = {}
    for rung in rung_steps(setting["steps"], setting["checkpoint_freq"]):
        best = {run.draw: best_until(run, rung) for run in cell}
        unproven = {run.draw for run in cell if rung <= algorithm.begins_at(run.hparams) < setting["steps"]}
        contenders = halved(contenders, best, unproven)
        needed = set().union(*contenders.values())
        ends |= {run.draw: rung for run in cell if run.draw not in needed}
        cell = [run for run in cell if run.draw in needed]
    return ends


def best_until(run: RunScores, rung: int) -> dict[str, float]:
    shown = {"", *(variant.name for variant in run.described if variant.shown)}
    best = np.fmax.reduce(source_merit(run)[:, run.steps <= rung], axis=1)
    return {name: own for name, own in zip(run.variants, best, strict=True) if name in shown and not np.isnan(own)}


def replayed(experiment: Experiment) -> list[str]:
    """How many times fewer steps it would take, and the change in the Avg of each row of its default table."""
    cells = defaultdict(list)
    for (test_envs, trial, _), run in experiment.runs.items():
        if len(test_envs) == 1:
            cells[test_envs, trial].append(run)
    ends = {(*place, draw): step for place, cell in cells.items() for draw, step in last_steps(cell).items()}
    steps = experiment.setting["steps"]
    survivors = replace(
        experiment, runs={slot: experiment.runs[slot] for slot, end in ends.items() if end == steps - 1}
    )
    before, after = (
        {row.variant: row_of(row.by_domain)[-1].mean for row in rows_of(own, "training_domain") if is_trained(row)}
        for own in (experiment, survivors)
    )
    changes = [f"{name} {after[name] - before[name]:+z.1f}".strip() for name in before]
    return [f"{steps * len(ends) / sum(end + 1 for end in ends.values()):.1f}×", ", ".join(changes)]


def is_trained(row) -> bool:
    return row.is_headline and not row.described.afterwards


def replay() -> None:
    log.setLevel("ERROR")
    rows = []
    for pack in sorted(PACKS.glob("*.pack")):
        for experiment in group_runs(*load_runs([pack]), include_incomplete=False):
            can_replay = "steps" in experiment.setting and not any(run.slim for run in experiment.runs.values())
            if len(experiment.draws) > 1 and experiment.algorithm in ALGORITHMS and can_replay:
                rows.append([f"`{pack.stem}`", experiment.algorithm, *replayed(experiment)])
    print(tabulate(rows, ["Pack", "Algorithm", "Fewer steps", "Change in Avg"], "github", disable_numparse=True))


if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[1] not in ("time", "replay"):
        sys.exit(__doc__)
    {"time": time_a_cell, "replay": replay}[sys.argv[1]](*sys.argv[2:])
