"""A worker's process: how it begins, and the launcher's end of it."""

import atexit
import faulthandler
import multiprocessing
import os
import signal
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection

from domainbed_drm.core.processes import USERS_THREADS, die_with_parent, exit_reason, exit_when, most_threads
from domainbed_drm.sweep.launchers.pool.fork_server import start_process
from domainbed_drm.sweep.launchers.pool.messages import Answer, Assignment, End, Logged, MemoryShare, Outcome, Pulse


class WorkerProcess:
    def __init__(self, gpu: str | None, cores: int):
        """With `gpu`, that is the only one that the process sees."""
        self.connection, theirs = multiprocessing.Pipe()
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        environment |= {"OMP_NUM_THREADS": str(min(cores, most_threads())), USERS_THREADS: str(most_threads())}
        if gpu is not None:
            environment["CUDA_VISIBLE_DEVICES"] = gpu
        with theirs:
            self._process = start_process(_begin, theirs, environment, sys.path)
        atexit.register(self._kill)  # or multiprocessing would wait for it

    @property
    def is_alive(self) -> bool:
        return self._process.is_alive()

    def start(self, assignment: Assignment | Callable[[], object]) -> None:
        with suppress(OSError):  # `messages` reports a death
            self.connection.send(assignment)

    def messages(self) -> Iterator[Answer | Logged | MemoryShare | Pulse | Outcome]:
        """What has arrived. A death reads as a failed job."""
        has_ended = not self.is_alive
        try:
            while self.connection.poll():
                yield self.connection.recv()
        except (EOFError, OSError):
            has_ended = True
        if has_ended:
            self._process.join(10)
            self._kill()
            cause = f"the worker {exit_reason(self._process.exitcode or 0)}"
            yield Outcome(End.FAILED, cause, cause, poisoned=True, died=True)

    def wait_for_answer(self, seconds: float) -> Answer:
        while self.connection.poll(seconds):
            for message in self.messages():
                if isinstance(message, Answer):
                    return message
                if isinstance(message, Outcome):
                    return Answer(error=message.cause)
        return Answer(error=f"it gave no answer in {seconds} s")

    def ask_to_stop(self) -> None:
        if self.is_alive:
            self._process.terminate()

    def close(self) -> None:
        self.connection.close()
        self._kill()
        atexit.unregister(self._kill)
        self._process.close()

    def _kill(self) -> None:
        if self.is_alive:  # else its number may be another's by now
            self._process.kill()
        self._process.join()


def _begin(connection: Connection, environment: Mapping[str, str], import_path: Sequence[str]) -> None:
    """In the new process, which trades the server's surroundings for the launcher's present ones."""
    launcher = multiprocessing.parent_process()
    assert launcher
    exit_when(lambda: not launcher.is_alive())
    die_with_parent(os.getppid())
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    faulthandler.enable(2)
    os.set_inheritable(connection.fileno(), False)
    os.environ.clear()
    os.environ.update(environment)  # CUDA reads it only when it is first used
    sys.path[:] = import_path
    tempfile.tempdir = None
    multiprocessing.set_start_method(None, force=True)  # a plugin's DataLoader gets the platform's default

    from threadpoolctl import threadpool_limits

    from domainbed_drm.sweep.launchers.pool.worker import serve

    threadpool_limits(int(environment["OMP_NUM_THREADS"]))  # for the libraries that read it in the server
    serve(connection)
