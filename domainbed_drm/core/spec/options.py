"""An option is a dataclass field, declared once. Flags, recipe keys and Python arguments derive from it."""

import datetime
import json
import numbers
import os
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, fields
from enum import Enum, auto
from functools import partial
from typing import Any, NamedTuple

from domainbed_drm.core.errors import InputError, unknown
from domainbed_drm.core.seeding import plain


class Kind:
    """What an option's value may be. `accept` takes it as a flag's text or as a typed value, or raises ValueError."""

    metavar: str | None = None

    def accept(self, value: Any) -> Any:
        raise NotImplementedError

    def words(self, flag: str, value: Any) -> list[str]:
        """What gives this value on a command line."""
        return [f"{flag}={value}"] if str(value).startswith("-") else [flag, str(value)]


@dataclass(frozen=True)
class Value(Kind):
    """One number or text."""

    convert: Callable[[str], Any]
    wanted: str
    holds: Callable[[Any], object] = lambda value: True
    metavar: str | None = None

    def accept(self, value: Any) -> Any:
        if isinstance(value, str | numbers.Real | os.PathLike | datetime.time) and not isinstance(value, bool):
            with suppress(ValueError):
                converted = self.convert(str(int(value) if isinstance(value, float) and value.is_integer() else value))
                if self.holds(converted):
                    return converted
        raise ValueError(f"must be {self.wanted}, not {value!r}")


@dataclass(frozen=True)
class Several(Kind):
    """One value or a list of them. Giving its flag again adds to them, unless `replaces`."""

    each: Value
    may_be_empty: bool = True
    replaces: bool = False

    def accept(self, value: Any) -> tuple[Any, ...]:
        items = value if isinstance(value, list | tuple | range) else [value]
        if not items and not self.may_be_empty:
            raise ValueError("is empty")
        return tuple(map(self.each.accept, items))

    def words(self, flag: str, value: Any) -> list[str]:
        if self.replaces:
            return [flag, *map(str, value)]
        return [word for item in value for word in self.each.words(flag, item)]


class Switch(Kind):
    def accept(self, value: Any) -> bool:
        if not isinstance(value, bool):
            raise ValueError(f"must be true or false, not {value!r}")
        return value

    def words(self, flag: str, value: Any) -> list[str]:
        return [flag if value else flag.replace("--", "--no_", 1)]


class JsonObject(Kind):
    metavar = "JSON"

    def accept(self, value: Any) -> dict[str, Any]:
        text = value if isinstance(value, str) else json.dumps(plain(value), default=str)
        try:
            parsed = json.loads(text, object_pairs_hook=_each_key_once)
        except (ValueError, RecursionError) as error:
            example = """'{"lr": 0.001, "class_balanced": true}'"""
            raise ValueError(f"isn't valid JSON ({error}). Write it like {example}") from error
        if not isinstance(parsed, dict):
            raise ValueError(f'must be a JSON object, such as {{"lr": 0.001}}, not {text}')
        return parsed

    def words(self, flag: str, value: Any) -> list[str]:
        return [flag, json.dumps(value)]


def _each_key_once(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    keys = [key for key, _ in pairs]
    if len(set(keys)) < len(keys):
        raise ValueError(f"the key {max(keys, key=keys.count)!r} is given twice")
    return dict(pairs)


def whole(low: int, high: int = 2**31 - 1) -> Value:
    return Value(int, f"a whole number from {low} to {high:,}", lambda value: low <= value <= high, "N")


def choice(*names: str) -> Value:
    return Value(str, f"one of {', '.join(names)}", lambda value: value in names, "|".join(names))


def matching(pattern: str, wanted: str, metavar: str) -> Value:
    return Value(str, wanted, partial(re.fullmatch, pattern), metavar)


SWITCH, JSON = Switch(), JsonObject()
NAME = Value(str, "a name", bool, "NAME")
PATH = Value(os.path.expanduser, "a path", lambda text: text and "\0" not in text, "PATH")


class Affects(Enum):
    """Why an option enters a run's id."""

    PLACE = auto()  # it says which of a sweep's runs this is
    NUMBERS = auto()  # runs that differ in it get rows of their own
    VARIANTS = auto()  # it adds variants, and changes no other number


class Option(NamedTuple):
    kind: Kind
    help: str
    default: Any = None
    affects: Affects | None = None


def option(default: Any, kind: Kind, help: str, affects: Affects | None = None) -> Any:
    metadata = {"option": Option(kind, help, default, affects)}
    if isinstance(default, dict):
        return field(default_factory=dict, metadata=metadata)
    return field(default=default, metadata=metadata)


def options_of(cls: Any) -> dict[str, Option]:
    return {own.name: own.metadata["option"] for own in fields(cls) if "option" in own.metadata}


def accepted(given: Mapping[str, Any], known: Mapping[str, Option], called: str = "argument") -> dict[str, Any]:
    """The given values, checked and in their options' types. None stands for a value that isn't given."""
    values = {}
    for name, value in given.items():
        if name not in known:
            raise unknown(called, name, known)
        try:
            if value is not None:
                values[name] = known[name].kind.accept(value)
        except ValueError as error:
            raise InputError(f"{name} {error}") from error
    return values
