"""The checks of a hook."""

import copy
from collections.abc import Mapping
from functools import partial
from typing import Any

from domainbed_drm.algorithms.base import evaluating
from domainbed_drm.algorithms.erm import ERM
from domainbed_drm.runtime.fingerprints import fingerprints
from domainbed_drm.testing.bench import CLASSES, Bench, Trial, require_shape
from domainbed_drm.testing.verdicts import Verdicts, require, require_fit, require_same, verdicts_of
from domainbed_drm.training.evaluation.predict_guard import PredictGuard

_STEPS = 130  # past the start of an average


def check_hook(cls: type, hparams: Mapping[str, Any] | None = None, algorithm: type = ERM) -> None:
    """Raise Unfit, naming each check that `cls` fails. It needn't be registered."""
    require_fit(cls, run_hook_checks(cls, hparams, algorithm))


def run_hook_checks(cls: type, hparams: Mapping[str, Any] | None = None, algorithm: type = ERM) -> Verdicts:
    bench = Bench(algorithm, hparams, [cls])
    return verdicts_of(
        {
            "draws can be stored as JSON": bench.check_draws,
            "leaves the algorithm as it is": partial(_check_algorithm_alone, bench),
            "its models predict, and change no state": partial(_check_models, bench),
            "repeats under a seed": partial(bench.check_repeating, _STEPS),
            "resumes exactly": partial(bench.check_resuming, _STEPS, stops=(7, 113)),
        }
    )


def _check_algorithm_alone(bench: Bench) -> None:
    without = copy.copy(bench)
    without.add_ons = ()
    alone, watched = (fingerprints(Trial(each, _STEPS).train(_STEPS).algorithm) for each in (without, bench))
    require_same(alone, watched, "with the hook, there is a difference in")


def _check_models(bench: Bench) -> None:
    for name, model in Trial(bench, _STEPS).train(_STEPS).hooks.models():
        guard = PredictGuard(model, model.predict, bench.batch(0, 8)[0])
        for size in (5, 1):
            with evaluating(model):
                logits = model.predict(bench.batch(3000, size)[0])
            require_shape(name, logits, (size, CLASSES))
            require(logits.isfinite().all(), f"the logits of {name} aren't finite")
        guard.check()
