"""The launcher's end of a worker."""

import multiprocessing
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import suppress

from domainbed_drm.core.processes import exit_reason
from domainbed_drm.sweep.messages import Assignment, End, Logged, MemoryShare, Outcome, Pulse


class WorkerProcess:
    def __init__(self, gpu: str | None, cores: int):
        """With `gpu`, that is the only one that the process sees."""
        self.connection, theirs = multiprocessing.Pipe()
        self._output = tempfile.TemporaryFile()  # noqa: SIM115 - what it prints outside any job
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": str(cores)}
        if gpu is not None:
            environment["CUDA_VISIBLE_DEVICES"] = gpu
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-u", "-m", "domainbed_drm.sweep.worker", str(theirs.fileno()), str(os.getpid())],
                pass_fds=[theirs.fileno()],
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=subprocess.STDOUT,
            )

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def start(self, assignment: Assignment) -> None:
        with suppress(OSError):  # `messages` reports a death
            self.connection.send(assignment)

    def messages(self) -> Iterator[Logged | MemoryShare | Pulse | Outcome]:
        """What has arrived. A death reads as a failed job."""
        has_ended = not self.is_alive
        try:
            while self.connection.poll():
                yield self.connection.recv()
        except (EOFError, OSError):
            has_ended = True
        if has_ended:
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(10)
            self._process.kill()
            cause = f"the worker {exit_reason(self._process.wait())}"
            self._output.seek(0)
            details = self._output.read()[-2000:].decode(errors="replace") + cause
            yield Outcome(End.FAILED, cause, details, poisoned=True, died=True)

    def ask_to_stop(self) -> None:
        self._process.terminate()

    def close(self) -> None:
        self.connection.close()
        self._process.kill()
        self._process.wait()
        self._output.close()
