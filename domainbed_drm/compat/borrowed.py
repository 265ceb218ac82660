"""DomainBed's algorithms in our sweeps, as `domainbed:NAME`."""

from collections.abc import Mapping
from functools import cache, partial
from typing import Any

from domainbed_drm.algorithms.base import Algorithm
from domainbed_drm.compat.clone import domainbed_module, known_as
from domainbed_drm.core.catalogue import DatasetInfo
from domainbed_drm.core.errors import InputError, unknown
from domainbed_drm.core.hparams import Hparam, Hparams
from domainbed_drm.core.seeding import plain
from domainbed_drm.core.spec.search import SearchSpace
from domainbed_drm.networks.backbone import refuse_contradictions

# Ours, so that one table compares like with like.
_OUR_DEFAULTS = ("resnet50_augmix", "freeze_bn")
# DomainBed builds its own networks and optimizers, so these can't differ from their defaults.
_NOT_HONOURED = ("backbone", "backbone_weights", "freeze_backbone", "image_size", "optimizer")
_SAMPLE_SEEDS = 200


@cache
def _table(name: str, dataset: str, seed: int) -> dict[str, tuple[Any, Any]]:
    """Each hyperparameter's default and draw."""
    return plain(domainbed_module("hparams_registry")._hparams(name, dataset, seed))


class BorrowedSpace(SearchSpace):
    """DomainBed draws a whole set from one seed. Single draws serve only to show types and ranges."""

    def declare(self, frozen: bool) -> dict[str, Hparam]:
        self._theirs = partial(_table, self.cls.__name__.partition(":")[2], known_as(self.dataset))
        entries = SearchSpace(Algorithm, DatasetInfo("", (), self.dataset.small_images)).entries
        self._drawn = [name for name in self._theirs(0) if name not in _OUR_DEFAULTS]
        for name in self._drawn:
            check = entries[name].check if name in entries else None
            entries[name] = Hparam(self._theirs(0)[name][0], partial(self._sample, name), check=check)
        for name in _NOT_HONOURED:
            if name not in self._drawn:  # a fork may have an option of that name
                entries[name] = Hparam(entries[name].default, check=partial(self._refuse, entries[name].default))
        return entries

    def draws(self, seed: int) -> Hparams:
        return {name: self._theirs(seed)[name][1] for name in self._drawn}

    def _sample(self, name: str, stream: Any) -> Any:
        return self._theirs(int(stream.randint(_SAMPLE_SEEDS)))[name][1]

    def _refuse(self, default: Any, value: Any) -> None:
        if value not in (default, "auto"):
            raise ValueError(
                f"{self.cls.__name__} can't honour it, since DomainBed builds its own networks and optimizers"
            )


@cache
def borrowed_algorithm(reference: str) -> type:
    name = reference.removeprefix("domainbed:")
    algorithms = domainbed_module("algorithms")
    base = algorithms.Algorithm
    known = [n for n, value in vars(algorithms).items() if isinstance(value, type) and issubclass(value, base)]
    if name not in known or name == "Algorithm":
        raise unknown("algorithm of DomainBed", name, algorithms.ALGORITHMS)

    def check_hparams(hparams: Mapping[str, Any], dataset: DatasetInfo) -> None:
        refuse_contradictions(hparams, dataset.small_images)
        if hparams["batch_size"] < 2 and name in ("IRM", "IB_IRM", "CORAL"):
            raise InputError(f"domainbed:{name} needs a batch_size of at least 2")

    members = {
        "__doc__": getattr(algorithms, name).__doc__,
        "RESUMABLE": False,  # several keep state outside their state_dict
        "SEARCH_SPACE": BorrowedSpace,
        "check_hparams": staticmethod(check_hparams),
    }
    return type(f"domainbed:{name}", (getattr(algorithms, name),), members)
