"""Tells an author in seconds whether an algorithm is fit for a sweep."""

import math
import tempfile
import traceback
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from domainbed_drm.algorithms.base import Algorithm, evaluating
from domainbed_drm.datasets.catalogue import CATALOGUE
from domainbed_drm.errors import abridged, describe
from domainbed_drm.hparams import space_of
from domainbed_drm.randomness import get_streams, seed_everything, set_streams, side_stream
from domainbed_drm.training.evaluation import infer
from domainbed_drm.training.state import capture, restore
from domainbed_drm.training.tensor_files import Unreadable, load_tensors, save_tensors

SHAPE, CLASSES, DOMAINS = (3, 28, 28), 4, 3
_MOST_STEPS, _GOOD_ACCURACY = 300, 0.9


class Unfit(AssertionError):
    """An algorithm failed one or more checks."""


def check_algorithm(cls: type, hparams: Mapping[str, Any] | None = None) -> None:
    """Raise Unfit, naming each check that `cls` fails. It needn't be registered."""
    if failures := [f"{title}: {problem}" for title, problem in run_checks(cls, hparams) if problem]:
        raise Unfit("\n  ".join([f"{cls.__name__} is not fit for a sweep:", *failures]))


def run_checks(cls: type, hparams: Mapping[str, Any] | None = None) -> Iterator[tuple[str, str]]:
    """Each check's title, and what is wrong, or nothing."""
    bench = _Bench(cls, hparams or {})
    checks: dict[str, Callable[[], None]] = {
        "draws can be stored as JSON": bench.check_draws,
        "shapes": bench.check_shapes,
        "finite losses": bench.check_losses,
        "learns an easy task": bench.check_learning,
        "predict changes no state": bench.check_predict,
        "repeats under a seed": bench.check_repeating,
    }
    if getattr(cls, "RESUMABLE", True):
        checks["resumes exactly"] = bench.check_resuming
    for title, check in checks.items():
        threads, problem = torch.get_num_threads(), ""
        torch.set_num_threads(1)
        try:
            with side_stream(0):
                check()
        except Unfit as error:
            problem = str(error)
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)
            place = [frame for frame in frames if not frame.filename.startswith(torch.__path__[0])][-1]
            problem = f"{describe(error)} ({place.filename}, line {place.lineno})"
        finally:
            torch.set_num_threads(threads)
        yield title, problem


def _require(condition: object, problem: str) -> None:
    if not condition:
        raise Unfit(problem)


class _Bench:
    """An easy task: each class is a fixed pattern, under noise and a brightness that differs by domain."""

    def __init__(self, cls: type, hparams: Mapping[str, Any]):
        self.cls = cls
        quick = {"backbone": "mlp", "batch_size": 16} if issubclass(cls, Algorithm) else {}
        self.space = space_of(cls, CATALOGUE["Debug28"], quick | dict(hparams))
        coarse = torch.rand(CLASSES, SHAPE[0], 7, 7, generator=torch.Generator().manual_seed(0))
        levels = torch.linspace(0.25, 1, CLASSES)[:, None, None, None]  # for networks that pool over positions
        self.patterns = nn.functional.interpolate(coarse * levels, size=SHAPE[1:])

    def build(self, domains: int = DOMAINS) -> Any:
        seed_everything(0)
        return self.cls(SHAPE, CLASSES, domains, self.space.values())

    def batch(self, seed: int, domain: int, size: int) -> tuple[Tensor, Tensor]:
        generator = torch.Generator().manual_seed(seed * DOMAINS + domain)
        y = torch.randint(CLASSES, (size,), generator=generator)
        return self.patterns[y] + 0.1 * torch.randn(size, *SHAPE, generator=generator) + 0.02 * domain, y

    def train(self, algorithm: Any, steps: range, domains: int = DOMAINS) -> list[Any]:
        size = self.space.values()["batch_size"]
        return [algorithm.update([self.batch(step, d, size) for d in range(domains)]) for step in steps]

    def calibrate(self, algorithm: Any) -> None:
        if hasattr(algorithm, "calibrate"):
            with side_stream(1), evaluating(algorithm):
                algorithm.calibrate([[self.batch(1000, domain, 64)[0]] for domain in range(DOMAINS)])

    def predict(self, algorithm: Any, x: Tensor) -> Any:
        with side_stream(2), evaluating(algorithm):
            algorithm.predict(x)
            return infer(algorithm, x)

    def check_draws(self) -> None:
        for dataset in ("Debug28", "Debug224"):
            space = space_of(self.cls, CATALOGUE[dataset])
            for seed in range(20):
                _require(
                    space.for_run(seed, 0) == space.for_run(seed, 0), "a draw must use only the stream it is given"
                )

    def check_shapes(self) -> None:
        for domains in (DOMAINS, 1):  # leave-one-out on three domains leaves one source
            algorithm = self.build(domains)
            (metrics,) = self.train(algorithm, range(1), domains)
            _require(isinstance(metrics, dict), f"update must return a dict, not {type(metrics).__name__}")
            for name, value in metrics.items():
                is_tensor = isinstance(value, Tensor) and value.dim() == 0 and not value.requires_grad
                is_number = is_tensor or isinstance(value, int | float | np.number)
                _require(isinstance(name, str) and is_number, f"{name!r} must be a float or a detached 0-d tensor")
            for size in (5, 1):
                prediction = self.predict(algorithm, self.batch(0, 0, size)[0])
                outputs: list[tuple[str, Any, tuple[int, ...]]] = [
                    (name, z, (size, CLASSES))
                    for name, z in ({"predict": prediction.logits} | prediction.variants).items()
                ]
                outputs += [(name, values, (size,)) for name, values in prediction.diagnostics.items()]
                for name, output, shape in outputs:
                    found = tuple(output.shape) if isinstance(output, Tensor) else type(output).__name__
                    _require(found == shape, f"{name} must have the shape {shape} on {size} samples, and has {found}")

    def check_losses(self) -> None:
        algorithm = self.build()
        for step, metrics in enumerate(self.train(algorithm, range(10))):
            for name, value in metrics.items():
                _require(torch.as_tensor(value).isfinite(), f"{name} is {value} at step {step}")
        _require(self.predict(algorithm, self.batch(0, 0, 8)[0]).logits.isfinite().all(), "the logits aren't finite")

    def check_learning(self) -> None:
        algorithm = self.build()
        x, y = self.batch(2000, 1, 128)
        for start in range(0, _MOST_STEPS, 20):
            self.train(algorithm, range(start, start + 20))
            self.calibrate(algorithm)
            accuracy = (self.predict(algorithm, x).logits.argmax(dim=1) == y).float().mean()
            if accuracy >= _GOOD_ACCURACY:
                return
        raise Unfit(f"accuracy is {accuracy:.0%} after {_MOST_STEPS} steps, where {_GOOD_ACCURACY:.0%} is easy")

    def check_predict(self) -> None:
        algorithm = self.build()
        self.train(algorithm, range(3))
        weights = _fingerprints(dict(algorithm.named_parameters()))
        self.calibrate(algorithm)
        _same(weights, _fingerprints(dict(algorithm.named_parameters())), "calibrate changed")
        before = _state(algorithm)
        self.predict(algorithm, self.batch(3000, 0, 64)[0])
        _same(before, _state(algorithm), "predicting changed")

    def check_repeating(self) -> None:
        first, second = (self._outcome(self.build(), range(6)) for _ in range(2))
        _same(first, second, "two runs with one seed differ in")

    def check_resuming(self) -> None:
        algorithm = self.build()
        self.train(algorithm, range(5))
        with tempfile.TemporaryDirectory() as folder:
            save_tensors(Path(folder, "state"), {"algorithm": capture(algorithm), "streams": get_streams()})
            try:
                saved = load_tensors(Path(folder, "state"))
            except Unreadable as error:
                raise Unfit(f"its checkpoint can't be loaded: {error}") from error
        unbroken = self._outcome(algorithm, range(5, 11))
        resumed = self.build()
        restore(resumed, saved["algorithm"])
        set_streams(saved["streams"])
        problem = "keep state in buffers, parameters or optimizers; after a resume there is a difference in"
        _same(unbroken, self._outcome(resumed, range(5, 11)), problem)

    def _outcome(self, algorithm: Any, steps: range) -> dict[str, object]:
        self.train(algorithm, steps)
        logits = self.predict(algorithm, self.batch(0, 0, 8)[0]).logits
        return _state(algorithm) | _fingerprints({"the logits": logits})


def _state(algorithm: nn.Module) -> dict[str, object]:
    """Plain attributes too, since a counter may matter only at a step that no quick check reaches."""
    plain = {
        f"{prefix}.{name}".lstrip("."): value
        for prefix, module in algorithm.named_modules()
        for name, value in (vars(module) | module._buffers).items()
        if name not in vars(nn.Module())
    }
    return _fingerprints(plain | algorithm.state_dict())


def _fingerprints(values: Mapping[str, Any]) -> dict[str, object]:
    def fingerprint(value: Any) -> object:
        if isinstance(value, Tensor):
            return value.detach().flatten().contiguous().view(torch.uint8).numpy().tobytes()
        if isinstance(value, np.ndarray | np.generic):
            return value.tobytes()
        if isinstance(value, list | tuple | dict):
            return [fingerprint(item) for item in (value.values() if isinstance(value, dict) else value)]
        if isinstance(value, float) and math.isnan(value):
            return "nan"
        return value if isinstance(value, int | float | str) else None

    return {name: fingerprint(value) for name, value in values.items()}


def _same(a: Mapping[str, object], b: Mapping[str, object], problem: str) -> None:
    differing = [name for name in {**a, **b} if a.get(name) != b.get(name)]
    _require(not differing, f"{problem} {abridged(differing, 3)}")
