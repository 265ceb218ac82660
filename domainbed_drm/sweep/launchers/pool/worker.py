"""A pool's worker: a process that runs one job after another, and keeps torch and data loaded between them."""

import gc
import logging
import os
import pickle
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from multiprocessing.connection import Connection
from pathlib import Path

import torch

from domainbed_drm.core.console import labelled
from domainbed_drm.core.errors import describe, kind_of, log
from domainbed_drm.core.plugins.loading import adopt_classes, load_plugins
from domainbed_drm.core.processes import StopRequest
from domainbed_drm.core.run_folder import RunFolder
from domainbed_drm.core.spec.run_spec import RunSpec
from domainbed_drm.core.store.locks import Busy
from domainbed_drm.core.warm import keep_warm
from domainbed_drm.runtime import device
from domainbed_drm.runtime.gpu import require_gpu
from domainbed_drm.sweep.launchers.pool.messages import Answer, Assignment, End, Logged, MemoryShare, Outcome, Pulse
from domainbed_drm.training.job_kinds import open_job


class _Forward(logging.Handler):
    """Warnings go to the launcher, and to the run's err.txt."""

    def __init__(self, connection: Connection):
        super().__init__(logging.WARNING)
        self.connection = connection

    def emit(self, record: logging.LogRecord) -> None:
        self.connection.send(Logged(record.levelno, record.getMessage()))
        with suppress(OSError):  # a full disk, which the job will report
            os.write(2, f"{labelled(record)}\n".encode(errors="backslashreplace"))


class _ReportingStop(StopRequest):
    """Tells the launcher how often the job looks at it, so that a slow job can be told from one that hangs."""

    def __init__(self, connection: Connection):
        super().__init__()
        self._connection = connection
        self._last_look, self._longest_pause = time.monotonic(), 1.0

    def __bool__(self) -> bool:
        previous, self._last_look = self._last_look, time.monotonic()
        if self.signals or self._last_look - previous > self._longest_pause:
            self._longest_pause = max(self._longest_pause, self._last_look - previous)
            self._connection.send(Pulse(self._longest_pause, is_saving=bool(self.signals)))
        return bool(self.signals)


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


def _work(spec: RunSpec, cores: int, connection: Connection) -> End:
    # Until the work starts there is nothing to save, and a stop signal simply ends the process.
    with open_job(spec, cores) as job, _ReportingStop(connection).on_signals() as stop:
        if job.work(stop, lambda: connection.send(MemoryShare(device.memory_share(job.device)))):
            return End.DONE
        return End.PAUSED if job.is_paused else End.STOPPED


@cache
def _adopt(classes: bytes) -> None:
    adopt_classes(*pickle.loads(classes))  # from our own launcher, through a private pipe


def _attempt(assignment: Assignment, connection: Connection) -> Outcome:
    spec, cores, classes, needs_gpu = assignment
    folder = RunFolder(Path(spec.output_dir))
    try:
        folder.path.mkdir(exist_ok=True)
        with folder.claim(wait=0):
            if folder.is_done():
                return Outcome(End.DONE)
            with _output_to(folder):
                load_plugins(spec.plugin)
                _adopt(classes)
                folder.refuse_other_run(spec.args())
                if needs_gpu and spec.device != "cpu":
                    require_gpu()
                return Outcome(_work(spec, cores, connection))
    except Busy:
        return Outcome(End.BUSY)
    except (Exception, SystemExit) as error:
        faults = {"out_of_memory": device.is_out_of_gpu_memory(error), "poisoned": device.is_machine_fault(error)}
        return Outcome(End.FAILED, describe(error), traceback.format_exc(), kind_of(error), **faults)


def _answer(question: Callable[[], object]) -> Answer:
    try:
        return Answer(question())
    except Exception as error:
        return Answer(error=describe(error))


def serve(connection: Connection) -> None:
    log.addHandler(_Forward(connection))
    with keep_warm(), suppress(EOFError, ConnectionError):  # the launcher has gone
        while True:
            assignment = connection.recv()
            if callable(assignment):
                connection.send(_answer(assignment))
                continue
            outcome = _attempt(assignment, connection)
            if not outcome.poisoned:
                gc.collect()  # or the finished model stays in memory beside the next
                torch.cuda.empty_cache()  # for the jobs that share this GPU
            connection.send(outcome)
