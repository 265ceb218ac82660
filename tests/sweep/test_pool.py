"""The pool, with real worker processes."""

import os
import signal
import threading
import time
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest

from domainbed_drm.core.spec.run_spec import RunSpec
from domainbed_drm.runtime.device import is_out_of_gpu_memory
from domainbed_drm.sweep.launchers.multi_gpu import visible_gpus
from domainbed_drm.sweep.launchers.pool import scheduler as pool
from domainbed_drm.sweep.launchers.pool import worker
from domainbed_drm.sweep.launchers.pool.messages import MemoryShare, Pulse
from helpers import (
    PROBES,
    TINY,
    finish,
    is_alive,
    outcome,
    records,
    run_folders,
    spawn,
    status,
    status_counts,
    traces,
    train,
    wait_until,
)

LAUNCH = ["sweep", "launch", *TINY, "--plugin", PROBES, "--workers", 1]


def test_a_warm_worker_gives_the_records_of_a_fresh_process(cli):
    result = cli(*LAUNCH, "--algorithms", "Litters", "Mixup", "DRM", "--no_single_test_envs")
    assert result.out.count("Dataset: Debug28") == 3
    assert len({trace["pid"] for trace in traces()}) == 1 and len(run_folders()) == 18
    for folder in run_folders():
        args = records(folder)[0]["args"]
        if args["algorithm"] != "Litters":
            options = {"algorithm": args["algorithm"], "seed": args["seed"], "test_envs": tuple(args["test_envs"])}
            train(folder.name, steps=2, **options)
            assert outcome(folder) == outcome(folder.name)

    before = {path: path.stat().st_mtime_ns for path in Path("out").glob("[!.]*/*")}
    again = cli(*LAUNCH, "--algorithms", "Litters", "Mixup", "DRM", "--no_single_test_envs", "--workers", 2)
    assert again.out == result.out
    assert {path: path.stat().st_mtime_ns for path in Path("out").glob("[!.]*/*")} == before


def test_a_worker_frees_each_model_before_the_next_job(cli):
    cli(*LAUNCH, "--algorithms", "Lingers", "--retries", 0)
    assert len({trace["pid"] for trace in traces()}) == 1 and status_counts(cli) == {"done": 3}


def test_failures_stop_no_other_job(cli):
    flags = [*LAUNCH, "--algorithms", "Raises", "KilledOnce", "CudaErrorOnce"]
    result = cli(*flags, expect=1)
    assert "6 done, 3 failed, 0 left" in result.err
    assert "| ValueError: bad luck" in result.err
    assert "killed by signal 9" in result.err
    assert "KilledOnce" in result.out
    assert set(Counter(trace["seed"] for trace in traces(algorithm="Raises")).values()) == {2}
    (error,) = traces(event="error")
    assert not [trace for trace in traces(pid=error["pid"]) if trace["time"] > error["time"]]

    assert status_counts(cli) == {"done": 6, "failed": 3}
    text = cli("sweep", "status", "--output_dir", "out").out
    assert "3 jobs failed: ValueError: bad luck" in text
    assert "Traceback" in Path(text.rpartition("log: ")[2].strip()).read_text()

    Path("out/notes").mkdir()
    assert len(cli("sweep", "delete_incomplete", *flags[2:], "--steps", 3).out.splitlines()) == 0
    assert "no terminal" in cli("sweep", "delete_incomplete", "--output_dir", "out", expect=2).err
    assert len(cli("sweep", "delete_incomplete", *flags[2:]).out.splitlines()) == 3
    assert status_counts(cli) == {"done": 6, "not_launched": 3}
    assert len(run_folders()) == 7


def test_it_stops_when_the_first_jobs_all_fail_alike(cli):
    result = cli(*LAUNCH, "--algorithms", "Raises", "--n_trials", 10, "--retries", 0, expect=1)
    assert "the first 5 jobs all failed in the same way" in result.err
    assert "bad luck" in result.err
    assert status_counts(cli) == {"failed": 5, "not_launched": 25}


@pytest.mark.parametrize(
    ("listed", "gpus"), [("2, 0,", ["2", "0"]), ("GPU-8a,MIG-1b", ["GPU-8a", "MIG-1b"]), ("1,-1,2", ["1"]), ("", [])]
)
def test_visible_gpus(monkeypatch, listed, gpus):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", listed)
    assert visible_gpus() == gpus


def test_a_free_gpu_takes_the_next_job_and_a_stop_saves(cli, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,GPU-abc")
    flags = [*LAUNCH[1:-2], "--command_launcher", "multi_gpu", "--device", "cpu", "--steps", 400]
    launcher = spawn("domainbed_drm.sweep", *flags, "--algorithms", "Waits", "Probe", "ERM")
    # While the first job crawls, the other GPU does two, and then takes the second that crawls.
    wait_until(lambda: len({trace["seed"] for trace in traces(algorithm="Waits", event="step")}) == 2)
    assert [(t["algorithm"], t["gpu"]) for t in traces(event="start") if t["gpu"] != "3"] == [
        ("Probe", "GPU-abc"),
        ("Waits", "GPU-abc"),
    ]
    assert status_counts(cli) == {"done": 2, "running": 2, "queued": 5}
    assert status(cli)["seconds_left"] > 0
    assert cli("sweep", "delete_incomplete", "--output_dir", "out", "--skip_confirmation").out == ""

    launcher.send_signal(signal.SIGTERM)
    assert "Run the same command again" in finish(launcher, expect=1).err
    assert status_counts(cli) == {"done": 2, "interrupted": 2, "not_launched": 5}
    assert len(list(Path("out").glob("*/checkpoint.pt"))) == 2


def test_a_job_that_runs_out_of_memory_while_sharing_is_retried_alone(cli, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    flags = ["--command_launcher", "multi_gpu", "--jobs_per_gpu", 2, "--retries", 0, "--device", "cpu"]
    assert "will be tried alone" in cli(*LAUNCH[:-2], *flags, "--algorithms", "OutOfMemoryOnce").err
    (error,) = traces(event="error")
    retry = [trace["time"] for trace in traces(seed=error["seed"]) if trace["time"] > error["time"]]
    others = [trace for trace in traces() if trace["seed"] != error["seed"]]
    assert {trace["gpu"] for trace in traces()} == {"0"} and len({trace["seed"] for trace in others}) == 2
    for seed in {trace["seed"] for trace in others}:
        times = [trace["time"] for trace in others if trace["seed"] == seed]
        assert max(times) < min(retry) or min(times) > max(retry)


@pytest.mark.parametrize(("share", "processes"), [(0.4, 2), (0.6, 1)])
def test_auto_packs_jobs_by_measured_memory(cli, monkeypatch, share, processes):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    monkeypatch.setattr("domainbed_drm.sweep.launchers.pool.launcher.usable_cores", lambda: 3)
    Path("share").write_text(str(share))
    flags = ["--command_launcher", "multi_gpu", "--jobs_per_gpu", "auto", "--device", "cpu", "--steps", 5]
    assert "up to 3 at a time" in cli(*LAUNCH[:-2], *flags, "--algorithms", "Hungry").err
    assert len({trace["pid"] for trace in traces()}) == processes


def test_a_listed_gpu_that_doesnt_work_stops_the_launch(refused, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "63")
    assert "GPU 63 doesn't work" in (message := refused(*LAUNCH, "--command_launcher", "multi_gpu"))
    assert "pytorch.org" in message and not Path("out").exists()


def test_memory_is_reported_only_once_a_method_has_taken_all_its_turns():
    sent = []
    spec = RunSpec(dataset="Debug28", hparams={"backbone": "mlp"}, steps=13, checkpoint_freq=4, output_dir=".")
    worker._work(spec, 1, SimpleNamespace(send=lambda message: sent.append((message, len(records("."))))))
    assert [count for message, count in sent if isinstance(message, MemoryShare)] == [3, 4]


def test_cudnn_9s_name_for_a_lack_of_memory():
    assert is_out_of_gpu_memory(RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"))
    assert not is_out_of_gpu_memory(RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR"))


@pytest.mark.slow
def test_two_launchers_share_a_folder():
    flags = [*LAUNCH[1:], "--algorithms", "Waits", "--steps", 200, "--n_trials", 2]
    launchers = [spawn("domainbed_drm.sweep", *flags) for _ in range(2)]
    wait_until(lambda: len({trace["pid"] for trace in traces()}) == 2)
    Path("go").touch()
    first, second = map(finish, launchers)
    assert first.out == second.out != ""
    assert list(Counter(trace["seed"] for trace in traces(event="step")).values()) == [200] * 6


def test_ctrl_c_saves_a_single_run_and_its_folder_is_claimed(cli, refused):
    flags = [
        "--algorithm",
        "Waits",
        "--plugin",
        PROBES,
        "--dataset",
        "Debug28",
        "--hparams",
        '{"backbone": "mlp"}',
        "--steps",
        50,
    ]
    process = spawn("domainbed_drm.train", *flags)
    wait_until(lambda: len(traces(event="step")) >= 2)
    assert "another process is working in train_output" in refused("train", *flags)
    process.send_signal(signal.SIGINT)
    assert "Run the same command again" in finish(process, expect=1).err
    Path("go").touch()
    cli("train", *flags)
    assert len(traces(event="step")) == 50


def test_a_single_source_sweep(cli):
    result = cli(*LAUNCH, "--algorithms", "DRM", "--no_single_test_envs", "--single_source")
    assert "single source (rows) × target (columns)" in result.out
    assert len(cli("collect_results", "--input_dir", "out", "--format", "csv").rows) == 2 * 3 * 3


def test_one_ctrl_c_ends_a_job_that_hangs(cli, monkeypatch):
    monkeypatch.setattr(pool, "SECONDS_TO_ANSWER", 0.5)
    monkeypatch.setattr(pool, "SECONDS_TO_SAVE", 10_000)
    threading.Thread(target=lambda: wait_until(traces_of_hanging) and os.kill(os.getpid(), signal.SIGINT)).start()
    assert "didn't stop, and was killed" in cli(*LAUNCH, "--algorithms", "Hangs", expect=1).err
    assert status_counts(cli) == {"interrupted": 1, "not_launched": 2} and not is_alive(traces()[0]["pid"])


def traces_of_hanging():
    return traces(event="hangs")


def test_a_job_past_its_timeout_fails_and_keeps_its_work(cli, monkeypatch):
    def start_the_clock_at_the_first_step(self):  # so that a slow import of torch doesn't count
        for slot in self._busy():
            slot.started = slot.started if traces(event="step") else time.monotonic()
        return enforce(self)

    enforce = pool.Pool._enforce_limits
    monkeypatch.setattr(pool.Pool, "_enforce_limits", start_the_clock_at_the_first_step)
    flags = ["--algorithms", "Waits", "--test_envs", 0, "--steps", 1000, "--retries", 0, "--job_timeout", 0.5]
    assert "longer than --job_timeout, 0.5 s" in cli(*LAUNCH, *flags, expect=1).err
    assert status_counts(cli) == {"failed": 1} and (run_folders()[0] / "checkpoint.pt").exists()


def test_a_job_that_was_slow_before_or_that_is_saving_gets_longer():
    def is_killed(seconds, *pulse):
        return pool._Slot(None, pulse=Pulse(*pulse), asked_to_stop=time.monotonic() - seconds).has_had_its_time(120)

    assert is_killed(8, 0, False) and not is_killed(8, 20, False) and is_killed(61, 20, False)
    assert not is_killed(100, 0, True) and is_killed(121, 0, True)
