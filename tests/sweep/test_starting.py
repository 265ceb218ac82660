"""Where jobs start: in workers from the fork server, or inline."""

import json
import os
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch

from domainbed_drm import register_algorithm, register_launcher
from domainbed_drm.algorithms import ERM
from domainbed_drm.cli.main import main
from domainbed_drm.sweep import JobEnd, Launcher
from domainbed_drm.sweep.launchers.multi_gpu import on_each_gpu
from helpers import (
    INLINE,
    PROBES,
    ROOT,
    TINY,
    children,
    finish,
    is_alive,
    outcome,
    run_folders,
    spawn,
    status_counts,
    traces,
    wait_until,
)

LAUNCH = ["sweep", "launch", *TINY, "--plugin", PROBES, "--workers", 1]
LOOKS_AROUND = """
import json, multiprocessing, os, pathlib, signal, sys, threadpoolctl, torch
from domainbed_drm import register_algorithm
from domainbed_drm.algorithms import ERM

@register_algorithm
class LooksAround(ERM):
    def update(self, *batches):
        print("a line of the job")
        seen = {name: os.environ.get(name) for name in ("COLOUR", "PYTHONSAFEPATH")}
        seen |= {"path": sys.path, "blocked": list(signal.pthread_sigmask(signal.SIG_BLOCK, []))}
        seen |= {"threads": max(library["num_threads"] for library in threadpoolctl.threadpool_info())}
        seen |= {"start_method": multiprocessing.get_start_method()}
        pathlib.Path("seen.json").write_text(json.dumps(seen))
        return super().update(*batches)
"""


def test_a_worker_has_the_launchers_present_surroundings(cli, monkeypatch):
    Path("looks.py").write_text(LOOKS_AROUND)
    flags = [*LAUNCH, "--plugin", Path("looks.py").absolute(), "--algorithms", "LooksAround", "--test_envs", 0]
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    for colour in ("red", "blue"):
        os.mkdir(colour)
        monkeypatch.chdir(colour)
        monkeypatch.setenv("COLOUR", colour)
        sys.path.append(os.getcwd())
        assert "a line of the job" not in cli(*flags).out
        seen = json.loads(Path("seen.json").read_text())
        assert seen["COLOUR"] == colour and os.getcwd() in seen["path"]
        assert seen["threads"] == 1 and seen["blocked"] == [] and seen["PYTHONSAFEPATH"] is None
        assert seen["start_method"] == "fork" or sys.version_info >= (3, 14) or sys.platform != "linux"
        assert (run_folders()[0] / "out.txt").read_text().count("a line of the job") == 2


SCRIPT = """
import multiprocessing, os, sys
sys.path.insert(0, sys.argv[1])
import domainbed_drm as dg

print("the script runs", flush=True)
before = dict(os.environ)
options = dict(datasets=["Debug28"], algorithms=["ERM"], n_hparams=1, n_trials=1, steps=1, single_test_envs=True)
multiprocessing.current_process().daemon = True  # as in a multiprocessing.Pool
dg.run_sweep(output_dir="out", hparams={"backbone": "mlp"}, **options)
assert all(os.environ.get(name) == before.get(name) for name in ("PYTHONPATH", "PYTHONSAFEPATH", "PYTHONUNBUFFERED"))
assert sys.modules["__main__"].options is options
"""


def test_a_script_without_a_guard_runs_once_and_keeps_its_settings(cli):
    Path("scripts").mkdir()
    Path("scripts/mine.py").write_text(SCRIPT)
    Path("random.py").write_text("raise SystemExit('a file in the working folder was imported')")
    (temporary := Path("t" * 100).absolute()).mkdir()
    environment = os.environ | {"TMPDIR": str(temporary), "PYTHONPATH": ""}
    ended = subprocess.run([sys.executable, "scripts/mine.py", ROOT], env=environment, capture_output=True, text=True)
    assert ended.returncode == 0 and ended.stdout.count("the script runs") == 1, ended.stderr
    assert status_counts(cli) == {"done": 3}


def test_the_server_neither_starts_cuda_nor_computes():
    """A CPU build can't show the harm, so this watches for the calls that would do it."""
    watch = """if True:
        import torch
        from torch.utils._python_dispatch import TorchDispatchMode
        calls = []
        class Watch(TorchDispatchMode):
            def __torch_dispatch__(self, function, types, args=(), kwargs=None):
                result = function(*args, **(kwargs or {}))
                if isinstance(result, torch.Tensor) and result.numel() > 100:
                    calls.append(function)
                return result
            @classmethod
            def _should_skip_dynamo(cls):
                return False
        torch.cuda._lazy_init = lambda: calls.append("CUDA")
        with Watch():
            import domainbed_drm.sweep.launchers.pool.preload as preload, sys
        assert not calls and all(name in sys.modules for name in preload._FOR_EVERY_JOB), calls
        assert not {"pandas", "sklearn", "torchvision", "huggingface_hub"} & sys.modules.keys()
    """
    subprocess.run([sys.executable, "-c", watch], check=True)


def test_jobs_save_when_a_signal_reaches_every_process(cli):
    flags = [*LAUNCH, "--algorithms", "Waits", "--steps", 400]
    heed_hangups = partial(signal.signal, signal.SIGHUP, signal.SIG_DFL)  # the tests may run under nohup
    launcher = spawn("domainbed_drm", *flags, start_new_session=True, preexec_fn=heed_hangups)
    wait_until(lambda: traces(event="step"))
    helpers = children(launcher.pid)
    os.killpg(launcher.pid, signal.SIGHUP)
    assert "Run the same command again" in finish(launcher, expect=1).err
    assert status_counts(cli) == {"interrupted": 1, "not_launched": 2} and list(Path("out").glob("*/checkpoint.pt"))
    wait_until(lambda: not any(map(is_alive, helpers)))


def test_inline_gives_the_records_of_a_worker_and_goes_on_after_a_failure(cli):
    flags = [*LAUNCH, "--algorithms", "Raises", "Probe", "Mixup", "--test_envs", 0]
    stream = torch.get_rng_state()
    assert "| ValueError: bad luck" in cli(*flags, *INLINE, expect=1).err
    assert status_counts(cli) == {"done": 2, "failed": 1} and {trace["pid"] for trace in traces()} == {os.getpid()}
    assert torch.equal(stream, torch.get_rng_state())
    Path("mended").touch()
    assert cli(*flags, *INLINE).out == cli(*flags, "--output_dir", "pooled").out
    assert all(outcome(folder) == outcome(Path("pooled", folder.name)) for folder in run_folders())


@pytest.mark.parametrize("more", [[], ["--halving", "--n_hparams", 2, "--checkpoint_freq", 1]])
def test_ctrl_c_saves_an_inline_job_and_starts_no_other(cli, more):
    @register_algorithm
    class Interrupts(ERM):
        def update(self, *batches):
            signal.raise_signal(signal.SIGINT)
            return super().update(*batches)

    result = cli(*LAUNCH, *INLINE, "--algorithms", "Interrupts", "--steps", 17, *more, expect=1)
    assert "Run the same command again" in result.err
    (folder,) = run_folders()
    assert (folder / "checkpoint.pt").exists()


def test_a_breakpoint_stops_in_an_inline_job(cli):
    Path("looks.py").write_text(LOOKS_AROUND.replace('print("a line of the job")', "breakpoint()"))
    flags = [*LAUNCH, *INLINE, "--plugin", "looks.py", "--algorithms", "LooksAround"]
    Path("typed").write_text("p type(self).__name__ * 2\nquit\ny\n")
    with open("typed") as typed:
        assert "LooksAroundLooksAround" in finish(spawn("domainbed_drm", *flags, stdin=typed), expect=1).out
    assert status_counts(cli) == {"interrupted": 1, "not_launched": 2}


def test_a_launcher_that_runs_commands_halves_and_evaluates_as_inline_does(cli):
    @register_launcher("by_command")
    class ByCommand(Launcher):
        def run(self, jobs):
            for job in jobs:
                _, _, module, *words = job.command
                yield JobEnd(job, "it failed" * main([*module.split(".")[1:], *words]))

    flags = ["--algorithms", "ERM", "--test_envs", 0, "--n_hparams", 2, "--steps", 5, "--checkpoint_freq", 1]
    tables = []
    for launcher in ("by_command", "inline"):
        where = ["--command_launcher", launcher, "--output_dir", launcher]
        cli("sweep", "launch", *TINY, *flags, "--shared_start", "--halving", *where)
        assert len(list(Path(launcher).glob("*/stopped"))) == 1
        cli("sweep", "launch", *TINY, *flags, "--shared_start", *where)
        cli("sweep", "evaluate", "--adapters", "t3a", "--hparams", '{"t3a_supports": 1}', "--ensembles", "diwa", *where)
        tables.append(cli("collect_results", "--input_dir", launcher, "--metric", "nll").out)
    assert tables[0] == tables[1] and "ERM+t3a" in tables[0] and "ERM+diwa" in tables[0]


def test_each_gpu_is_asked_in_a_process_that_sees_only_it():
    answers = on_each_gpu(partial(os.getenv, "CUDA_VISIBLE_DEVICES"), ["3", "GPU-abc"])
    assert [answer.value for answer in answers] == ["3", "GPU-abc"]
    assert [answer.error for answer in on_each_gpu(partial(os._exit, 3), ["0"])] == ["the worker exited with status 3"]


def test_a_launch_outlives_its_fork_server(cli):
    (server,) = on_each_gpu(os.getppid, ["0"])
    os.kill(server.value, signal.SIGKILL)
    wait_until(lambda: not is_alive(server.value))
    cli(*LAUNCH, "--algorithms", "ERM", "--retries", 0)
    assert status_counts(cli) == {"done": 3}


def test_a_launcher_needs_the_base_class(refused):
    register_launcher("bare")(type("Bare", (), {"check": print, "run": print}))
    assert "must be a subclass of domainbed_drm.sweep.Launcher" in refused(*LAUNCH, "--command_launcher", "bare")
