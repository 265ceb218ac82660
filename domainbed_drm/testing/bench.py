"""An easy task, and the checks that algorithms, hooks and adapters share."""

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from domainbed_drm.algorithms.base import Algorithm, Metrics, Prediction, Predictor, evaluating
from domainbed_drm.algorithms.building import Blueprint, trainable
from domainbed_drm.core.catalogue import CATALOGUE
from domainbed_drm.core.hparams import BACKBONE_HPARAMS
from domainbed_drm.core.spec.run_spec import RunSpec
from domainbed_drm.core.spec.search import space_of
from domainbed_drm.core.store.records import Record, accuracy_key
from domainbed_drm.datasets.base import Batch
from domainbed_drm.hooks.base import Hook
from domainbed_drm.runtime.fingerprints import checksum, fingerprints
from domainbed_drm.runtime.module_state import Stateful
from domainbed_drm.runtime.randomness import seed_everything, side_stream
from domainbed_drm.runtime.run_view import DataAccess, RunView
from domainbed_drm.runtime.tensor_files import Unreadable
from domainbed_drm.testing.verdicts import Unfit, require, require_same
from domainbed_drm.training.checkpoint import ProcessState, load_checkpoint, save_checkpoint
from domainbed_drm.training.hook_runner import HookRunner
from domainbed_drm.training.learner import Learner

SHAPE, CLASSES, DOMAINS = (3, 28, 28), 4, 3
_CLASS_NAMES, _SOURCE_NAMES = ("apple", "bicycle", "cat", "door"), ("drawing", "photo", "statue")
GOOD_ACCURACY = 0.9
_RECORD_EVERY = 10
_TINY_RESNET = {"backbone": "timm/test_resnet", "backbone_weights": "random", "freeze_bn": False}


class Bench:
    """Each class is a fixed pattern, under noise and a brightness that differs by domain."""

    def __init__(self, cls: type, hparams: Mapping[str, Any] | None, add_ons: Sequence[type] = ()):
        self.cls, self.add_ons = cls, add_ons
        quick: dict[str, Any] = {"backbone": "mlp", "batch_size": 16} if issubclass(cls, Algorithm) else {}
        if any(getattr(own, need, False) for own in (cls, *add_ons) for need in ("READS_BLOCKS", "NEEDS_BATCH_NORM")):
            quick |= _TINY_RESNET
        given = quick | dict(hparams or {})
        self.backbone = {name: value for name, value in given.items() if name in BACKBONE_HPARAMS}
        self.hparams = space_of(cls, CATALOGUE["Debug28"], given, add_ons).values()
        coarse = torch.rand(CLASSES, SHAPE[0], 7, 7, generator=torch.Generator().manual_seed(0))
        levels = torch.linspace(0.25, 1, CLASSES)[:, None, None, None]  # for networks that pool over positions
        self.fits_once = getattr(cls, "FITS_ONCE", False)
        self.patterns = coarse[:, :, 0].flatten(1) if self.fits_once else F.interpolate(coarse * levels, size=SHAPE[1:])
        self.shape = tuple(self.patterns.shape[1:])

    def batch(self, seed: int, size: int, domain: int = 0, views: int = 1) -> Batch:
        """Each view has noise of its own."""
        generator = torch.Generator().manual_seed(seed * DOMAINS + domain)
        y = torch.randint(CLASSES, (size,), generator=generator)
        noise = torch.randn(views, size, *self.shape, generator=generator)
        x = self.patterns[y] + 0.1 * noise + 0.02 * domain
        return x[0] if views == 1 else torch.stack(list(x), dim=1), y

    def check_draws(self) -> None:
        for dataset in ("Debug28", "Debug224"):
            space = space_of(self.cls, CATALOGUE[dataset], self.backbone, self.add_ons)
            for seed in range(20):
                require(space.for_run(seed, 0) == space.for_run(seed, 0), "a draw must use only the stream it is given")

    def check_repeating(self, steps: int) -> None:
        first, second = (Trial(self, steps).outcome() for _ in range(2))
        require_same(first, second, "two runs with one seed differ in")

    def check_resuming(self, steps: int, stops: Sequence[int]) -> None:
        """The stops should share no factor, or a counter that wraps around could be at 0 at all of them."""
        unbroken = Trial(self, steps).outcome()
        for stop in stops:
            with tempfile.TemporaryDirectory() as folder:
                save_checkpoint(Path(folder, "state"), "", Trial(self, steps).train(stop).parts())
                resumed = Trial(self, steps)
                try:
                    load_checkpoint(Path(folder, "state"), "", resumed.parts())
                except Unreadable as error:
                    raise Unfit(f"its checkpoint can't be loaded: {error}") from error
            advice = "keep state in buffers, or in attributes that have a state_dict"
            require_same(unbroken, resumed.outcome(), f"{advice}; after a resume there is a difference in")


class Trial:
    """A short run on the bench, through the parts of a real one."""

    def __init__(self, bench: Bench, steps: int, domains: int = DOMAINS):
        self.bench, self.domains = bench, domains
        seed_everything(0)
        names = "", _CLASS_NAMES, _SOURCE_NAMES[:domains]
        blueprint = Blueprint(bench.cls, bench.shape, CLASSES, domains, bench.hparams, steps, *names)
        access = DataAccess(self._validation_loss, lambda steps: ((self._minibatches(step), None) for step in steps))
        self.learner = Learner(blueprint, torch.device("cpu"), access=access)
        self.algorithm = self.learner.algorithm
        hooks = {cls.__name__: cls for cls in bench.add_ons if issubclass(cls, Hook)}
        self.hooks = HookRunner(hooks, self.learner.view, bench.hparams, 0)
        self.metrics: list[Metrics] = []

    def parts(self) -> dict[str, Stateful]:
        return {"learner": self.learner, "hooks": self.hooks, "process": ProcessState()}

    def train(self, until: int) -> Self:
        if self.bench.fits_once:
            self.metrics = [self.learner.fit([self.bench.batch(0, 64, domain) for domain in range(self.domains)])]
            return self
        for step in range(self.learner.steps_done, until):
            self.metrics.append(self.learner.step(self._minibatches(step, trainable(self.bench.cls).VIEWS)))
            self.hooks.after_step(is_before_record=step % _RECORD_EVERY == 0)
            if self.hooks.hooks and step % _RECORD_EVERY == 0:
                self.hooks.on_record(self._record(step))
        return self

    def calibrate(self) -> None:
        with side_stream(1), evaluating(self.algorithm):
            self.algorithm.calibrate([[self.bench.batch(1000, 64, domain)[0]] for domain in range(self.domains)])

    def infer(self, x: Tensor) -> Prediction:
        with side_stream(2), evaluating(self.algorithm):
            self.algorithm.predict(x)
            return self.algorithm.infer(x)

    def outcome(self) -> dict[str, int]:
        """At the last step. It has plain attributes too, since a counter may matter only in a far longer run."""
        self.train(self.learner.view.total_steps)
        x, _ = self.bench.batch(0, 8)
        found = fingerprints(self.algorithm) | {"the logits": checksum(self.infer(x).logits)}
        for name, hook in self.hooks.hooks.items():
            found |= {f"{name}.{path}": value for path, value in fingerprints(hook).items()}
        for name, model in self.hooks.models():
            with side_stream(2), evaluating(model):
                found[f"the logits of {name}"] = checksum(model.predict(x))
        return found

    def _minibatches(self, step: int, views: int = 1) -> list[Batch]:
        size = self.bench.hparams["batch_size"]
        return [self.bench.batch(step, size, domain, views) for domain in range(self.domains)]

    def _accuracy(self, model: Predictor, domain: int) -> float:
        x, y = self.bench.batch(2000, 32, domain)
        with side_stream(2), evaluating(model):
            return (model.predict(x).argmax(dim=1) == y).float().mean().item()

    def _validation_loss(self, view: RunView, augmented: bool) -> float:
        x, y = self.bench.batch(2000, 32)
        return F.cross_entropy(self.infer(x).logits, y).item()

    def _record(self, step: int) -> Record:
        """With a real record's main keys. The last domain stands for a held-out one."""

        def accuracies(model: Predictor) -> dict[str, float]:
            by_domain = [self._accuracy(model, domain) for domain in range(DOMAINS)]
            return {accuracy_key(d, part): value for d, value in enumerate(by_domain) for part in ("in", "out")}

        spec = RunSpec(dataset="Debug28", test_envs=(DOMAINS - 1,), output_dir=tempfile.gettempdir())
        record: Record = {name: float(value) for name, value in self.metrics[-1].items()}
        record |= {"step": step, "args": spec.args(), "hparams": self.bench.hparams, "domains": spec.info.domains}
        record["variants"] = {name: accuracies(model) for name, model in self.hooks.models()}
        return record | {"diagnostics": {}} | accuracies(self.algorithm)


def require_shape(name: str, output: object, shape: tuple[int, ...]) -> None:
    found = tuple(output.shape) if isinstance(output, Tensor) else type(output).__name__
    require(found == shape, f"{name} must have the shape {shape} on {shape[0]} samples, and has {found}")
