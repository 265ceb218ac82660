"""What one run is asked to do: the flags of `train`, as a value."""

import json
import os
import shlex
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from domainbed_drm.datasets.catalogue import DatasetInfo, absolute_reference, dataset_info
from domainbed_drm.errors import InputError
from domainbed_drm.files import sha256_of
from domainbed_drm.hparams import SearchSpace, search_space
from domainbed_drm.warm import kept_warm

# From the narrowest to the widest.
EVAL_MODES = ("selected", "needed", "all")
PRECISIONS = ("fp32", "tf32", "bf16")


@dataclass(frozen=True, kw_only=True)
class RunSpec:
    dataset: str = "ColoredDigits"
    algorithm: str = "ERM"
    test_envs: tuple[int, ...] = (0,)
    hparams: Mapping[str, Any] = field(default_factory=dict)  # overrides only
    hparams_seed: int = 0
    trial_seed: int = 0
    seed: int = 0
    steps: int = 0  # 0: the dataset's
    checkpoint_freq: int = 0
    holdout_fraction: float = 0.2
    uda_holdout_fraction: float = 0.0
    task: str = "domain_generalization"
    precision: str = "fp32"
    compile: bool = False
    # The rest says where and how the work is done, and changes no result.
    data_dir: str = "datasets"
    output_dir: str = "train_output"
    cache_dir: str | None = None
    image_cache_gb: float = 20.0
    eval: str = "needed"
    device: str = "auto"
    loader_workers: int | None = None
    save_interval: float = 600.0
    skip_model_save: bool = False
    save_best_model: bool = False
    save_model_every_checkpoint: bool = False
    single_source: bool = False
    plugin: tuple[str, ...] = ()

    @classmethod
    def from_options(cls, options: Mapping[str, Any]) -> "RunSpec":
        """A spec from those of `options` that are its fields and are set."""
        given = {f.name: options[f.name] for f in fields(cls) if options.get(f.name) is not None}
        return cls(**{name: tuple(v) if isinstance(v, list) else v for name, v in given.items()})  # type: ignore[arg-type]

    @property
    def info(self) -> DatasetInfo:
        return dataset_info(self.dataset)

    @property
    def sources(self) -> list[int]:
        return [domain for domain in range(len(self.info.domains)) if domain not in self.test_envs]

    @property
    def cache_path(self) -> Path:
        if chosen := self.cache_dir or os.environ.get("DOMAINBED_DRM_CACHE"):
            return Path(chosen).expanduser()
        return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "domainbed_drm"

    def space(self) -> SearchSpace:
        return search_space(self.algorithm, self.dataset, self.hparams)

    def resolved(self) -> "RunSpec":
        """The checked spec in its one spelling, with the dataset's defaults filled in."""
        info = self.info
        listing = ", ".join(f"{index} = {name}" for index, name in enumerate(info.domains))
        for domain in self.test_envs:
            if not 0 <= domain < len(info.domains):
                raise InputError(f"--test_envs {domain} is out of range: {info.name} has {listing}")
        if len(set(self.test_envs)) < len(self.test_envs):
            raise InputError("--test_envs names a domain twice")
        if not self.sources:
            raise InputError(f"--test_envs leaves no source domain to train on: {info.name} has {listing}")
        if self.task == "domain_adaptation" and not self.uda_holdout_fraction:
            raise InputError("--task domain_adaptation needs unlabelled samples: set --uda_holdout_fraction")
        if self.eval == "selected" and len(self.test_envs) > 1:
            raise InputError(
                "--eval selected needs a single held-out domain (--single_test_envs), "
                "since leave-one-out selection can choose any step"
            )
        if self.skip_model_save and self.save_best_model:
            raise InputError("--save_best_model contradicts --skip_model_save")
        if self.precision == "bf16" and ":" in self.algorithm:
            raise InputError(f"{self.algorithm} can't honour --precision bf16, since it builds its own networks")
        hparams = self.space().overrides
        if hparams.get("backbone_weights", "random") != "random":
            hparams["backbone_weights"] = os.path.abspath(os.path.expanduser(hparams["backbone_weights"]))
        return replace(
            self,
            dataset=absolute_reference(self.dataset),
            test_envs=tuple(sorted(self.test_envs)),
            hparams=hparams,
            steps=self.steps or info.steps,
            checkpoint_freq=self.checkpoint_freq or info.checkpoint_freq,
        )

    def args(self) -> dict[str, Any]:
        """The `args` of this run's records: DomainBed's, then ours."""
        info = self.info
        args = vars(self) | {
            "dataset": info.name,
            "test_envs": list(self.test_envs),
            "hparams": json.dumps(self.hparams, sort_keys=True) if self.hparams else None,
            "plugin": list(self.plugin),
        }
        if info.digest:
            args |= {"dataset_source": self.dataset, "dataset_digest": info.digest}
        weights = self.hparams.get("backbone_weights")
        if weights and weights != "random":
            args["weights_digest"] = _weights_digest(weights)
        return args

    def command(self) -> list[str]:
        """The `train` command that does this run."""
        words = [sys.executable, "-m", "domainbed_drm.train"]
        default = RunSpec()
        for name, value in vars(self).items():
            flag = f"--{name}"
            if value == getattr(default, name) and name not in ("dataset", "algorithm", "test_envs"):
                continue
            if name == "test_envs":
                words += [flag, *map(str, value)]
            elif value is True:
                words.append(flag)
            else:
                texts = value if name == "plugin" else [json.dumps(value) if name == "hparams" else str(value)]
                for text in texts:
                    words += [f"{flag}={text}"] if text.startswith("-") else [flag, text]
        return words

    def command_line(self) -> str:
        return shlex.join(self.command())


@kept_warm
def _weights_digest(path: str) -> str:
    try:
        return sha256_of(Path(path))
    except OSError as error:
        raise InputError(f"can't read the backbone_weights file {path}: {error.strerror}") from error
