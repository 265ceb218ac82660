"""How problems reach the user."""

import difflib
import logging
import traceback
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from types import ModuleType

log = logging.getLogger("domainbed_drm")
NOTE = logging.WARNING + 1  # shown wherever warnings are, though nothing is wrong


class InputError(ValueError):
    """Bad usage or input. Command lines print the message, without a traceback, and exit with 2."""


class Unfinished(RuntimeError):
    """Some work failed or was stopped. What was done is kept, and the same call or command goes on from there."""


def note(message: str, *values: object) -> None:
    log.log(NOTE, message, *values)


def unknown(kind: str, name: str, known: Iterable[str]) -> InputError:
    """The error for a misspelt name, with the nearest known names whatever their letter case."""
    by_lower = {candidate.lower(): candidate for candidate in known}
    close = difflib.get_close_matches(name.lower(), by_lower, n=3, cutoff=0.6)
    if name.lower() in by_lower:
        close = [name.lower()]
    if close:
        return InputError(f"unknown {kind} {name!r}. Did you mean {' or '.join(by_lower[c] for c in close)}?")
    return InputError(f"unknown {kind} {name!r}. Known: {', '.join(by_lower.values())}.")


def abridged(items: Sequence[object], most: int = 5) -> str:
    shown = ", ".join(str(item) for item in items[:most])
    return shown if len(items) <= most else f"{shown} and {len(items) - most:,} more"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def describe(error: BaseException) -> str:
    """One line that names the cause of any exception."""
    if isinstance(error, InputError):
        return str(error)
    first_line = next(iter(str(error).strip().splitlines()), "")
    return f"{type(error).__name__}: {first_line}" if first_line else type(error).__name__


def kind_of(error: BaseException) -> str:
    """An exception's type and the line that raised it."""
    places = [f"{frame.filename}:{frame.lineno}" for frame in traceback.extract_tb(error.__traceback__)]
    return " ".join([type(error).__name__, *places[-1:]])


@contextmanager
def recording_warnings() -> Iterator[list[str]]:
    """A list that gets each warning, which is also shown as usual."""
    warnings: list[str] = []

    def keep(record: logging.LogRecord) -> bool:
        if record.levelno != NOTE:
            warnings.append(record.getMessage())
        return True

    log.addFilter(keep)
    try:
        yield warnings
    finally:
        log.removeFilter(keep)


def import_extra(module: str, extra: str) -> ModuleType:
    try:
        return import_module(module)
    except ImportError as error:
        raise InputError(
            f"this needs the {extra!r} extra ({error}). In the checkout, run: pip install -e '.[{extra}]'"
        ) from error
