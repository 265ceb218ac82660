"""Data that one process keeps between the jobs that it runs.

Nothing is kept outside `keep_warm`, so a library user who edits a folder never sees an old listing of it.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache, wraps
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

_caches: list[Any] = []
_depth = 0


@contextmanager
def keep_warm() -> Iterator[None]:
    global _depth
    _depth += 1
    try:
        yield
    finally:
        _depth -= 1
        for cached in () if _depth else _caches:
            cached.cache_clear()


def kept_warm(function: Callable[P, T]) -> Callable[P, T]:
    """Remember the function's results inside `keep_warm`. Callers must not change what it returns."""
    cached: Any = lru_cache(maxsize=16)(function)
    _caches.append(cached)
    return wraps(function)(lambda *args, **kwargs: (cached if _depth else function)(*args, **kwargs))
