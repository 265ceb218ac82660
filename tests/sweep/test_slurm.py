import subprocess
from pathlib import Path

import pytest

from domainbed_drm.cli.sweep import read_options
from helpers import PROBES, TINY, outcome, records, run_folders, status_counts, traces, train, wait_until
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


def test_a_sweep_to_its_table_in_split_arrays_on_both_gpus(cli, slurm):
    flags = ["--slurm_runs_per_task", 2, "--slurm_max_parallel", 2, "--slurm_time", 7, "--slurm_partition", "main"]
    flags += [
        "--slurm_cpus",
        1,
        "--slurm_account",
        "lab",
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
    result = cli(*evaluate, "--command_launcher", "slurm", "--slurm_runs_per_task", 9, "--wait")
    assert "in 1 Slurm task" in result.err and "DRM+t3a *" in result.out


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
