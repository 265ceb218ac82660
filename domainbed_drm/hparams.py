"""Hyperparameters: how they are declared, drawn and checked."""

import json
import math
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from domainbed_drm.datasets.catalogue import DatasetInfo, dataset_info
from domainbed_drm.errors import InputError, unknown
from domainbed_drm.registry import ALGORITHMS
from domainbed_drm.seeding import plain, seed_hash

Hparams = dict[str, Any]
Check = Callable[[Any], object]


@dataclass(frozen=True)
class Hparam:
    """A default and, unless the value is fixed, how a search draws it from a `numpy.random.RandomState`.

    `check` refuses a value by returning False or raising ValueError. `small_images` is used instead on
    datasets that declare their images small.
    """

    default: Any
    draw: Callable[[np.random.RandomState], Any] | None = None
    _: KW_ONLY
    check: Check | None = None
    small_images: "Hparam | None" = None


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


class SearchSpace:
    """One algorithm's hyperparameters on one dataset, less those that the user's `overrides` fix."""

    def __init__(self, cls: type, dataset: DatasetInfo, overrides: Mapping[str, Any] | None = None):
        self.cls, self.dataset = cls, dataset
        overrides = overrides or {}
        self.entries = self.declare(frozen=overrides.get("freeze_backbone") is True)
        self.overrides: Hparams = {}
        for name, value in overrides.items():
            if name not in self.entries:
                raise unknown(f"hyperparameter of {cls.__name__}", name, self.entries)
            hparam = self.entries[name]
            value = _checked(name, hparam, _typed(name, hparam, value))
            if hparam.draw is not None or value != hparam.default:  # else it changes nothing, not even an id
                self.overrides[name] = value

    def declare(self, frozen: bool) -> dict[str, Hparam]:
        declared = declared_hparams(self.cls)
        if "batch_size" not in declared:
            raise InputError(f"{self.cls.__name__} must derive from domainbed_drm.Algorithm, or from a subclass of it")
        entries = {}
        for name, hparam in declared.items():
            # On frozen features only a small neck is trained, from scratch: a fine-tuning rate is far too low.
            is_small = self.dataset.small_images or (frozen and hparam is declared["lr"])
            entries[name] = _narrowed(hparam, hparam.small_images if is_small else None)
        return entries | {name: _narrowed(entries.get(name, own), own) for name, own in self.dataset.hparams.items()}

    def draws(self, seed: int) -> Hparams:
        """Each name has a stream of its own, so a new hyperparameter changes no other's draw."""
        drawn = {}
        stream = np.random.RandomState(0)  # seeding it again is far quicker than making another
        for name, hparam in self.entries.items():
            if hparam.draw and name not in self.overrides:
                stream.seed(seed_hash(seed, name))
                drawn[name] = hparam.draw(stream)
        return drawn

    def values(self, seed: int | None = None) -> Hparams:
        """The defaults or, with a seed, a draw."""
        defaults = {name: hparam.default for name, hparam in self.entries.items()}
        return plain(defaults | ({} if seed is None else self.draws(seed)) | self.overrides)

    def for_run(self, hparams_seed: int, trial_seed: int) -> Hparams:
        """A run's values, checked one by one and together."""
        values = self.values(seed_hash(hparams_seed, trial_seed) if hparams_seed else None)
        for name, value in values.items():
            _checked(name, self.entries[name], value)
        try:
            values = json.loads(json.dumps(values, allow_nan=False))
        except (TypeError, ValueError) as error:
            raise InputError(f"{self.cls.__name__}'s hyperparameters can't be stored as JSON: {error}") from error
        if hasattr(self.cls, "check_hparams"):
            self.cls.check_hparams(values, self.dataset)
        return values


def space_of(cls: type, dataset: DatasetInfo, overrides: Mapping[str, Any] | None = None) -> SearchSpace:
    return getattr(cls, "SEARCH_SPACE", SearchSpace)(cls, dataset, overrides)


def search_space(algorithm: str | type, dataset: str, overrides: Mapping[str, Any] | None = None) -> SearchSpace:
    cls = ALGORITHMS[algorithm] if isinstance(algorithm, str) else algorithm
    return space_of(cls, dataset_info(dataset), overrides)


def default_hparams(algorithm: str | type, dataset: str) -> Hparams:
    return search_space(algorithm, dataset).values()


def random_hparams(algorithm: str | type, dataset: str, seed: int) -> Hparams:
    return search_space(algorithm, dataset).values(seed)


def _narrowed(general: Hparam, special: Hparam | None) -> Hparam:
    if special is None:
        return general
    return Hparam(special.default, special.draw, check=special.check or general.check)


def _typed(name: str, hparam: Hparam, value: Any) -> Any:
    """`value` in the type of the default, so that 1 and 1.0 name the same run."""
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


def _checked(name: str, hparam: Hparam, value: Any) -> Any:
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
