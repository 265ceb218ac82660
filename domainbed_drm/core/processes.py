"""What every child process and every long loop needs of the operating system."""

import ctypes
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

# Slurm announces a time limit with SIGUSR2, and a closed terminal sends SIGHUP.
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR2, signal.SIGHUP)
USERS_THREADS = "DOMAINBED_DRM_MOST_THREADS"
_PR_SET_PDEATHSIG = 1
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    allocated = os.environ.get("SLURM_CPUS_PER_TASK", "")
    return min(cores, int(allocated)) if allocated.isdigit() else cores


def most_threads() -> int:
    """The user's ceiling on the threads of one job."""
    # In a worker, OMP_NUM_THREADS is its share of the cores, so the launcher hands down the user's own.
    written = os.environ.get(USERS_THREADS, os.environ.get("OMP_NUM_THREADS", "")).partition(",")[0].strip()
    return int(written) if written.isdecimal() and int(written) else sys.maxsize


def can_fork() -> bool:
    """The system libraries of macOS may crash a forked child."""
    return sys.platform != "darwin"


def keep_freed_memory() -> None:
    """Left alone, glibc hands each batch back to the kernel, and faults it in again for the next.

    Without this, "PACS to evaluation" in benchmarks/compare.py takes nearly twice as long.
    """
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(_M_MMAP_THRESHOLD, 2**25)  # the most that it allows
        mallopt(_M_TRIM_THRESHOLD, 2**30)


def die_with_parent(parent: int) -> None:
    """End this process as soon as `parent` ends, even by SIGKILL."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
    exit_when(lambda: os.getppid() != parent)


def exit_when(is_orphaned: Callable[[], bool]) -> None:
    def watch() -> None:
        while not is_orphaned():
            time.sleep(0.1)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


class StopRequest:
    """Keeps the requests to stop. Long loops look at it where their state is whole."""

    def __init__(self) -> None:
        self.signals: list[int] = []

    def __bool__(self) -> bool:
        return bool(self.signals)

    def request(self, number: int = signal.SIGTERM) -> None:
        self.signals.append(number)

    @contextmanager
    def on_signals(self, *, insist: bool = False) -> Iterator["StopRequest"]:
        """Take stop signals as requests. With `insist`, a second Ctrl-C raises KeyboardInterrupt."""
        if threading.current_thread() is not threading.main_thread():
            yield self
            return

        def handle(number: int, _frame: object) -> None:
            if insist and self and number == signal.SIGINT:
                raise KeyboardInterrupt
            self.request(number)

        # nohup's choice stands.
        numbers = [n for n in STOP_SIGNALS if n != signal.SIGHUP or signal.getsignal(n) != signal.SIG_IGN]
        previous = {number: signal.signal(number, handle) for number in numbers}
        try:
            yield self
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)


def exit_reason(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    hint = " (out of memory?)" if status == -signal.SIGKILL else ""
    return f"was killed by signal {-status}, {signal.strsignal(-status)}{hint}"
