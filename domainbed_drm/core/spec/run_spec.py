"""What one run is asked to do: the flags of `train`, as a value."""

import json
import math
import os
import shlex
import sys
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, Self

from domainbed_drm.core.best_step import Selection
from domainbed_drm.core.catalogue import DatasetInfo
from domainbed_drm.core.errors import InputError, log
from domainbed_drm.core.registry import ADAPTERS, ALGORITHMS, DATASETS, HOOKS, absolute_reference, dataset_info
from domainbed_drm.core.seeding import seed_hash
from domainbed_drm.core.spec.corrections import corrections_of
from domainbed_drm.core.spec.options import (
    JSON,
    NAME,
    PATH,
    SWITCH,
    Affects,
    Several,
    Value,
    accepted,
    choice,
    matching,
    option,
    options_of,
    whole,
)
from domainbed_drm.core.spec.search import SearchSpace, space_of
from domainbed_drm.core.store.files import digest_of, sha256_of
from domainbed_drm.core.store.records import recorded_steps
from domainbed_drm.core.warm import kept_warm

# From the narrowest to the widest.
EVAL_MODES = ("selected", "needed", "all")
PRECISIONS = ("fp32", "tf32", "bf16")
SEED = whole(0, 2**32 - 1)
_TASKS = ("domain_generalization", "domain_adaptation")
_DOMAINS = Several(Value(int, "a domain's index", metavar="I"), may_be_empty=False, replaces=True)
_SOME = Value(float, "a fraction above 0 and below 1, such as 0.2", lambda value: 0 < value < 1, "F")
_SOME_OR_NONE = Value(float, "a fraction from 0 to below 1", lambda value: 0 <= value < 1, "F")
_GIGABYTES = Value(float, "a number of gigabytes, 0 or more", lambda value: 0 <= value < 1e9, "GB")
_SECONDS = Value(float, "a number of seconds, 0 or more", lambda value: 0 <= value < math.inf, "S")
_DEVICE = matching(r"auto|cpu|cuda(:\d+)?", "auto, cpu, cuda or cuda:N", "DEVICE")
_SEARCH = """ranges to draw hyperparameters from, as in {"lr": {"log_uniform": [1e-5, 1e-3]}}"""
DATASET_HELP = "a name, folder:PATH, manifest:FILE, table:FILE or arrays:FILE.npz"
_DATASET_OPTIONS = """how to read your own data, as in {"label": "disease", "domain": "hospital"}"""
LABELS_HELP = "numbers of labels of the held-out domain, for the adapters that take some"
_PLUGIN = Value(str, "a file or a module", bool, "FILE_OR_MODULE")


@dataclass(frozen=True, kw_only=True)
class RunSpec:
    PROGRAM: ClassVar[tuple[str, ...]] = ("domainbed_drm.train",)

    dataset: str = option("ColoredDigits", NAME, DATASET_HELP, Affects.PLACE)
    dataset_options: Mapping[str, Any] = option({}, JSON, _DATASET_OPTIONS)
    algorithm: str = option("ERM", NAME, "the method to train", Affects.PLACE)
    test_envs: tuple[int, ...] = option((0,), _DOMAINS, "the held-out domains, by index", Affects.PLACE)
    hparams: Mapping[str, Any] = option({}, JSON, "hyperparameters to fix, as a JSON object", Affects.NUMBERS)
    search: Mapping[str, Any] = option({}, JSON, _SEARCH, Affects.NUMBERS)
    hparams_seed: int = option(0, SEED, "which draw of hyperparameters; 0 is the defaults", Affects.PLACE)
    trial_seed: int = option(0, SEED, "seeds the splits and the draw", Affects.PLACE)
    seed: int = option(0, SEED, "seeds everything else", Affects.PLACE)
    steps: int = option(0, whole(1), "training steps; by default the dataset's, 5,001", Affects.NUMBERS)
    checkpoint_freq: int = option(0, whole(1), "steps between evaluations; by default the dataset's", Affects.NUMBERS)
    holdout_fraction: float = option(0.2, _SOME, "each domain's share for validation", Affects.NUMBERS)
    uda_holdout_fraction: float = option(0.0, _SOME_OR_NONE, "a held-out domain's unlabelled share", Affects.NUMBERS)
    task: str = option(_TASKS[0], choice(*_TASKS), "whether training gets the unlabelled share", Affects.NUMBERS)
    precision: str = option("fp32", choice(*PRECISIONS), "the encoder's arithmetic", Affects.NUMBERS)
    compile: bool = option(False, SWITCH, "train the encoder through torch.compile", Affects.NUMBERS)
    shared_start: bool = option(False, SWITCH, "give a trial's draws the same data and first weights", Affects.NUMBERS)
    hooks: tuple[str, ...] = option((), Several(NAME), "methods that watch the training, such as sma", Affects.VARIANTS)
    adapters: tuple[str, ...] = option((), Several(NAME), "test-time methods to score, such as t3a", Affects.VARIANTS)
    target_labels: tuple[int, ...] = option((), Several(whole(1)), LABELS_HELP, Affects.VARIANTS)
    data_dir: str = option("datasets", PATH, "where the datasets are")
    output_dir: str = option("train_output", PATH, "the run's folder")
    cache_dir: str | None = option(None, PATH, "for features and decoded images; by default in your cache folder")
    image_cache_gb: float = option(20.0, _GIGABYTES, "the most disk for decoded images; 0 keeps none")
    eval: str = option("needed", choice(*EVAL_MODES), "which splits each checkpoint scores")
    device: str = option("auto", _DEVICE, "auto, cpu, cuda or cuda:N")
    loader_workers: int | None = option(None, whole(0, 256), "image loader processes; by default the cores, up to 8")
    save_interval: float = option(600.0, _SECONDS, "seconds between resumable checkpoints")
    pause_at: int | None = option(None, whole(0), "save and end at the first record from this step on, as halving does")
    skip_model_save: bool = option(False, SWITCH, "write no model file")
    save_best_model: bool | None = option(
        None, SWITCH, "write model_best.pkl, as is usual; --no_save_best_model doesn't"
    )
    save_model_every_checkpoint: bool = option(False, SWITCH, "also write model_stepN.pkl at each evaluation")
    single_source: bool = option(False, SWITCH, "mark the run for the collector's source × target table")
    plugin: tuple[str, ...] = option((), Several(_PLUGIN), "load algorithms, hooks, adapters, datasets and more")
    other_code: str | None = option(None, choice("redo", "keep"), "delete runs of other code, or keep them as a row")

    @classmethod
    def from_options(cls, options: Mapping[str, Any]) -> Self:
        """A spec from those of `options` that are its own and are set."""
        known = options_of(cls)
        return cls(**accepted({name: options.get(name) for name in known}, known))

    @property
    def info(self) -> DatasetInfo:
        return dataset_info(self.dataset, self.dataset_options)

    @property
    def sources(self) -> list[int]:
        return [domain for domain in range(len(self.info.domains)) if domain not in self.test_envs]

    def pauses_after(self, steps_done: int) -> bool:
        """Whether a record after so many steps is the last before the pause."""
        return self.pause_at is not None and steps_done > self.pause_at

    @property
    def fits_once(self) -> bool:
        """Such a run takes no steps, and so no hooks. Once resolved, its `steps` and `checkpoint_freq` are 0."""
        return self.algorithm in ALGORITHMS and getattr(ALGORITHMS[self.algorithm], "FITS_ONCE", False)

    @property
    def record_steps(self) -> tuple[int, ...]:
        """Those at which the whole job, once resolved, writes a record."""
        return recorded_steps(self.steps, self.checkpoint_freq) if self.steps else (0,)

    @property
    def finished_run(self) -> Path | None:
        """The folder of the run whose models this job scores, and whose splits it repeats. One that trains has none."""
        return None

    @property
    def trains_on_all(self) -> bool:
        """Whether the `in` splits include the validation samples, as in the second training of `fit --refit`."""
        return False

    @property
    def purpose(self) -> str:
        """What tells the job from others with the same held-out domains and seeds, if there can be any."""
        return ""

    @property
    def cache_path(self) -> Path:
        return cache_path(self.cache_dir)

    @property
    def start_seed(self) -> int:
        """For the first weights, and for a dataset that is dealt at random, as MNIST's are."""
        if self.shared_start:
            return seed_hash(self.info.name, self.algorithm, list(self.test_envs), self.trial_seed)
        return self.seed

    @property
    def keeps_best_model(self) -> bool:
        return not self.skip_model_save and self.save_best_model is not False

    @property
    def selection(self) -> Selection:
        return Selection()

    def space(self) -> SearchSpace:
        hooks = [HOOKS[name] for name in self.hooks]
        add_ons = ([] if self.fits_once else hooks) + [
            ADAPTERS[name] for name in suitable_adapters(self.algorithm, self.adapters)
        ]
        space = space_of(ALGORITHMS[self.algorithm], self.info, self.hparams, add_ons)
        space.search_in(self.search)
        return space

    def uses(self, registry: str, name: str) -> bool:
        """Whether a registry's entry can affect this run. Selectors and metrics join any run."""
        if registry == "backbones":  # the algorithm or the dataset may name one, and a search may draw any
            space = self.space()
            is_drawn = "backbone" in space.ranges or "backbone" in space.draws(0)
            return is_drawn or space.values().get("backbone") == name
        named = {"algorithms": [self.algorithm], "datasets": [self.dataset]}
        named |= {"hooks": list(self.hooks), "adapters": list(self.adapters)}
        return registry in ("selectors", "metrics") or name in named.get(registry, ())

    def resolved(self) -> Self:
        """The checked spec in its one spelling, with the dataset's defaults filled in."""
        info = self.info
        info.refuse_unknown_domains(self.test_envs)
        if len(set(self.test_envs)) < len(self.test_envs):
            raise InputError("--test_envs names a domain twice")
        if not self.sources:
            raise InputError(f"--test_envs leaves no source domain to train on: {info.name} has {info.listing}")
        if self.task == "domain_adaptation" and not self.uda_holdout_fraction:
            raise InputError("--task domain_adaptation needs unlabelled samples: set --uda_holdout_fraction")
        if self.eval == "selected" and len(self.test_envs) > 1:
            raise InputError(
                "--eval selected needs a single held-out domain (--single_test_envs), "
                "since leave-one-out selection can choose any step"
            )
        if self.skip_model_save and self.save_best_model:
            raise InputError("--save_best_model contradicts --skip_model_save")
        if self.precision == "bf16" and (":" in self.algorithm or self.fits_once):
            raise InputError(f"{self.algorithm} can't honour --precision bf16, since it doesn't use our encoders")
        if both := sorted(self.search.keys() & self.hparams.keys()):
            raise InputError(f"{both[0]} is both fixed and in search; keep one")
        check_target_labels(self.adapters, self.target_labels)
        adapters = suitable_adapters(self.algorithm, self.adapters)
        takes_labels = any(ADAPTERS[name].TAKES_LABELS for name in adapters)
        space = self.space()
        hparams = space.overrides
        if hparams.get("backbone_weights", "random") != "random":
            hparams["backbone_weights"] = os.path.abspath(os.path.expanduser(hparams["backbone_weights"]))
        spec = replace(
            self,
            dataset=absolute_reference(self.dataset),
            test_envs=tuple(sorted(self.test_envs)),
            hparams=hparams,
            search={name: own.stored() for name, own in space.ranges.items()},
            hooks=tuple(sorted(set(self.hooks))),
            adapters=tuple(sorted(set(adapters))),
            target_labels=tuple(sorted(set(self.target_labels))) if takes_labels else (),
            steps=self.steps or info.steps,
            checkpoint_freq=self.checkpoint_freq or info.checkpoint_freq,
        )
        if self.fits_once and self.hooks:
            log.warning("%s takes no steps for a hook to watch, so it runs without hooks", self.algorithm)
        note_unsuitable_adapters(self.algorithm, self.adapters)
        return replace(spec, steps=0, checkpoint_freq=0, hooks=()) if self.fits_once else spec

    def args(self) -> dict[str, Any]:
        """The `args` of this run's records: DomainBed's, then ours."""
        info = self.info
        args = {name: list(value) if isinstance(value, tuple) else value for name, value in asdict(self).items()}
        args |= {"dataset": info.name, "hparams": json.dumps(self.hparams, sort_keys=True) if self.hparams else None}
        del args["pause_at"]  # a run that paused has the records of one that didn't
        del args["other_code"]
        args["save_best_model"] = self.keeps_best_model
        if not self.steps and self.fits_once:
            args |= {"fits_once": True, "steps": None, "checkpoint_freq": None}
        if info.digest:
            args |= {"dataset_source": self.dataset, "dataset_digest": info.digest}
        if corrections := corrections_of(info, self._chosen_hparams(), self.algorithm, self.hooks):
            args["corrections"] = corrections
        weights = self.hparams.get("backbone_weights")
        if weights and weights != "random":
            args["weights_digest"] = _weights_digest(weights)
        return args

    def _chosen_hparams(self) -> dict[str, Any]:
        """What the user has fixed or searches, by a flag or in a plugin. Our own classes would import torch."""
        declared = {}
        if self.algorithm in ALGORITHMS.added() or self.dataset in DATASETS.added():
            declared = {name: own.draw or own.default for name, own in self.space().entries.items()}
        return {**declared, **self.search, **self.hparams}

    def command(self) -> list[str]:
        """The command that does this run."""
        words = [sys.executable, "-m", *self.PROGRAM]
        for name, declared in options_of(type(self)).items():
            value = getattr(self, name)
            if value != declared.default or name in ("dataset", "algorithm", "test_envs"):
                words += declared.kind.words(f"--{name}", value)
        return words

    def command_line(self) -> str:
        return shlex.join(self.command())


RUN_OPTIONS = options_of(RunSpec)


def suitable_adapters(algorithm: str, adapters: Sequence[str]) -> list[str]:
    if not adapters or algorithm not in ALGORITHMS or getattr(ALGORITHMS[algorithm], "HAS_LINEAR_HEAD", True):
        return list(adapters)
    return [name for name in adapters if not ADAPTERS[name].NEEDS_LINEAR_HEAD]


def note_unsuitable_adapters(algorithm: str, adapters: Sequence[str]) -> None:
    if others := sorted(set(adapters) - set(suitable_adapters(algorithm, adapters))):
        log.warning("%s has no linear last layer, so it goes without %s", algorithm, ", ".join(others))


def check_target_labels(adapters: Sequence[str], counts: Sequence[int]) -> None:
    if counts and not any(ADAPTERS[name].TAKES_LABELS for name in adapters):
        raise InputError("--target_labels needs an adapter that takes labels, as in --adapters target_head")
    if not counts and (needy := [name for name in adapters if ADAPTERS[name].NEEDS_LABELS]):
        raise InputError(f"the adapter {needy[0]} needs labels of the held-out domain, as in --target_labels 16 64")


def cache_path(given: str | None) -> Path:
    from platformdirs import user_cache_dir

    return Path(given or os.environ.get("DOMAINBED_DRM_CACHE") or user_cache_dir("domainbed_drm")).expanduser()


@kept_warm
def _weights_digest(path: str) -> str:
    try:
        if os.path.isdir(path):  # as transformers saves a model
            files = sorted([Path(path, "config.json"), *Path(path).glob("*.safetensors")])
            return digest_of([sha256_of(file) for file in files])
        return sha256_of(Path(path))
    except OSError as error:
        raise InputError(f"can't read the backbone_weights file {error.filename}: {error.strerror}") from error
