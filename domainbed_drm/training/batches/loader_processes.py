"""A job's one pool of loader processes."""

import multiprocessing
import os
import pickle
import queue
import signal
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import torch

from domainbed_drm.core.errors import InputError, describe
from domainbed_drm.core.processes import STOP_SIGNALS, die_with_parent


class LoaderPool:
    """Runs `function` in forked processes, for as many calling threads as there are processes.

    Each process has a pipe of its own, so one that is killed in mid-answer raises an error rather than hanging
    the rest, and no shared memory is needed. A DataLoader serves one stream of batches, where this pool serves
    training and scoring in turn; its workers would also end at SIGTERM, before the job has saved.
    """

    def __init__(self, function: Callable[[Any], Any], size: int):
        context = multiprocessing.get_context("fork")  # datasets needn't be picklable, and indexes are shared
        self._idle: queue.SimpleQueue[Connection] = queue.SimpleQueue()
        self._processes = []
        for _ in range(size):
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(function, theirs, os.getpid()), daemon=True)
            process.start()
            theirs.close()
            self._processes.append(process)
            self._idle.put(ours)

    def __call__(self, task: Any) -> Any:
        connection = self._idle.get()
        try:
            connection.send_bytes(pickle.dumps(task))
            answer = connection.recv()
        except (EOFError, OSError):
            raise RuntimeError("a loader process died (out of memory?)") from None
        finally:
            self._idle.put(connection)
        if isinstance(answer, Exception):
            raise answer
        return answer

    def close(self) -> None:
        for process in self._processes:
            process.kill()
        for process in self._processes:
            process.join()


def _serve(function: Callable[[Any], Any], connection: Connection, parent: int) -> None:
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)  # the job saves first, and then ends us
    die_with_parent(parent)
    torch.set_num_threads(1)
    while True:
        try:
            task = connection.recv()
        except EOFError:
            return
        try:
            answer = function(task)
        except InputError as error:
            answer = InputError(str(error))
        except Exception as error:
            answer = RuntimeError(f"{describe(error)}\nIn a loader process:\n{traceback.format_exc()}")
        connection.send(answer)
