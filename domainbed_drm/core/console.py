"""Progress and warnings, on standard error."""

import logging
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, TextIO

from domainbed_drm.core.errors import NOTE, log

if TYPE_CHECKING:
    from tqdm import tqdm  # its import would add a tenth to the time of a small sweep's tables

_SECONDS_BETWEEN_LINES = 10
_is_quiet = ContextVar("is_quiet", default=False)


def say(text: str, file: TextIO | None = None) -> None:
    """Above any progress bar."""
    from tqdm import tqdm

    if not _is_quiet.get():
        tqdm.write(text, file=file or sys.stderr)


def progress_bar(total: int, unit: str, title: str = "", *, visible: bool = True, delay: float = 0.1) -> "tqdm[Any]":
    """It shows after `delay` seconds. Where standard error is a log, it writes a line now and then."""
    from tqdm import tqdm

    look: dict[str, Any] = {"unit": unit, "unit_scale": unit == "B", "desc": title, "leave": False, "smoothing": 0}
    if not sys.stderr.isatty():
        look |= {"file": _Lines(), "ncols": 0, "position": 0, "mininterval": _SECONDS_BETWEEN_LINES, "miniters": 1}
        delay = _SECONDS_BETWEEN_LINES
    return tqdm(total=total, disable=not visible or _is_quiet.get(), delay=delay, **look)


class _Lines:
    """A bar draws over itself, which in a log would make one endless line."""

    def write(self, text: str) -> None:
        if text.strip():
            print(text.strip(), file=sys.stderr, flush=True)


def labelled(record: logging.LogRecord) -> str:
    return f"{'note' if record.levelno == NOTE else 'warning'}: {record.getMessage()}"


class _Warnings(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.seen: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        if (line := labelled(record)) not in self.seen:  # every job of a sweep may find the same thing
            self.seen.add(line)
            say(line)


@contextmanager
def showing_warnings() -> Iterator[None]:
    handler = _Warnings()
    if not any(isinstance(other, _Warnings) for other in log.handlers):  # one command may call another
        log.addHandler(handler)
    try:
        yield
    finally:
        log.removeHandler(handler)


@contextmanager
def quietly() -> Iterator[None]:
    """In this thread nothing is printed, and warnings become Python's, as scikit-learn's users expect."""
    found: dict[str, None] = {}

    def divert(record: logging.LogRecord) -> bool:
        if _is_quiet.get() and record.levelno != NOTE:
            found[record.getMessage()] = None
        return not _is_quiet.get()

    token = _is_quiet.set(True)
    log.addFilter(divert)
    try:
        yield
    finally:
        log.removeFilter(divert)
        _is_quiet.reset(token)
    for message in found:
        warnings.warn(message, stacklevel=4)
