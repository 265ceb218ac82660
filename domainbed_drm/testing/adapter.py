"""The checks of an adapter."""

from collections.abc import Mapping
from functools import cache
from typing import Any

import torch
from torch import Tensor

from domainbed_drm.adapters.base import Sources, fitted_adapter
from domainbed_drm.algorithms.base import Trainable, evaluating
from domainbed_drm.algorithms.erm import ERM
from domainbed_drm.runtime.fingerprints import checksum
from domainbed_drm.runtime.randomness import side_stream
from domainbed_drm.testing.bench import CLASSES, DOMAINS, GOOD_ACCURACY, Bench, Trial, require_shape
from domainbed_drm.testing.verdicts import Verdicts, require, require_fit, verdicts_of

_STEPS = 100


def check_adapter(cls: type, hparams: Mapping[str, Any] | None = None, algorithm: type = ERM) -> None:
    """Raise Unfit, naming each check that `cls` fails. It needn't be registered."""
    require_fit(cls, run_adapter_checks(cls, hparams, algorithm))


def run_adapter_checks(cls: Any, hparams: Mapping[str, Any] | None = None, algorithm: type = ERM) -> Verdicts:
    bench = Bench(algorithm, hparams, [cls])

    training, validation = ([[bench.batch(seed, 64, domain)] for domain in range(DOMAINS)] for seed in (1000, 1001))
    sources = Sources(training, validation, CLASSES)
    labelled = [bench.batch(1002, 32)] if cls.TAKES_LABELS else []

    @cache
    def trained() -> Trainable:
        trial = Trial(bench, _STEPS).train(_STEPS)
        trial.calibrate()
        return trial.algorithm

    def adapted(seed: int, size: int) -> tuple[Tensor, Tensor]:
        """The logits and labels of a made-up split."""
        model, (x, y) = trained(), bench.batch(seed, size)
        batches = x.split(cls.BATCH_SIZE)
        with side_stream(0), torch.no_grad():
            adapter = fitted_adapter(cls, model, bench.hparams, sources, batches, labelled)
            logits = [adapter.predict(batch) for batch in batches]
        for batch, own in zip(batches, logits, strict=True):
            require_shape("predict", own, (len(batch), CLASSES))
        return torch.cat(logits), y

    def check_shapes() -> None:
        logits, _ = adapted(3000, cls.BATCH_SIZE + 1)  # a split's last batch may have one sample
        require(logits.isfinite().all(), "the logits aren't finite")
        are_probabilities = logits.min() >= 0 and torch.allclose(logits.sum(dim=1).float(), torch.ones(len(logits)))
        require(not are_probabilities, "predict gives probabilities, and must give logits; take their logarithm")

    def check_accuracy() -> None:
        logits, y = adapted(2000, 256)
        accuracy = (logits.argmax(dim=1) == y).float().mean()
        with evaluating(trained()):
            before = (trained().predict(bench.batch(2000, 256)[0]).argmax(dim=1) == y).float().mean()
        require(accuracy >= GOOD_ACCURACY * before, f"accuracy is {accuracy:.0%}, and {before:.0%} without adapting")

    def check_isolation() -> None:
        first, _, again = (adapted(seed, 96)[0] for seed in (3000, 3001, 3000))
        require(checksum(first) == checksum(again), "a split gives other logits the second time; keep state in self")

    return verdicts_of(
        {
            "draws can be stored as JSON": bench.check_draws,
            "shapes and finite logits": check_shapes,
            "keeps an easy task": check_accuracy,
            "one split changes no other": check_isolation,
        }
    )
