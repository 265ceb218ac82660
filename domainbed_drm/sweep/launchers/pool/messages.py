"""What a pool and its workers tell each other."""

import sys
from collections.abc import Mapping
from enum import Enum, auto
from typing import Any, NamedTuple

from domainbed_drm.core.errors import InputError, abridged, describe
from domainbed_drm.core.plugins.code_digest import outline_of
from domainbed_drm.core.spec.run_spec import RunSpec


class Assignment(NamedTuple):
    spec: RunSpec
    cores: int
    classes: bytes  # from `pack_classes`
    needs_gpu: bool = False


class Answer(NamedTuple):
    """To a function that was sent in place of an assignment."""

    value: Any = None
    error: str = ""


class Logged(NamedTuple):
    level: int
    text: str


class MemoryShare(NamedTuple):
    share: float


class Pulse(NamedTuple):
    """A job's sign of life."""

    longest_pause: float  # in seconds, between its looks at whether it should stop
    is_saving: bool


class End(Enum):
    DONE = auto()
    PAUSED = auto()  # at a rung
    STOPPED = auto()
    BUSY = auto()  # another launcher has the job
    FAILED = auto()


class Outcome(NamedTuple):
    end: End
    cause: str = ""
    details: str = ""
    kind: str = ""
    out_of_memory: bool = False
    poisoned: bool = False  # the worker can't be trusted with another job
    died: bool = False


def pack_classes(classes: Mapping[tuple[str, str], type]) -> bytes:
    """A worker can't import a script's or a notebook's classes, so their code goes to it through its pipe."""
    import cloudpickle

    outlines = {cls: outline_of(cls) for cls in classes.values()}
    # Also from modules that the worker could import: their files may not be what this process has in memory.
    names = {name for outline in outlines.values() for name in outline.modules}
    modules = [sys.modules[name] for name in names if name in sys.modules]
    for module in modules:
        cloudpickle.register_pickle_by_value(module)
    try:
        return cloudpickle.dumps((classes, outlines))
    except Exception as error:
        listed = abridged([name for _, name in classes])
        raise InputError(
            f"{listed} can't be sent to the workers ({describe(error)}). Let the class refer to no open file, lock or "
            "connection, or put it in a plugin file"
        ) from error
    finally:
        for module in modules:
            cloudpickle.unregister_pickle_by_value(module)
