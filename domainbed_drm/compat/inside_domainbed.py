"""Our algorithms, and plugins, in DomainBed's own registries."""

import re
import shlex
import sys
from collections.abc import Callable, Iterable, Sequence
from functools import wraps
from typing import Any

from domainbed_drm.core.catalogue import CATALOGUE, DatasetInfo
from domainbed_drm.core.errors import InputError
from domainbed_drm.core.hparams import declared_hparams
from domainbed_drm.core.plugins.loading import load_plugins
from domainbed_drm.core.registry import ALGORITHMS, DATASETS, dataset_info
from domainbed_drm.core.spec.search import space_of

_added: dict[str, set[str]] = {"algorithms": set(), "datasets": set()}
_plugins: dict[str, None] = {}


def install(plugins: Iterable[str] = ()) -> list[str]:
    """Add every algorithm and dataset of ours that DomainBed lacks, those of `plugins` included.

    It wraps DomainBed's hyperparameters, launchers and loader, and edits no file. Returns the added algorithms' names.
    """
    from domainbed_drm.compat.clone import domainbed_module

    algorithms, datasets = domainbed_module("algorithms"), domainbed_module("datasets")
    _plugins.update(dict.fromkeys(load_plugins([plugins] if isinstance(plugins, str) else plugins)))
    for name in ALGORITHMS:
        if not hasattr(algorithms, name) and not getattr(ALGORITHMS[name], "FITS_ONCE", False):  # its loop only steps
            setattr(algorithms, name, _for_domainbeds_loop(ALGORITHMS[name]))
            algorithms.ALGORITHMS.append(name)
            _added["algorithms"].add(name)
    for name in DATASETS:
        if not hasattr(datasets, name):
            setattr(datasets, name, _with_domainbed_attributes(name))
            datasets.DATASETS.append(name)
            _added["datasets"].add(name)

    registry, launchers = domainbed_module("hparams_registry"), domainbed_module("command_launchers").REGISTRY
    registry._hparams = _once(_with_our_hparams, registry._hparams)
    launchers.update({name: _once(_starting_through_us, launcher) for name, launcher in launchers.items()})
    loader = domainbed_module("lib.fast_data_loader").InfiniteDataLoader
    loader.__init__ = _once(_refusing_to_hang, loader.__init__)
    return [name for name in ALGORITHMS if name in _added["algorithms"]]


def _once(wrap: Callable[[Any], Any], function: Any) -> Any:
    if not hasattr(function, "by_domainbed_drm"):
        function = wraps(function)(wrap(function))
        function.by_domainbed_drm = True
    return function


def _for_domainbeds_loop(cls: Any) -> type:
    def update(self: Any, minibatches: Any, unlabeled: Any = None) -> dict[str, float]:
        # Its loop can't store a mean of tensors as JSON.
        return {name: float(value) for name, value in cls.update(self, minibatches, unlabeled).items()}

    def build(self: Any, input_shape: Any, num_classes: int, num_domains: int, hparams: Any) -> None:
        from domainbed_drm.algorithms.base import Trainable

        if hparams.get("vit"):
            raise InputError(f'{cls.__name__} has no "vit" option; name a model, as in "backbone": "timm/NAME"')
        if getattr(cls, "setup", Trainable.setup) is not Trainable.setup:
            raise InputError(f"{cls.__name__} has a setup method, which DomainBed's loop never calls; use our train")
        if getattr(cls, "VIEWS", 1) != 1:
            raise InputError(f"{cls.__name__} asks for several views, and DomainBed's loop gives one; use our train")
        cls.__init__(self, input_shape, num_classes, num_domains, hparams)

    return type(cls.__name__, (cls,), {"__init__": build, "update": update, "__doc__": cls.__doc__})


def _with_domainbed_attributes(name: str) -> type:
    cls, info = DATASETS[name], dataset_info(name)
    members = {
        "N_STEPS": info.steps,
        "CHECKPOINT_FREQ": info.checkpoint_freq,
        "N_WORKERS": getattr(cls, "N_WORKERS", 0 if info.small_images else 8),
        "__len__": lambda self: len(info.domains),
    }
    return type(name, (cls,), members)


def _with_our_hparams(theirs: Callable[[str, str, int], dict[str, Any]]) -> Callable[..., dict[str, Any]]:
    def hparams(algorithm: str, dataset: str, random_seed: int) -> dict[str, Any]:
        from domainbed_drm.algorithms.base import Algorithm
        from domainbed_drm.compat.clone import known_as

        is_ours = dataset in _added["datasets"]
        info = dataset_info(dataset) if is_ours else CATALOGUE.get(dataset, DatasetInfo(dataset, ()))
        table = theirs(algorithm, known_as(info), random_seed)
        if algorithm not in _added["algorithms"] and not is_ours:
            return table
        cls = ALGORITHMS[algorithm] if algorithm in _added["algorithms"] else Algorithm
        space, declared = space_of(cls, info), declared_hparams(cls)
        defaults, drawn = space.values(), space.values(random_seed)
        for name in defaults:
            # What all algorithms share stays DomainBed's, so that ours compare with its ERM.
            is_own = declared.get(name) is not Algorithm.HPARAMS.get(name) or (is_ours and name in info.hparams)
            if is_own or (name not in table and cls is not Algorithm):
                table[name] = (defaults[name], drawn[name])
        return table

    return hparams


def _starting_through_us(launcher: Callable[[list[str]], Any]) -> Callable[[Sequence[str]], Any]:
    """A sweep starts each job as a fresh process, which would know nothing of `install`."""

    def launch(commands: Sequence[str]) -> Any:
        words = [sys.executable, "-m", "domainbed_drm.compat", "train", *(f"--plugin={p}" for p in _plugins)]
        start = re.compile(r"^\S+ -m domainbed\.scripts\.train\b")
        return launcher([start.sub(lambda _: shlex.join(words), command) for command in commands])

    return launch


def _refusing_to_hang(build: Callable[..., None]) -> Callable[..., None]:
    def checked(self: Any, dataset: Any, weights: Any, batch_size: int, *args: Any, **kwargs: Any) -> None:
        if weights is None and len(dataset) < batch_size:
            raise InputError(
                f"DomainBed's loader would wait for ever: batch_size {batch_size} exceeds a split's {len(dataset)} "
                "samples. Set a smaller one in --hparams"
            )
        build(self, dataset, weights, batch_size, *args, **kwargs)

    return checked
