"""What an adapter is."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from domainbed_drm.algorithms.base import Trainable
from domainbed_drm.core.hparams import Hparam, Hparams, Values, declared_hparams
from domainbed_drm.core.seeding import plain, seed_hash

DRAWS = 8  # of an adapter's hyperparameters, for a model that was trained without it


@dataclass(frozen=True)
class Sources:
    """The sources' splits, each as (x, y) batches that are loaded when asked for. The scored split is never one."""

    training: Sequence[Iterable[tuple[Tensor, Tensor]]]  # one for each source
    validation: Sequence[Iterable[tuple[Tensor, Tensor]]]  # a source fewer where that of one is being scored
    num_classes: int


class Adapter:
    """Built anew for each split, on a copy of the model in evaluation mode. It never sees a label of that split."""

    HPARAMS: ClassVar[dict[str, Hparam]] = {}
    BATCH_SIZE: ClassVar[int] = 32  # fixed, since a method that learns as it goes depends on it
    NEEDS_BATCH_NORM: ClassVar[bool] = False  # so `check adapter` tries it on a small ResNet, and not on an MLP
    NEEDS_LINEAR_HEAD: ClassVar[bool] = False  # so an algorithm such as GradientBoosting runs without it
    TAKES_LABELS: ClassVar[bool] = False  # it gets a further row NAME@N for each N of --target_labels
    NEEDS_LABELS: ClassVar[bool] = False  # and it has no row without them

    def __init__(self, model: Trainable, hparams: Mapping[str, Any]):
        self.model = model
        self.hparams = Values(type(self), hparams)

    def observe_sources(self, sources: Sources) -> None:
        """A look at labelled data of the sources, before `fit`."""

    def observe_labels(self, batches: Iterable[tuple[Tensor, Tensor]]) -> None:
        """A look at a few labelled samples of the held-out domain, before `fit`, if this row has any."""

    def fit(self, batches: Iterable[Tensor]) -> None:
        """A look at all the split's inputs, before any is predicted."""

    def predict(self, x: Tensor) -> Tensor:
        """Logits. It may keep state; gradients need `torch.enable_grad()`."""
        return self.model.predict(x)


@torch.no_grad()
def build_adapter(cls: type[Adapter], algorithm: Trainable, hparams: Hparams) -> Adapter:
    model = copy.deepcopy(algorithm)
    model.eval()
    return cls(model, copy.deepcopy(hparams))


@torch.no_grad()
def fitted_adapter(
    cls: type[Adapter],
    algorithm: Trainable,
    hparams: Hparams,
    sources: Sources,
    inputs: Iterable[Tensor],
    labelled: Sequence[tuple[Tensor, Tensor]] = (),
) -> Adapter:
    adapter = build_adapter(cls, algorithm, hparams)
    adapter.observe_sources(sources)
    if labelled:
        adapter.observe_labels(labelled)
    adapter.fit(inputs)
    return adapter


def settings_to_try(cls: type[Adapter], hparams: Mapping[str, Any]) -> list[Hparams]:
    """Values for the hyperparameters that `hparams` leaves open. The defaults come first, and so win a tie."""
    open_ones = {name: own for name, own in declared_hparams(cls).items() if name not in hparams}
    grids = {name: _default_first(own.default, own.candidates) for name, own in open_ones.items() if own.candidates}
    drawn = {name: own for name, own in open_ones.items() if own.draw and not own.candidates}
    draws = [
        {name: plain(own.draw(np.random.RandomState(seed_hash(seed, name)))) for name, own in drawn.items() if own.draw}
        for seed in range(DRAWS)
    ]
    draws = _default_first({name: own.default for name, own in drawn.items()}, draws)
    return [draw | dict(zip(grids, values, strict=True)) for draw in draws for values in product(*grids.values())]


def _default_first(default: Any, values: Iterable[Any]) -> list[Any]:
    distinct = [default]
    for value in values:
        if value not in distinct:
            distinct.append(value)
    return distinct
