"""Hyperparameters: how they are declared, and how a value is checked."""

import difflib
import json
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, NoReturn

import numpy as np

from domainbed_drm.core.errors import InputError, unknown
from domainbed_drm.core.seeding import plain

Hparams = dict[str, Any]
Check = Callable[[Any], object]
# They decide what data and which network a run needs.
BACKBONE_HPARAMS = ("backbone", "backbone_weights", "freeze_backbone", "image_size", "resnet18", "resnet50_augmix")


@dataclass(frozen=True)
class Hparam:
    """A default and, unless the value is fixed, how a search draws it from a `numpy.random.RandomState`.

    `check` refuses a value by returning False or raising ValueError. `small_images` is used instead on
    datasets that declare their images small. A value must have the default's type, unless `any_type`. An adapter
    tries each of the `candidates` on the sources' validation data.
    """

    default: Any
    draw: Callable[[np.random.RandomState], Any] | None = None
    _: KW_ONLY
    check: Check | None = None
    small_images: "Hparam | None" = None
    any_type: bool = False
    candidates: Sequence[Any] = ()


def as_it_ran(stored: Mapping[str, Any]) -> Hparams:
    """A stored run's values, and what formats 1 and 2 did without a hyperparameter to say so."""
    if "scale_features" in stored:
        return dict(stored)
    return {"scale_features": False, "hf_features": False} | dict(stored)


def at_least(low: float) -> Check:
    return _rule(lambda value: value >= low, f"at least {low}")


def above(low: float) -> Check:
    return _rule(lambda value: value > low, f"above {low}")


def between(low: float, high: float) -> Check:
    return _rule(lambda value: low <= value <= high, f"between {low} and {high}")


def one_of(*choices: Any) -> Check:
    return _rule(lambda value: value in choices, f"one of {', '.join(map(json.dumps, choices))}")


def _rule(holds: Callable[[Any], bool], wanted: str) -> Check:
    def check(value: Any) -> None:
        if not holds(value):
            raise ValueError(f"must be {wanted}")

    return check


def declared_hparams(cls: type) -> dict[str, Hparam]:
    """The class's `HPARAMS` and those that it inherits."""
    declared: dict[str, Hparam] = {}
    for base in reversed(cls.__mro__):
        declared |= vars(base).get("HPARAMS", {})
    for name, hparam in declared.items():
        if not isinstance(hparam, Hparam):
            raise InputError(f"{cls.__name__}.HPARAMS[{name!r}] must be an Hparam, not {hparam!r}")
    return declared


def defaults_of(cls: type) -> Hparams:
    return {name: hparam.default for name, hparam in declared_hparams(cls).items()}


class Undeclared(InputError, KeyError):
    """A method reads a hyperparameter that it doesn't declare, as one does that was pasted from DomainBed."""

    __str__ = InputError.__str__  # a KeyError's would add quotation marks


class Values(dict[str, Any]):
    """The hyperparameters that a method gets. For one that is missing, it says what to add."""

    def __init__(self, cls: type, given: Mapping[str, Any]):
        super().__init__(defaults_of(cls) | dict(given))
        self._owner = cls.__name__

    def __missing__(self, name: str) -> NoReturn:
        raise Undeclared(_how_to_declare(self._owner, name))

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)  # a saved file must hold only plain values


def unknown_hparam(name: str, known: Collection[str], algorithms: Sequence[type]) -> InputError:
    """In a class of the user's own, a name that is no near miss was probably never declared."""
    own = [
        cls.__name__
        for cls in algorithms
        if not cls.__module__.startswith("domainbed_drm.") and ":" not in cls.__name__
    ]
    if own and not difflib.get_close_matches(name, known, cutoff=0.8):
        return Undeclared(_how_to_declare(" or ".join(own), name))
    whose = f" of {algorithms[0].__name__}" if len(algorithms) == 1 else ""
    return unknown(f"hyperparameter{whose}", name, known)


def _how_to_declare(owner: str, name: str) -> str:
    return (
        f"{owner} doesn't declare the hyperparameter {name}. Import Hparam from domainbed_drm, and add this line to "
        f'the class: HPARAMS = {{"{name}": Hparam(DEFAULT, lambda random_state: DRAW)}}'
    )


def typed_value(name: str, hparam: Hparam, value: Any) -> Any:
    """`value` in the type of the default, so that 1 and 1.0 name the same run."""
    if hparam.any_type:
        return _spelled(value)
    default = plain(hparam.default)
    if type(default) is int and hparam.draw and isinstance(hparam.draw(np.random.RandomState(0)), float):
        default = float(default)
    is_number = type(value) is int or (type(value) is float and math.isfinite(value))
    if isinstance(default, bool):
        wanted, fits = "true or false", isinstance(value, bool)
    elif isinstance(default, int | float):
        whole = isinstance(default, int)
        wanted = "a whole number" if whole else "a number"
        fits = is_number and abs(value) < 1e300 and (not whole or value == int(value))
        value = type(default)(value) if fits else value
    elif isinstance(default, list | tuple):
        wanted, fits = "a list", isinstance(value, list | tuple)
        value = [_spelled(item) for item in value] if fits else value
    else:  # with a check of its own, a text may have numbers as alternatives, as drm_gamma does
        wanted = "text"
        fits = isinstance(value, str) or not isinstance(default, str) or hparam.check is not None
        value = _spelled(value)
    if not fits:
        raise InputError(f"hyperparameter {name} must be {wanted}, not {json.dumps(value, default=str)}")
    return value


def _spelled(value: Any) -> Any:
    """Records are strict JSON, which has no infinity."""
    return "inf" if isinstance(value, float) and value == math.inf else value


def checked_value(name: str, hparam: Hparam, value: Any) -> Any:
    if hparam.check is None:
        return value
    try:
        verdict = hparam.check(value)
        reason = "" if verdict is None or verdict else "is refused by its check"
    except (ValueError, TypeError, AssertionError) as error:
        reason = str(error) or "is refused by its check"
    if reason:
        raise InputError(f"hyperparameter {name} = {json.dumps(value, default=str)}: {reason}")
    return value
