"""What `launch` decides before any job runs."""

import json
import os
import pty
import shlex
import sys
from pathlib import Path

import pytest

from domainbed_drm.cli.sweep import read_options
from domainbed_drm.core.spec.identity import run_id
from domainbed_drm.sweep.planning.jobs import make_jobs
from helpers import MLP, ROOT, TINY, make_images, records, run_folders


def jobs(*words):
    return make_jobs(read_options("launch", None, ["--output_dir", "out", *map(str, words)]))


def ids(*words):
    return {job.id for job in jobs("--n_hparams", 2, "--n_trials", 1, *words)}


def test_the_grid_and_its_seeds_are_domainbeds(shared):
    cases = json.loads((shared / "reference/domainbed_values.json").read_text())["run_seeds"]
    grid = jobs("--datasets", "ColoredMNIST", "--algorithms", "IRM", "--n_hparams", 2, "--n_trials", 2)
    assert {(job.test_envs, job.hparams_seed, job.trial_seed, job.seed) for job in grid} == {
        (tuple(case["test_envs"]), case["hparams_seed"], case["trial_seed"], case["seed"]) for case in cases
    }
    assert len(grid) == 24 and all(job.id == run_id(job.spec.args()) for job in grid)


def test_which_domains_are_held_out():
    def held_out(dataset, *words):
        return [
            job.test_envs
            for job in jobs("--datasets", dataset, "--algorithms", "ERM", "--n_hparams", 1, "--n_trials", 1, *words)
        ]

    make_images("two")
    assert len(held_out("PACS")) == 10
    assert held_out("PACS", "--single_test_envs") == [(0,), (1,), (2,), (3,)]
    assert held_out("PACS", "--single_source") == [(1, 2, 3), (0, 2, 3), (0, 1, 3), (0, 1, 2)]
    assert held_out("folder:two") == [(0,), (1,)]


def test_a_job_id_never_changes():
    (job, *_) = jobs("--datasets", "ColoredMNIST", "--algorithms", "DRM", "--hparams", MLP)
    assert job.id == "209539bd9a52c64de2f42e30e3851bde"


def test_an_id_depends_only_on_what_affects_the_result():
    usual = ids("--hparams", '{"lr": 1, "backbone": "mlp"}')
    same = ["--hparams", '{"backbone":"mlp", "lr": 1.0, "drm_gamma": Infinity, "optimizer": "adam"}']
    same += ["--data_dir", "x/", "--output-dir", "y", "--workers", 3, "--steps", 5001, "--eval", "all"]
    assert ids(*same, "--algorithms", "DRM", "CORAL", "IRM", "ERM", "ERM", "--save_interval", 1) == usual
    for change in (
        ["--steps", 9],
        ["--checkpoint_freq", 9],
        ["--holdout_fraction", 0.3],
        ["--hparams", MLP],
        ["--precision", "tf32"],
        ["--compile"],
        ["--hooks", "sma"],
        ["--adapters", "t3a"],
        ["--hparams", '{"optimizer": "sgd"}'],
    ):
        assert len(ids(*change) - ids()) == 48
    assert ids("--n_hparams", 3, "--n_trials", 2) > ids() > ids("--n_hparams_from", 1)


def test_a_hyperparameter_reaches_only_the_algorithms_that_declare_it():
    assert ids("--hparams", '{"irm_lambda": 5}') & ids() == ids("--algorithms", "ERM", "CORAL", "DRM")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_flags_override_a_recipe(encoding):
    text = '# café\r\nalgorithms = "DRM"\r\nn-trials = 7\r\nsteps = 1e3\r\n'
    text += "single_test_envs = true\r\nslurm_time = 04:00:00\r\n"
    Path("r.toml").write_bytes(
        (text + "[hparams]\r\ndrm_gamma = inf\r\nlr = 0.5\r\nbackbone = 'mlp'\r\n").encode(encoding)
    )
    flags = ["--algorithms", "DRM", "--steps", 1000, "--hparams", '{"lr": 0.25, "backbone": "mlp"}']
    assert ids("--recipe", "r.toml", "--hparams", '{"lr": 0.25}') == ids(*flags, "--single_test_envs")
    assert ids("--recipe", "r.toml", "--hparams", '{"lr": 0.25}', "--no_single_test_envs") == ids(*flags)


def test_the_packaged_quickstart_is_the_one_in_the_checkout():
    assert ids("--recipe", "quickstart") == ids("--recipe", ROOT / "sweep/quickstart.toml") != set()


@pytest.mark.parametrize("launcher", ["multi_gpu", "slurm"])
def test_a_dry_run_needs_nothing_and_changes_nothing(cli, monkeypatch, launcher):
    monkeypatch.setenv("PATH", "")
    flags = ["--datasets", "PACS", "folder:later", "--command_launcher", launcher, "--output_dir", "out", "--dry_run"]
    result = cli("sweep", "launch", *flags)
    assert len(result.out.splitlines()) == 4 * 10 * 20 * 3
    assert result.err.count("warning: ") == 3
    assert not list(Path().iterdir())


def test_without_sbatch_nothing_runs(refused, monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert "needs sbatch" in refused("sweep", "launch", *TINY, "--command_launcher", "slurm")
    assert not Path("out").exists()


@pytest.mark.parametrize(("answer", "commands"), [("y", 12), ("", 0)])
def test_it_asks_first(cli, monkeypatch, answer, commands):
    ours, theirs = pty.openpty()
    os.write(ours, f"{answer}\n".encode())
    with open(theirs) as terminal:
        monkeypatch.setattr(sys, "stdin", terminal)
        result = cli("sweep", "launch", *TINY, "--no_skip_confirmation", "--command_launcher", "dummy")
    os.close(ours)
    assert "About to run 12 jobs" in result.err
    assert (len(result.out.splitlines()), Path("out").exists()) == (commands, bool(commands))


def test_the_dummy_launchers_commands_do_the_jobs(cli):
    flags = [
        "sweep",
        "launch",
        *TINY,
        "--algorithms",
        "ERM",
        "--command_launcher",
        "dummy",
        "--output_dir",
        "it's $x; y",
    ]
    announced = cli(*flags)
    for line in announced.out.splitlines():
        assert shlex.split(line)[1:3] == ["-m", "domainbed_drm.train"]
        cli("train", *shlex.split(line)[3:])
    assert [len(records(folder)) for folder in run_folders("it's $x; y")] == [2] * 3
    size = sum(path.stat().st_size for path in Path().glob("*/*/model*.pkl")) / 1e6
    assert f"about {size:.1f} MB of disk" in announced.err
    assert "disk" not in cli(*flags, "--n_trials", 2, "--skip_model_save").err

    again = cli(*flags, "--eval", "all")
    assert "3 finished runs used a narrower --eval" in again.err
    assert "Dataset: Debug28" in again.out
