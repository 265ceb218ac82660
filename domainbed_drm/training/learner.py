"""The algorithm of a run, and how many steps it has taken."""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch

from domainbed_drm.algorithms.base import Metrics, Minibatches, Trainable, Unlabeled
from domainbed_drm.algorithms.building import Blueprint
from domainbed_drm.core.errors import InputError, describe, log
from domainbed_drm.runtime.fingerprints import fingerprints, lost_since
from domainbed_drm.runtime.module_state import capture, restore
from domainbed_drm.training.numerics import compile_encoders, set_precision

TRIAL_STEPS = 8  # enough for methods that take turns, as DANN does


class Learner:
    def __init__(
        self,
        blueprint: Blueprint,
        device: torch.device,
        precision: str = "fp32",
        compiled: bool = False,
        output_dir: Path = Path(),
    ):
        self.view = blueprint.build(device, output_dir)
        self.algorithm: Trainable = self.view.algorithm
        self.compiled = compiled
        self.steps_here = 0  # in this process
        self.lost: list[str] = []  # the attributes that a resume couldn't bring back
        set_precision(self.algorithm, precision)
        if compiled:
            shapes = (blueprint.cls, blueprint.input_shape, blueprint.hparams["batch_size"], blueprint.num_domains)
            compile_encoders(self.algorithm, device, shapes)

    @property
    def steps_done(self) -> int:
        return self.view.step

    def step(self, minibatches: Minibatches, unlabeled: Unlabeled = None) -> Metrics:
        if self.compiled:
            torch.compiler.cudagraph_mark_step_begin()
        metrics = self.algorithm.update(minibatches, unlabeled)
        self.view.step += 1
        self.steps_here += 1
        return metrics

    def state_dict(self) -> dict[str, Any]:
        checksums = fingerprints(self.algorithm)
        return {"steps_done": self.steps_done, "algorithm": capture(self.algorithm), "fingerprints": checksums}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        restore(self.algorithm, state["algorithm"])
        self.view.step = state["steps_done"]
        self.lost = lost_since(state["fingerprints"], self.algorithm)


def can_compile(name: str, build: Callable[[], Learner], batches: Iterable[tuple[Minibatches, Unlabeled]]) -> bool:
    """Tried on a model that is thrown away, so that a failure leaves no half-made step."""
    try:
        trial = build()
        for batch in batches:
            trial.step(*batch)
    except (InputError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        log.warning("%s can't be compiled, and runs eagerly: %s", name, describe(error))
        return False
    return True
