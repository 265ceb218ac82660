import os
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest

from domainbed_drm.cli.sweep import read_options
from domainbed_drm.sweep.launchers.pool.scheduler import Pool
from domainbed_drm.sweep.launchers.slurm.sbatch import further_options, parameters, submitting_environment
from domainbed_drm.sweep.launchers.slurm.task import SlurmTask
from helpers import INLINE, PROBES, TINY, outcome, records, run_folders, status_counts, traces, train, wait_until
from slurm_cluster import slurm_cluster

pytestmark = pytest.mark.slurm
LAUNCH = ["sweep", "launch", *TINY, "--plugin", PROBES, "--command_launcher", "slurm", "--device", "cpu"]


@pytest.fixture(scope="module")
def cluster():
    with slurm_cluster() as variables:
        yield variables


@pytest.fixture
def slurm(cluster, monkeypatch):
    for name, value in cluster.items():
        monkeypatch.setenv(name, value)
    return lambda *words: subprocess.run(words, capture_output=True, text=True, check=True).stdout


@pytest.mark.parametrize(
    ("text", "minutes"), [("90", 90), ("10:01", 11), ("4:00:00", 240), ("1-2", 1560), ("1-0:30", 1470)]
)
def test_time_limits_are_read_as_sbatch_reads_them(text, minutes):
    flags = ["--output_dir", "out", "--command_launcher", "slurm", "--slurm_time", text]
    assert read_options("launch", None, flags).slurm_time == minutes


@pytest.mark.slow
def test_a_sweep_to_its_table_in_split_arrays_on_both_gpus(cli, slurm, monkeypatch):
    # As in an allocation, and with a user's defaults for sbatch. Only the account must reach the tasks.
    inherited = {
        "SLURM_JOB_ID": "99",
        "SLURM_CPU_BIND": "mask_cpu:0xZZ",
        "SLURM_MEM_PER_CPU": "1",
        "SLURM_MEM_PER_NODE": "1",
    }
    for name, value in (
        inherited | {"SBATCH_JOB_NAME": "mine", "SBATCH_TIMELIMIT": "99", "SBATCH_ACCOUNT": "lab"}
    ).items():
        monkeypatch.setenv(name, value)
    flags = ["--slurm_runs_per_task", 2, "--slurm_max_parallel", 2, "--slurm_time", 7, "--slurm_partition", "main"]
    flags += [
        "--slurm_cpus",
        1,
        "--slurm_option",
        "gres-flags=disable-binding",
        "--slurm_option",
        "comment=a b; $c",
        "--output_dir",
        "my out",
    ]
    result = cli(*LAUNCH, "--algorithms", "Probe", "DRM", *flags, "--wait")
    assert "Submitted 6 jobs in 3 Slurm tasks" in result.err
    assert "DRM (pem-batch)" in result.out
    assert {trace["gpu"] for trace in traces()} == {"0", "1"}

    tasks = slurm("squeue", "-h", "-r", "-t", "all", "-o", "%F|%l|%a|%k").splitlines()
    assert {task.partition("|")[2] for task in tasks} == {"7:00|lab|a b; $c"}
    assert (len(tasks), len({task.partition("|")[0] for task in tasks})) == (3, 2)
    assert (
        sum(
            "--dependency=afterany:" in script.read_text()
            for script in Path("my out").glob(".sweep/slurm/*_submission.sh")
        )
        == 1
    )

    evaluate = ["sweep", "evaluate", "--output_dir", "my out", "--adapters", "t3a", "--algorithms", "DRM"]
    result = cli(*evaluate, "--command_launcher", "slurm", "--slurm_runs_per_task", 9, "--device", "cpu", "--wait")
    assert "in 1 Slurm task" in result.err and "DRM+t3a *" in result.out


@pytest.mark.slow
def test_a_requeue_and_a_cancel_lose_nothing(cli, slurm):
    foreign = slurm("sbatch", "--parsable", "--hold", "--wrap", "true").strip()
    flags = [*LAUNCH, "--algorithms", "Waits", "--steps", 300, "--slurm_max_parallel", 1]
    assert "Submitted 3 jobs" in cli(*flags).err
    assert "Submitted 0 jobs in 0 Slurm tasks; 3 were queued or running" in cli(*flags).err
    wait_until(lambda: traces(event="step"))
    assert status_counts(cli) == {"running": 1, "queued": 2}

    # The warning that Slurm sends near the time limit.
    running = slurm("squeue", "-h", "-r", "-t", "running", "-o", "%i").strip()
    slurm("scancel", "--signal=USR2", running)
    wait_until(lambda: "Restarts=1" in slurm("scontrol", "show", "job", running))
    assert len(list(Path("out").glob("*/checkpoint.pt"))) == 1
    wait_until(lambda: len({trace["pid"] for trace in traces(event="step")}) == 2)

    # A preemption's grace time begins with this. A task that ended now wouldn't be requeued.
    running = slurm("squeue", "-h", "-r", "-t", "running", "-o", "%i").strip()
    slurm("scancel", "--signal=TERM", running)
    wait_until(lambda: any("Saved, and waiting" in log.read_text() for log in Path("out").glob(".sweep/slurm/*.out")))
    assert slurm("squeue", "-h", "-r", "-t", "running", "-o", "%i").strip() == running
    assert status_counts(cli) == {"queued": 3}

    assert "Cancelled 3 Slurm tasks" in cli("sweep", "cancel", "--output_dir", "out").err
    assert slurm("squeue", "-h", "-o", "%i").split() == [foreign]
    assert set(status_counts(cli)) == {"interrupted", "not_launched"}

    Path("go").touch()
    cli(*flags, "--slurm_runs_per_task", 3, "--wait")
    assert len(traces(event="step")) == 3 * 300
    for folder in run_folders():
        args = records(folder)[0]["args"]
        train(folder.name, steps=300, checkpoint_freq=100, seed=args["seed"], test_envs=tuple(args["test_envs"]))
        assert outcome(folder) == outcome(folder.name)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--slurm_partition", "nowhere"], "partition"),
        (["--slurm_option", "array=1-2"], "which the launcher sets"),
        (["--slurm_option", "comment=x\ntouch y"], "on one line"),
        (["--output_dir", "100%j"], "misread"),
    ],
)
def test_refusals(refused, slurm, words, cause):
    assert cause in refused(*LAUNCH, *words)
    assert not run_folders()


@pytest.mark.parametrize(
    ("given", "gres"),
    [
        ("gres=lscratch:10", "lscratch:10,gpu:1"),
        ("gres-flags=enforce-binding", "gpu:1"),
        ("gres=tmp:1,gpu:a100:2", "tmp:1,gpu:a100:2"),
        ("gpus-per-node=2", None),
    ],
)
def test_the_request_for_gpus_joins_the_users_resources(given, gres):
    options = read_options(
        "launch", None, ["--output_dir", "out", "--command_launcher", "slurm", "--slurm_option", given]
    )
    assert further_options(options).get("gres") == gres


@pytest.mark.parametrize(
    ("variable", "flags", "gres"),
    [
        ("SBATCH_GRES=tmp:1,gpu:a100:4", [], "tmp:1,gpu:a100:1"),
        ("SBATCH_GRES=gpu:4", ["--slurm_gpus", "0"], None),
        ("SBATCH_GPUS_PER_NODE=1", ["--slurm_gpus", "2"], "gpu:2"),
        ("SBATCH_MEM_PER_NODE=1G", ["--slurm_option", "mem-per-cpu=4G"], "gpu:1"),
    ],
)
def test_the_environment_overrides_no_request(monkeypatch, variable, flags, gres):
    name, value = variable.split("=")
    monkeypatch.setenv(name, value)
    given = parameters(
        read_options("launch", None, ["--output_dir", "o", "--command_launcher", "slurm", *flags]), "", 1, []
    )
    assert given["slurm_additional_parameters"].get("gres") == gres
    with submitting_environment(given):
        assert name not in os.environ


@pytest.mark.slow
def test_a_task_whose_gpu_doesnt_work_fails(cli, slurm):
    flags = ["--algorithms", "Probe", "--test_envs", 0, "--device", "auto", "--retries", 0, "--wait"]
    assert "pytorch.org" in cli(*LAUNCH, *flags, expect=1).err and not traces()


@pytest.mark.slow
def test_halving_under_a_limit_on_queued_jobs(cli, slurm):
    flags = [*LAUNCH, "--algorithms", "ERM", "--n_hparams", 4, "--steps", 9, "--checkpoint_freq", 1, "--halving"]
    flags += ["--n_trials", 2, "--test_envs", 0, "--slurm_option", "comment=one at a time"]
    result = cli(*flags)
    assert "Submitted 4 jobs in 1 Slurm task" in result.err and "left out 4 jobs" in result.err
    assert len(list(Path("out").glob(".sweep/slurm/drm-*"))) == len(list(Path("out").glob(".sweep/slurm/*.pkl"))) == 1
    assert "(ERM: 6 of 8)" in cli(*flags, "--wait").out and status_counts(cli) == {"done": 2, "stopped": 6}
    cli(*flags, *INLINE, "--output_dir", "local")
    assert all(outcome(folder) == outcome(f"local/{folder.name}") for folder in run_folders())


def test_a_draw_that_waits_for_a_failed_one_hasnt_failed(cli, slurm):
    flags = ["--algorithms", "RaisesOnDefaults", "--n_hparams", 2, "--steps", 3, "--checkpoint_freq", 1, "--halving"]
    cli(*LAUNCH, *flags, "--test_envs", 0, "--retries", 0, "--wait", expect=1)
    assert status_counts(cli) == {"failed": 1, "interrupted": 1}


def test_a_task_gives_up_on_a_slow_worker_well_before_its_limit(monkeypatch):
    waits = []
    monkeypatch.setattr(Pool, "_busy", lambda _: [SimpleNamespace(ticket=True, has_had_its_time=waits.append)])
    monkeypatch.setattr(Pool, "run", lambda pool, *_: pool._enforce_limits())
    for minutes in ("3", "240"):
        flags = ["--output_dir", "out", "--command_launcher", "slurm", "--slurm_gpus", "0", "--slurm_time", minutes]
        SlurmTask([], read_options("launch", None, flags))()
    assert waits == [36, 54]  # of warnings that come 60 and 90 s before it
