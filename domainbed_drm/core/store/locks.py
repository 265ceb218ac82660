"""Claims that the operating system gives up when their owner dies."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from domainbed_drm.core.errors import InputError


class Busy(InputError):
    """Another live process holds the claim."""


@contextmanager
def claim(path: Path, *, wait: float = -1) -> Iterator[None]:
    """Hold the lock file `path`, waiting for it at most `wait` seconds (-1: for ever)."""
    import filelock

    lock = filelock.FileLock(path, thread_local=False)
    try:
        lock.acquire(timeout=wait)
    except filelock.Timeout:
        raise Busy(f"another process is working in {path.parent}") from None
    try:
        yield
    finally:
        lock.release()


def is_claimed(path: str | Path) -> bool:
    """Whether a live process holds the lock. Unlike taking it, this writes nothing and needs no permission to."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except OSError:
        return False
    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
        fcntl.flock(descriptor, fcntl.LOCK_UN)  # closing isn't enough if another thread has just forked
    except (BlockingIOError, PermissionError):
        return True
    finally:
        os.close(descriptor)
    return False


def check_locking(folder: Path) -> None:
    """Refuse a file system without flock: there, two launchers could run one job and a dead one's claim would stay."""
    import tempfile

    with tempfile.TemporaryFile(dir=folder) as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            raise InputError(
                f"the file system of {folder} has no working flock ({error.strerror}); choose another folder"
            ) from error
