"""What a pool and its workers tell each other."""

from collections.abc import Mapping
from enum import Enum, auto
from typing import NamedTuple

from domainbed_drm.core.errors import InputError, abridged, describe
from domainbed_drm.core.spec import RunSpec


class Assignment(NamedTuple):
    spec: RunSpec
    cores: int
    classes: bytes  # from `pack_classes`


class Logged(NamedTuple):
    level: int
    text: str


class MemoryShare(NamedTuple):
    share: float


class End(Enum):
    DONE = auto()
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

    try:
        return cloudpickle.dumps(classes)
    except Exception as error:
        names = abridged([name for _, name in classes])
        raise InputError(
            f"{names} can't be sent to the workers ({describe(error)}). Let the class refer to no open file, lock or "
            "connection, or put it in a plugin file"
        ) from error
