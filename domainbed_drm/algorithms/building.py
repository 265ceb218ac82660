"""From an algorithm's class to an object that is ready for its first step."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import torch

from domainbed_drm.algorithms.base import OPTIMIZERS, Algorithm, Trainable
from domainbed_drm.core.catalogue import spelled_out
from domainbed_drm.core.errors import InputError
from domainbed_drm.core.hparams import Hparams, Values, declared_hparams
from domainbed_drm.networks.blocks import blocks_of
from domainbed_drm.networks.encoder import encoders_of
from domainbed_drm.runtime.module_state import stateful_attributes
from domainbed_drm.runtime.run_view import DataAccess, RunView


@dataclass(frozen=True)
class Blueprint:
    cls: type
    input_shape: tuple[int, ...]
    num_classes: int
    num_domains: int
    hparams: Hparams
    total_steps: int
    dataset: str
    classes: Sequence[str]
    sources: Sequence[str]

    def build(
        self, device: torch.device | str = "cpu", output_dir: Path = Path(), access: DataAccess | None = None
    ) -> RunView:
        hparams = Values(self.cls, copy.deepcopy(self.hparams))
        algorithm = trainable(self.cls)(self.input_shape, self.num_classes, self.num_domains, hparams)
        names = tuple(self.classes), spelled_out(self.dataset, self.sources)
        run = RunView(algorithm.to(device), self.total_steps, *names, output_dir=output_dir, access=access)
        if type(algorithm).setup is not Trainable.setup:
            algorithm.setup(run)
            algorithm.to(device)  # for what setup has made
        run.is_set_up = True
        self._refuse_other_optimizer(algorithm)
        if algorithm.READS_BLOCKS:
            for encoder in encoders_of(algorithm):
                blocks_of(encoder)  # refuses now, and not at the first step
        return run

    def _refuse_other_optimizer(self, algorithm: Trainable) -> None:
        """The runs of an algorithm that makes its own would be listed under an optimizer that they never used."""
        wanted = self.hparams.get("optimizer", "adam")
        if wanted == "adam" or declared_hparams(self.cls).get("optimizer") is not Algorithm.HPARAMS["optimizer"]:
            return
        if not any(isinstance(value, OPTIMIZERS[wanted]) for value in stateful_attributes(algorithm).values()):
            raise InputError(
                f'{self.cls.__name__} makes its own optimizer, so it can\'t honour "optimizer": "{wanted}". '
                "Make it with domainbed_drm.algorithms.parts.make_optimizer"
            )


@cache
def trainable(cls: type) -> Any:
    """The class, with our defaults for the optional methods that it lacks."""
    return cls if issubclass(cls, Trainable) else type(cls.__name__, (cls, Trainable), {})
