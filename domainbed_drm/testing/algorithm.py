"""The checks of an algorithm."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from domainbed_drm.algorithms.base import Prediction, evaluating
from domainbed_drm.algorithms.building import trainable
from domainbed_drm.runtime.fingerprints import checksum
from domainbed_drm.testing.bench import CLASSES, DOMAINS, GOOD_ACCURACY, Bench, Trial, require_shape
from domainbed_drm.testing.verdicts import Unfit, Verdicts, require, require_fit, require_same, verdicts_of
from domainbed_drm.training.evaluation.predict_guard import PredictGuard

_MOST_STEPS = 300


def check_algorithm(cls: type, hparams: Mapping[str, Any] | None = None) -> None:
    """Raise Unfit, naming each check that `cls` fails. It needn't be registered."""
    require_fit(cls, run_checks(cls, hparams))


def run_checks(cls: type, hparams: Mapping[str, Any] | None = None) -> Verdicts:
    bench = Bench(cls, hparams)
    checks: dict[str, Callable[[], None]] = {
        "draws can be stored as JSON": bench.check_draws,
        "shapes": partial(_check_shapes, bench),
        "finite losses": partial(_check_losses, bench),
        "learns an easy task": partial(_check_learning, bench),
        "predict changes no state": partial(_check_predict, bench),
        "repeats under a seed": partial(bench.check_repeating, 13),
    }
    if trainable(cls).RESUMABLE:
        checks["resumes exactly"] = partial(bench.check_resuming, 13, stops=(5, 9))
    return verdicts_of(checks)


def _check_shapes(bench: Bench) -> None:
    for domains in (DOMAINS, 1):  # leave-one-out on three domains leaves one source
        trial = Trial(bench, _MOST_STEPS, domains).train(1)
        (metrics,) = trial.metrics
        require(isinstance(metrics, dict), f"update must return a dict, not {type(metrics).__name__}")
        for name, value in metrics.items():
            is_tensor = isinstance(value, Tensor) and value.dim() == 0 and not value.requires_grad
            is_number = is_tensor or isinstance(value, int | float | np.number)
            require(isinstance(name, str) and is_number, f"{name!r} must be a float or a detached 0-d tensor")
        for size in (5, 1):
            prediction = trial.infer(bench.batch(0, size)[0])
            outputs = {"predict": prediction.logits} | prediction.variants | _whole_split_variants(trial, prediction)
            for name, logits in outputs.items():
                require_shape(name, logits, (size, CLASSES))
            for name, values in prediction.diagnostics.items():
                require_shape(name, values, (size,))


def _whole_split_variants(trial: Trial, prediction: Prediction) -> dict[str, Tensor]:
    if prediction.kept is None:
        return {}
    sources: list[Any] = [[trial.infer(trial.bench.batch(1000, 64, d)[0]).kept] for d in range(trial.domains)]
    with evaluating(trial.algorithm):
        trial.algorithm.observe_validation(sources)
        return trial.algorithm.infer_split([prediction.kept], None).variants(prediction.kept)


def _check_losses(bench: Bench) -> None:
    trial = Trial(bench, _MOST_STEPS).train(10)
    for step, metrics in enumerate(trial.metrics):
        for name, value in metrics.items():
            require(torch.as_tensor(value).isfinite(), f"{name} is {value} at step {step}")
    require(trial.infer(bench.batch(0, 8)[0]).logits.isfinite().all(), "the logits aren't finite")


def _check_learning(bench: Bench) -> None:
    trial = Trial(bench, _MOST_STEPS)
    x, y = bench.batch(2000, 128, domain=1)
    for steps in range(20, _MOST_STEPS + 1, 20):
        trial.train(steps).calibrate()
        accuracy = (trial.infer(x).logits.argmax(dim=1) == y).float().mean()
        if accuracy >= GOOD_ACCURACY:
            return
    raise Unfit(f"accuracy is {accuracy:.0%} after {_MOST_STEPS} steps, where {GOOD_ACCURACY:.0%} is easy")


def _check_predict(bench: Bench) -> None:
    trial = Trial(bench, _MOST_STEPS).train(3)

    def weights() -> dict[str, int]:
        return {name: checksum(parameter) for name, parameter in trial.algorithm.named_parameters()}

    before = weights()
    trial.calibrate()
    require_same(before, weights(), "calibrate changed")
    guard = PredictGuard(trial.algorithm, trial.algorithm.predict, bench.batch(0, 8)[0])
    prediction = trial.infer(bench.batch(3000, 64)[0])
    guard.check()
    _whole_split_variants(trial, prediction)
    require_same(before, weights(), "scoring changed")
