"""The algorithm of a run, and how many steps it has taken."""

import copy
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

import torch

from domainbed_drm.algorithms.base import Metrics, Minibatches, Trainable, Unlabeled, evaluating
from domainbed_drm.algorithms.building import Blueprint
from domainbed_drm.algorithms.fit_once import FitsOnce
from domainbed_drm.core.errors import InputError, describe, log
from domainbed_drm.core.hparams import Hparams
from domainbed_drm.core.registry import ALGORITHMS
from domainbed_drm.core.spec.run_spec import RunSpec
from domainbed_drm.runtime.fingerprints import fingerprints, lost_since
from domainbed_drm.runtime.module_state import capture, load_weights, plain_numbers, restore, set_numbers
from domainbed_drm.runtime.randomness import side_stream
from domainbed_drm.runtime.run_view import DataAccess
from domainbed_drm.training.batches.run_data import RunData
from domainbed_drm.training.numerics import compile_encoders, set_precision

TRIAL_STEPS = 8  # enough for methods that take turns, as DANN does


def blueprint_of(spec: RunSpec, hparams: Hparams, data: RunData) -> Blueprint:
    sources = [spec.info.domains[domain] for domain in spec.sources]
    sizes = data.input_shape, len(data.classes), len(sources)
    return Blueprint(ALGORITHMS[spec.algorithm], *sizes, hparams, spec.steps, spec.info.name, data.classes, sources)


class Learner:
    def __init__(
        self,
        blueprint: Blueprint,
        device: torch.device,
        precision: str = "fp32",
        compiled: bool = False,
        output_dir: Path = Path(),
        access: DataAccess | None = None,
    ):
        self.view = blueprint.build(device, output_dir, access)
        self.algorithm: Trainable = self.view.algorithm
        self.compiled = compiled
        self.steps_here = 0  # in this process
        self.lost: list[str] = []  # the attributes that a resume couldn't bring back
        set_precision(self.algorithm, precision)
        if compiled:
            if self.algorithm.READS_BLOCKS:
                raise NotImplementedError("it works between the blocks of its backbone")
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

    def fit(self, sources: Minibatches) -> Metrics:
        """For an algorithm that fits once. Its one record stands where a first step's would."""
        reloaded = copy.deepcopy(self.algorithm)
        metrics = cast(FitsOnce, self.algorithm).fit(sources)
        self.view.step = 1
        load_weights(reloaded, self.algorithm.state_dict())
        set_numbers(reloaded, plain_numbers(self.algorithm))
        if not _predict_alike(self.algorithm, reloaded, sources[0][0][:64]):
            raise InputError(
                f"{type(reloaded).__name__} keeps what it learns in a plain attribute, which its model file would "
                "lack. Make that a buffer in __init__, with self.register_buffer"
            )
        return metrics or {}

    def state_dict(self) -> dict[str, Any]:
        checksums = fingerprints(self.algorithm)
        return {"steps_done": self.steps_done, "algorithm": capture(self.algorithm), "fingerprints": checksums}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        restore(self.algorithm, state["algorithm"])
        self.view.step = state["steps_done"]
        self.lost = lost_since(state["fingerprints"], self.algorithm)


def _predict_alike(fitted: Trainable, reloaded: Trainable, x: torch.Tensor) -> bool:
    with side_stream(0), evaluating(fitted):
        logits = fitted.predict(x)
    with side_stream(0), evaluating(reloaded), suppress(Exception):  # what it lacks can make it fail in any way
        return torch.allclose(reloaded.predict(x), logits, equal_nan=True)
    return False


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
