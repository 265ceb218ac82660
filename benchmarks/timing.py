"""Runs either program as its users would, and times it from outside."""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

OURS, THEIRS = "ours", "DomainBed"

# Keeps DomainBed off the network: wilds's version check, and the download of weights that timing doesn't need.
_OFFLINE = """
import os, sys
sys.modules["outdated"] = None
if os.environ.get("RANDOM_RESNET"):
    import torchvision.models as models
    for name in ("resnet18", "resnet50"):
        setattr(models, name, lambda *args, build=getattr(models, name), **options: build())
"""


@dataclass
class Timed:
    seconds: float
    megabytes: float  # the peak resident memory of its largest process
    output: str
    line_times: list[float] = field(default_factory=list)


def has_clone() -> bool:
    clone = os.environ.get("DOMAINBED_DIR")
    if clone and not Path(clone, "domainbed/scripts/train.py").is_file():
        sys.exit(f"error: DOMAINBED_DIR ({clone}) is not the top folder of a DomainBed clone")
    return bool(clone)


def module(side: str, script: str) -> list[str]:
    return ["-m", f"domainbed_drm.{script}" if side == OURS else f"domainbed.scripts.{script}"]


def timed(
    side: str, *words: object, watch: Path | None = None, prepare: Callable[[], None] | None = None, **variables: str
) -> Timed:
    """`python WORDS`. With `watch`, also the time at which each line of that file appeared."""
    with tempfile.TemporaryDirectory() as scratch:
        environment = os.environ | variables | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
        if side == THEIRS:
            Path(scratch, "sitecustomize.py").write_text(_OFFLINE)
            environment["PYTHONPATH"] = f"{scratch}:{os.path.abspath(os.environ['DOMAINBED_DIR'])}"
        out, err = Path(scratch, "out"), Path(scratch, "err")
        line_times: list[float] = []
        with out.open("w") as stdout, err.open("w") as stderr:
            command, start = [sys.executable, *map(str, words)], time.perf_counter()
            process = subprocess.Popen(command, env=environment, stdout=stdout, stderr=stderr, preexec_fn=prepare)
            while not (ended := os.wait4(process.pid, os.WNOHANG if watch else 0))[0]:
                time.sleep(0.01)
                lines = watch.read_bytes().count(b"\n") if watch and watch.exists() else 0
                line_times += [time.perf_counter() - start] * (lines - len(line_times))
            seconds = time.perf_counter() - start
        process.returncode = os.waitstatus_to_exitcode(ended[1])
        if process.returncode:
            sys.exit(f"error: {' '.join(command)} failed:\n{err.read_text()[-3000:]}")
        return Timed(seconds, ended[2].ru_maxrss / 1024, out.read_text(), line_times)


def timed_sweep(side: str, jobs: int, *flags: object, **variables: str) -> Timed:
    with tempfile.TemporaryDirectory() as output:
        launch = [*module(side, "sweep"), "launch", "--output_dir", output, "--skip_confirmation", "--single_test_envs"]
        result = timed(side, *launch, "--algorithms", "ERM", "--n_hparams", 1, *flags, **variables)
        if (done := len(list(Path(output).glob("*/done")))) != jobs:  # DomainBed's sweep doesn't notice failures
            sys.exit(f"error: {done} of {jobs} jobs finished ({side}):\n{result.output[-3000:]}")
        return result


def records_of(run: Path) -> list[dict]:
    return [json.loads(line) for line in (run / "results.jsonl").read_text().splitlines()]


def share_scored(record: dict) -> float:
    """Of all ColoredMNIST's images."""
    return sum((0.8 if "_in_" in key else 0.2) / 3 for key in record if re.fullmatch(r"env\d_\w+_acc", key))
