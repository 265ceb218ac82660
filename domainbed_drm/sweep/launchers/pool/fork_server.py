"""Where workers come from: multiprocessing's fork server, which imports torch once for all of them."""

import multiprocessing
import os
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from multiprocessing import forkserver
from multiprocessing.process import BaseProcess
from types import ModuleType
from typing import Any

from domainbed_drm.core.errors import Unfinished
from domainbed_drm.core.processes import can_fork

_LONGEST_TEMPORARY_FOLDER = 70  # the server's socket lies two levels below it, and its path may have 107 bytes
_starting = threading.Lock()


def start_server() -> None:
    """Returns at once, while the server imports. It then serves every launch of this process, and ends with it."""
    if can_fork():
        with _as_a_library():
            forkserver.ensure_running()


def start_process(target: Callable[..., None], *args: Any) -> BaseProcess:
    context: Any = multiprocessing.get_context("forkserver" if can_fork() else "spawn")
    with _as_a_library():
        process = context.Process(target=target, args=args, daemon=False)  # a daemon could start no loader processes
        try:
            process.start()
        except (EOFError, ConnectionError) as error:
            raise Unfinished("the process that starts the workers was killed (out of memory?)") from error
    return process


@contextmanager
def _as_a_library() -> Iterator[None]:
    """multiprocessing takes its settings from the whole process, which is the caller's. So they are only lent."""
    forkserver.set_forkserver_preload(["domainbed_drm.sweep.launchers.pool.preload"])
    with _starting, ExitStack() as undo:

        def lend(holder: object, name: str, value: object) -> None:
            undo.callback(setattr, holder, name, getattr(holder, name))
            setattr(holder, name, value)

        undo.callback(sys.modules.update, __main__=sys.modules["__main__"])
        sys.modules["__main__"] = ModuleType("__main__")  # or each worker would run the caller's script again
        lend(multiprocessing.current_process(), "daemon", False)
        if len(os.fsencode(tempfile.gettempdir())) > _LONGEST_TEMPORARY_FOLDER:
            lend(tempfile, "tempdir", "/tmp")
        for_server = {
            "PYTHONPATH": os.pathsep.join(sys.path),
            "PYTHONSAFEPATH": "1",
            "PYTHONUNBUFFERED": "1",  # a killed job's log is whole
            "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # should an import ask whether there is a GPU, that starts no CUDA
        }
        undo.callback(os.environ.update, {name: os.environ[name] for name in for_server if name in os.environ})
        for name, value in for_server.items():
            os.environ[name] = value
            undo.callback(os.environ.pop, name)
        yield
