"""Whether a sweep will work on this machine."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch

from domainbed_drm.core.processes import StopRequest
from domainbed_drm.core.spec.run_spec import RunSpec
from domainbed_drm.core.store.files import make_folder
from domainbed_drm.core.store.locks import check_locking, claim
from domainbed_drm.core.store.records import read_records
from domainbed_drm.runtime.device import wait_for
from domainbed_drm.runtime.gpu import require_gpu
from domainbed_drm.testing.verdicts import require, verdicts_of
from domainbed_drm.training.batches.array_cache import CachedArray
from domainbed_drm.training.run import Run

SECONDS_TIMED = 2.0
_SMALL = RunSpec(dataset="Debug28", algorithm="DRM", hparams={"batch_size": 8}, steps=5, checkpoint_freq=2)
_TRY_LOCK = "import fcntl, sys; fcntl.flock(open(sys.argv[1]), fcntl.LOCK_EX | fcntl.LOCK_NB)"
Findings = list[tuple[str, str]]  # each check's title, and what is wrong, or nothing


def check_device(device: str) -> Findings:
    """It ends at the first failure. The last title gives the speed."""
    checks: dict[str, Callable[[], None]] = {}
    if device == "cuda":
        checks["runs a kernel"] = require_gpu
        checks["trains the CNN as the CPU does"] = _check_agreement
    checks["stops and resumes"] = partial(_check_resuming, device)
    findings = []
    for title, problem in verdicts_of(checks):
        findings.append((title, problem))
        if problem:
            return findings
    name = f" on {torch.cuda.get_device_name()}" if device == "cuda" else ""
    return [*findings, (f"{_steps_a_second(device):.3g} steps a second{name} (ERM, the MNIST CNN, 2 × 64 images)", "")]


def check_folders(output_dir: Path, cache_dir: Path) -> Findings:
    checks: dict[str, Callable[[], None]] = {
        "locks work in the output folder": partial(_check_locks, output_dir, "output folder"),
        "locks work in the cache folder": partial(_check_locks, cache_dir, "cache folder"),
        "the cache gives back what was written": partial(_check_cache, cache_dir),
    }
    return list(verdicts_of(checks))


def _losses(device: str, pauses: tuple[int | None, ...] = (None,)) -> list[float]:
    with tempfile.TemporaryDirectory() as folder:
        for pause_at in pauses:
            with Run(replace(_SMALL, device=device, output_dir=folder, pause_at=pause_at)) as run:
                run.train(StopRequest())
        require(len(pauses) == 1 or "Resuming" in run.folder.out_log.read_text(), "it started again instead")
        return [record["loss"] for record in read_records(run.folder.results)]


def _check_agreement() -> None:
    ours, on_cpu = _losses("cuda"), _losses("cpu")
    # cuDNN's convolutions may round as TF32 does.
    require(np.allclose(ours, on_cpu, rtol=0.05), f"its losses are {ours}, and the CPU's {on_cpu}")


def _check_resuming(device: str) -> None:
    unbroken, resumed = _losses(device), _losses(device, (2, None))
    require(
        np.allclose(resumed, unbroken, rtol=1e-3), f"the losses are {resumed} after a resume, and {unbroken} without"
    )


def _steps_a_second(device: str) -> float:
    with Run(RunSpec(dataset="ColoredDigits", device=device)) as run:
        batches = run.batches(range(10**9))
        run.learner.step(*next(batches))  # the first step warms up
        wait_for(run.device)
        start = time.perf_counter()
        while run.learner.steps_done < 2 or time.perf_counter() - start < SECONDS_TIMED:
            run.learner.step(*next(batches))
        wait_for(run.device)
        return (run.learner.steps_done - 1) / (time.perf_counter() - start)


def _check_locks(folder: Path, kind: str) -> None:
    make_folder(folder, kind)
    check_locking(folder)
    with tempfile.TemporaryDirectory(dir=folder, prefix=".check") as scratch, claim(lock := Path(scratch, "lock")):
        other = subprocess.run([sys.executable, "-c", _TRY_LOCK, lock], capture_output=True, text=True)
    require("BlockingIOError" in other.stderr, "a second process could take a lock that we held")


def _check_cache(folder: Path) -> None:
    values = np.arange(2**18, dtype=np.float32).reshape(-1, 512)
    with tempfile.TemporaryDirectory(dir=folder, prefix=".check") as scratch:
        cached = CachedArray(Path(scratch), "check", values.shape, np.float32)
        cached.get(lambda: [values])
        require(np.array_equal(cached.get(lambda: [-values]), values), "a cached array changed, or wasn't kept")
