"""Search spaces: the hyperparameters that a run has, and its draw of them."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, Protocol, runtime_checkable

import numpy as np

from domainbed_drm.core.catalogue import DatasetInfo
from domainbed_drm.core.errors import InputError
from domainbed_drm.core.hparams import Hparam, Hparams, checked_value, declared_hparams, typed_value, unknown_hparam
from domainbed_drm.core.seeding import plain, seed_hash
from domainbed_drm.core.spec.ranges import Range


@runtime_checkable
class ChecksHparams(Protocol):
    @classmethod
    def check_hparams(cls, hparams: Mapping[str, Any], dataset: DatasetInfo) -> None: ...


class SearchSpace:
    """The hyperparameters of an algorithm and its `add_ons` (hooks and adapters), less those that `overrides` fix."""

    def __init__(
        self, cls: type, dataset: DatasetInfo, overrides: Mapping[str, Any] | None = None, add_ons: Sequence[type] = ()
    ):
        self.cls, self.dataset = cls, dataset
        overrides = overrides or {}
        self.entries = self.declare(frozen=overrides.get("freeze_backbone") is True)
        for add_on in add_ons:
            for name, hparam in declared_hparams(add_on).items():
                if self.entries.setdefault(name, hparam) is not hparam:
                    raise InputError(f"{add_on.__name__} declares {name}, which this run has already; rename it")
        self.ranges: dict[str, Range] = {}
        self.overrides: Hparams = {}
        for name, value in overrides.items():
            if name not in self.entries:
                raise unknown_hparam(name, self.entries, [cls])
            hparam = self.entries[name]
            value = checked_value(name, hparam, typed_value(name, hparam, value))
            if hparam.draw or hparam.candidates or value != hparam.default:  # else it changes nothing, not even an id
                self.overrides[name] = value

    def search_in(self, search: Mapping[str, Any]) -> None:
        """Draw these hyperparameters from the user's ranges."""
        for name, written in search.items():
            if name not in self.entries:
                raise unknown_hparam(name, self.entries, [self.cls])
            self.ranges[name] = Range.read(name, self.entries[name], written)

    def declare(self, frozen: bool) -> dict[str, Hparam]:
        declared = declared_hparams(self.cls)
        if "batch_size" not in declared and not getattr(self.cls, "FITS_ONCE", False):
            raise InputError(f"{self.cls.__name__} must derive from domainbed_drm.Algorithm, or from a subclass of it")
        entries = {}
        for name, hparam in declared.items():
            # On frozen features only a small neck is trained, from scratch: a fine-tuning rate is far too low.
            is_small = self.dataset.small_images or (frozen and hparam is declared.get("lr"))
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
        """The defaults or, with a seed, a draw. Those that validation is to choose are left open."""
        values = {name: hparam.default for name, hparam in self.entries.items() if not hparam.candidates}
        if seed is not None:
            values |= self.draws(seed)
            values |= {
                name: own.draw(np.random.RandomState(seed_hash(seed, name))) for name, own in self.ranges.items()
            }
        return plain(values | self.overrides)

    def for_run(self, hparams_seed: int, trial_seed: int) -> Hparams:
        """A run's values, checked one by one and together."""
        values = self.values(seed_hash(hparams_seed, trial_seed) if hparams_seed else None)
        for name, value in values.items():
            checked_value(name, self.entries[name], value)
        try:
            values = json.loads(json.dumps(values, allow_nan=False))
        except (TypeError, ValueError) as error:
            raise InputError(f"{self.cls.__name__}'s hyperparameters can't be stored as JSON: {error}") from error
        if issubclass(cls := self.cls, ChecksHparams):
            cls.check_hparams(values, self.dataset)
        return values


def space_of(
    cls: type, dataset: DatasetInfo, overrides: Mapping[str, Any] | None = None, add_ons: Sequence[type] = ()
) -> SearchSpace:
    return getattr(cls, "SEARCH_SPACE", SearchSpace)(cls, dataset, overrides, add_ons)


def _narrowed(general: Hparam, special: Hparam | None) -> Hparam:
    if special is None:
        return general
    return Hparam(special.default, special.draw, check=special.check or general.check)
