import json
import shutil
from pathlib import Path

import pytest

from domainbed_drm import register_algorithm, register_launcher
from domainbed_drm.algorithms import ERM
from domainbed_drm.sweep import Launcher
from domainbed_drm.sweep.planning.halving import Halving
from domainbed_drm.sweep.planning.jobs import make_jobs
from domainbed_drm.sweep.planning.rungs import halved, rung_steps
from domainbed_drm.sweep.settling import sweep_options
from helpers import INLINE, ROOT, finish, outcome, records, run_folders, spawn, status_counts, wait_until

SWEEP = {"datasets": "RotatedMoons", "plugin": str(ROOT / "datasets/rotated_moons.py"), "test_envs": 0, "n_trials": 1}
SWEEP |= {"n_hparams": 8, "steps": 17, "checkpoint_freq": 2, "output_dir": "out"}
LAUNCH = ["sweep", "launch", "--skip_confirmation", "--single_test_envs"]
LAUNCH += [word for name, value in SWEEP.items() for word in (f"--{name}", value)]


def last_steps(sweep="out"):
    return {folder.name: records(folder)[-1]["step"] for folder in run_folders(sweep)}


def test_the_rungs():
    assert rung_steps(5001, 100) == [600, 1300, 2500] and rung_steps(5001, 300) == [600, 1200, 2400]
    assert rung_steps(901, 300) == [300, 600] and rung_steps(101, 100) == []


def test_each_variant_keeps_the_better_half_of_its_own_contenders():
    best = {draw: {"": draw / 10, "mix": -abs(draw - 1), "tied": 0.5} for draw in range(5)}
    kept = halved({}, best, unproven=set())
    assert kept == {"": {2, 3, 4}, "mix": {0, 1, 2}, "tied": {2, 3, 4}}
    best[0][""] = 1.0  # it runs on for mix, and has no second chance under the other
    assert halved(kept, best, unproven={2}) == {"": {2, 3, 4}, "mix": {1, 2}, "tied": {2, 3, 4}}


def test_a_halved_sweep_from_its_table_to_the_full_sweep(cli, refused):
    flags = [*LAUNCH, *INLINE, "--algorithms", "ERM", "--hooks", "sma", "swad", "--hparams", '{"sma_start": 3}']
    cli(*flags, "--output_dir", "full")
    result = cli(*flags, "--halving", "--no_single_test_envs")
    full = {folder.name: outcome(folder) for folder in run_folders("full")}
    assert full.keys() == last_steps().keys() and sorted(last_steps().values())[:4] == [2] * 4
    for folder in run_folders():
        assert outcome(folder) == full[folder.name][: len(records(folder))]
    counts = status_counts(cli)
    assert counts.keys() == {"done", "stopped"} and counts["done"] <= 2
    assert f"(ERM: {counts['stopped']} of 8)" in result.out and "8 draws" in result.out and "oracle" not in result.out
    assert [line for line in result.err.splitlines() if "warning" in line and "holds out" not in line] == []
    assert "before they had a score for ERM+swad," in result.out
    assert "About to run" not in cli(*flags, "--halving").err
    assert (
        cli("sweep", "delete_incomplete", "--output_dir", "out").out
        == cli("sweep", "trim", "--output_dir", "out").out
        == ""
    )
    assert "needs every draw" in refused("sweep", "evaluate", "--output_dir", "out", "--ensembles", "eoa")

    def cells(*words):
        return cli("collect_results", "--format", "csv", "--input_dir", *words)

    halved_cells = cells("out", "--pack", "out.pack")
    assert {row["selection"] for row in halved_cells.rows} == {"training_domain"}
    assert "without --halving finishes them" in halved_cells.err and cells("out.pack").out == halved_cells.out
    assert cells("out", "--select_by", "nll").rows == []
    assert cells("out", "full").out == cells("full").out
    cli("fit", "--from_sweep", "out", "--output", "m.pkl")

    cli(*flags, "--command_launcher", "dummy")
    assert status_counts(cli) == counts

    @register_launcher("gives_up")
    class GivesUp(Launcher):
        def run(self, jobs):
            return ()

    cli(*flags, "--command_launcher", "gives_up", expect=1)
    assert "stopped" not in status_counts(cli) and cells("out").out == halved_cells.out

    cli(*flags)
    assert {folder.name: outcome(folder) for folder in run_folders()} == full
    assert cells("out") == cells("full") and not list(Path("out").glob("*/stopped"))


@pytest.mark.slow
def test_the_outcome_depends_on_no_launcher_order_or_kill(cli):
    flags = [*LAUNCH, "--algorithms", "DRM_Residual", "IRM", "--halving"]
    cli(*flags, *INLINE, "--output_dir", "calm")
    launcher = spawn("domainbed_drm", *flags, "--workers", 2)
    wait_until(lambda: any(Path("out").glob("*/stopped")))
    launcher.kill()
    finish(launcher, expect=-9)
    cli(*flags, "--workers", 1)
    assert last_steps() == last_steps("calm")
    assert all(outcome(folder) == outcome(f"calm/{folder.name}") for folder in run_folders())


def first_rung(validation, test, **options):
    """The draws that go on, from made-up records."""
    shutil.rmtree("out", ignore_errors=True)
    jobs = make_jobs(sweep_options(SWEEP | {"halving": True, "algorithms": "ERM", "n_hparams": 4} | options))
    for job in jobs:
        draw, job_sources = job.hparams_seed, job.spec.sources
        scores = {f"env{d}_out_acc": validation[draw] for d in job_sources} | {
            "env0_in_acc": test[draw],
            "env0_out_acc": test[draw],
        }
        job.folder.path.mkdir(parents=True)
        step = rung_steps(job.shared.steps, job.shared.checkpoint_freq)[0]
        job.folder.results.write_text(json.dumps(scores | {"args": {}, "step": step, "variants": {}}))
    return sorted(job.hparams_seed for job in Halving(jobs).first_jobs())


def test_no_held_out_score_decides():
    assert first_rung([0.4, 0.1, 0.3, 0.2], [0, 1, 0, 1]) == first_rung([0.4, 0.1, 0.3, 0.2], [1, 0, 1, 0]) == [0, 2]


@pytest.mark.parametrize(("raised_at", "survivors"), [(1, [0, 2]), (9, [0, 1, 2, 3]), (500, [0, 2])])
def test_a_draw_whose_penalty_is_still_to_come_goes_on(raised_at, survivors):
    options = {"algorithms": "VREx", "hparams": {"vrex_penalty_anneal_iters": raised_at}}
    assert first_rung([0.4, 0.1, 0.3, 0.2], [0] * 4, **options) == survivors


def test_a_failed_draw_holds_up_only_its_cell(cli, refused):
    @register_algorithm
    class Fails(ERM):
        def update(self, *given):
            assert self.hparams["lr"] != 1e-3
            return super().update(*given)

    flags = [*LAUNCH, "--algorithms", "Fails", "ERM", "--n_hparams", 2, "--halving"]
    assert "holds up the others" in cli(*flags, *INLINE, expect=1).err
    assert status_counts(cli) == {"done": 1, "stopped": 1, "failed": 1, "interrupted": 1}
    only_printing = [*LAUNCH, "--algorithms", "ERM", "--halving", "--command_launcher", "dummy", "--output_dir", "new"]
    assert cli(*only_printing).out.count("--pause_at 2 ") == 8
    assert "--checkpoint_freq" in refused(*only_printing, "--checkpoint_freq", 100)
