"""A pool's worker: a process that runs one job after another, and keeps torch and data loaded between them."""

import faulthandler
import gc
import logging
import os
import re
import signal
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from domainbed_drm.errors import describe, log
from domainbed_drm.locks import Busy
from domainbed_drm.plugins import load_plugins
from domainbed_drm.processes import StopRequest, die_with_parent
from domainbed_drm.run_folder import RunFolder
from domainbed_drm.spec import RunSpec
from domainbed_drm.warm import keep_warm

_OUT_OF_MEMORY = r"(CUDA|HIP).*out of memory|_ALLOC_FAILED|^OutOfMemoryError"
# After these, a process's device or heap can't be trusted.
_POISON = r"CUDA|HIP|CUBLAS|(?i:cudnn)|MemoryError|AcceleratorError|can't allocate memory"


class _Forward(logging.Handler):
    """Warnings go to the launcher, and to the run's err.txt."""

    def __init__(self, connection: Connection):
        super().__init__(logging.WARNING)
        self.connection = connection

    def emit(self, record: logging.LogRecord) -> None:
        label = getattr(record, "label", "warning")
        self.connection.send({"warning": record.getMessage(), "label": label})
        _write_stderr(f"{label}: {record.getMessage()}\n")


def _write_stderr(text: str) -> None:
    try:
        os.write(2, text.encode(errors="backslashreplace"))
    except OSError:  # a full disk, which the job will report
        return


@contextmanager
def _output_to(folder: RunFolder) -> Iterator[None]:
    """By descriptor, so that what C libraries and loader processes print lands there too."""
    originals = {descriptor: os.dup(descriptor) for descriptor in (1, 2)}
    try:
        for descriptor, path in ((1, folder.out_log), (2, folder.err_log)):
            with path.open("ab") as file:
                os.dup2(file.fileno(), descriptor)
        yield
    finally:
        for descriptor, original in originals.items():
            os.dup2(original, descriptor)
            os.close(original)


def _train(spec: RunSpec, cores: int, connection: Connection) -> bool:
    from domainbed_drm.training import device
    from domainbed_drm.training.run import Run

    # Until training starts there is nothing to save, and a stop signal simply ends the process.
    with Run(spec, cores) as run, StopRequest().on_signals() as stop:
        gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "")
        if gpu not in ("", "-1") and spec.device == "auto" and run.device.type == "cpu":
            log.warning("torch can't use GPU %s, so its jobs run on the CPU", gpu)
        return run.train(stop, lambda line, steps: connection.send({"memory_share": device.memory_share(run.device)}))


def _attempt(spec: RunSpec, cores: int, connection: Connection) -> dict[str, Any]:
    folder = RunFolder(Path(spec.output_dir))
    try:
        folder.path.mkdir(exist_ok=True)
        with folder.claim(wait=0):
            if folder.is_done():
                return {"end": "done"}
            with _output_to(folder):
                load_plugins(spec.plugin)
                folder.refuse_other_run(spec.args())
                return {"end": "done" if _train(spec, cores, connection) else "stopped"}
    except Busy:
        return {"end": "busy"}
    except Exception as error:
        cause = describe(error)
        return {
            "end": "failed",
            "cause": cause,
            "details": traceback.format_exc(),
            "out_of_memory": bool(re.search(_OUT_OF_MEMORY, cause)),
            "poisoned": bool(re.search(_POISON, cause)),
        }


def main(descriptor: int, parent: int) -> None:
    die_with_parent(parent)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    faulthandler.enable(2)
    os.set_inheritable(descriptor, False)
    connection = Connection(descriptor)
    log.addHandler(_Forward(connection))

    import torch

    gc.freeze()  # so that the collection after each job needn't walk through torch
    with keep_warm():
        while True:
            try:
                spec, cores = connection.recv()
            except EOFError:
                return
            outcome = _attempt(spec, cores, connection)
            if torch.cuda.is_initialized() and not outcome.get("poisoned"):
                gc.collect()
                torch.cuda.empty_cache()  # for the jobs that share this GPU
            connection.send(outcome)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
