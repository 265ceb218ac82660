"""A hash of a class that has no source file, as in a notebook, so that records can tell its versions apart."""

import argparse
import dis
import hashlib
from collections.abc import Iterator
from dataclasses import is_dataclass
from functools import partial
from types import CodeType, FunctionType, SimpleNamespace
from typing import Any


def code_digest(cls: type) -> str:
    """It covers the class, and the bases, functions and constants of its own module that it names."""
    seen: set[int] = set()

    def outline(value: Any) -> Any:
        if isinstance(value, str | bytes | int | float | None):
            return value
        if isinstance(value, list | tuple):
            return [outline(item) for item in value]
        if isinstance(value, set | frozenset):
            return sorted(repr(outline(item)) for item in value)
        if isinstance(value, dict):
            return sorted((str(key), repr(outline(item))) for key, item in value.items())
        if isinstance(value, SimpleNamespace | argparse.Namespace) or is_dataclass(type(value)):  # settings
            return outline(getattr(value, "__dict__", None))
        if isinstance(value, partial):
            return outline([value.func, value.args, value.keywords])
        if isinstance(value, CodeType):
            return outline([value.co_code, value.co_consts, value.co_names])
        if isinstance(value, classmethod | staticmethod | property):
            return outline(value.fget if isinstance(value, property) else value.__func__)
        if not isinstance(value, type | FunctionType) or value.__module__ != cls.__module__ or id(value) in seen:
            return getattr(value, "__name__", None)
        seen.add(id(value))
        if isinstance(value, type):
            members = sorted(vars(value).items())
            own = [(name, member) for name, member in members if callable(member) or not name.startswith("__")]
            return outline([value.__bases__, own])
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        named = [value.__globals__.get(name) for name in _globals_of(value.__code__)]
        return outline([value.__code__, value.__defaults__, value.__kwdefaults__, cells, named])

    return hashlib.sha256(repr(outline(cls)).encode()).hexdigest()


def _globals_of(code: CodeType) -> Iterator[str]:
    for step in dis.get_instructions(code):
        if step.opname == "LOAD_GLOBAL":
            yield step.argval
        elif isinstance(step.argval, CodeType):  # a lambda or a comprehension
            yield from _globals_of(step.argval)
