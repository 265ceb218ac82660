"""Data that one process keeps between the jobs that it runs.

Nothing is kept outside `keep_warm`, so a library user who edits a folder never sees an old listing of it.
"""

import functools
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

_MOST_PER_FUNCTION = 16
_scopes: list[dict[Callable[..., Any], OrderedDict[Any, Any]]] = []


@contextmanager
def keep_warm() -> Iterator[None]:
    _scopes.append(_scopes[-1] if _scopes else {})
    try:
        yield
    finally:
        _scopes.pop()


def kept_warm(function: Callable[P, T]) -> Callable[P, T]:
    """Remember the function's results inside `keep_warm`. Callers must not change what it returns."""

    @functools.wraps(function)
    def remembering(*args: P.args, **kwargs: P.kwargs) -> T:
        if not _scopes:
            return function(*args, **kwargs)
        kept = _scopes[-1].setdefault(function, OrderedDict())
        key = (args, tuple(kwargs.items()))
        if key not in kept:
            kept[key] = function(*args, **kwargs)
            if len(kept) > _MOST_PER_FUNCTION:
                kept.popitem(last=False)
        kept.move_to_end(key)
        return kept[key]

    return remembering
