"""How problems reach the user."""

import difflib
import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from types import ModuleType

log = logging.getLogger("domainbed_drm")


class InputError(ValueError):
    """Bad usage or input. Command lines print the message, without a traceback, and exit with 2."""


def note(message: str, *values: object) -> None:
    """Shown as a warning is, though nothing is wrong."""
    log.warning(message, *values, extra={"label": "note"})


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


@contextmanager
def recording_warnings() -> Iterator[list[str]]:
    """A list that gets each warning, which is also shown as usual."""
    warnings: list[str] = []

    def keep(record: logging.LogRecord) -> bool:
        if not hasattr(record, "label"):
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


def kind_of_failure(cause: str) -> str:
    """The cause without the job ids and numbers that differ from job to job."""
    return re.sub(r"[0-9a-f]{32}|0x[0-9a-f]+|(?<!signal )(?<![\w.])\d+(\.\d+)?", "#", cause)
