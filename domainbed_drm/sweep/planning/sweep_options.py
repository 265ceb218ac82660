"""A sweep's options: the flags of `launch`, the keys of a recipe, and the arguments of `run_sweep`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from domainbed_drm.core.errors import InputError, unknown
from domainbed_drm.core.registry import absolute_reference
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
    option,
    options_of,
    whole,
)
from domainbed_drm.core.spec.run_spec import DATASET_HELP, RUN_OPTIONS, RunSpec

_NAMES = Several(NAME, may_be_empty=False)
# Those of a run's options that all runs of a sweep share. The sweep sets the others, or declares them itself.
SHARED_RUN_OPTIONS = {
    name: declared
    for name, declared in RUN_OPTIONS.items()
    if declared.affects is not Affects.PLACE and name not in ("output_dir", "single_source", "pause_at")
}
_PER_DATASET = ("dataset_options", "hparams", "grid", "test_envs", "steps", "checkpoint_freq")
_PER_DATASET_HELP = """options for one dataset alone, as in {"PACS": {"steps": 901, "test_envs": [0, 3]}}"""


@dataclass(frozen=True, kw_only=True)
class SweepOptions:
    """A launcher adds its own in a subclass."""

    run: RunSpec
    names_jobs: bool = True  # whether datasets or algorithms were given
    output_dir: str = option("", PATH, "the sweep's folder")
    datasets: Sequence[str] = option(("ColoredDigits",), _NAMES, f"each {DATASET_HELP}")
    algorithms: Sequence[str] = option(("ERM", "IRM", "CORAL", "DRM"), _NAMES, "the methods to train")
    n_hparams: int = option(20, whole(1), "draws of hyperparameters; draw 0 is the defaults")
    n_hparams_from: int = option(0, whole(0), "the first draw")
    n_trials: int = option(3, whole(1), "repeats of the whole search")
    seed: int | None = option(None, Value(int, "a whole number", metavar="N"), "has no effect, as in DomainBed's sweep")
    grid: Mapping[str, Any] = option(
        {}, JSON, """a row for each value of hyperparameters, as in {"lr": [0.001, 0.01]}"""
    )
    test_envs: Sequence[int] = option((), RUN_OPTIONS["test_envs"].kind, "sweep only these held-out domains, by index")
    per_dataset: Mapping[str, Any] = option({}, JSON, _PER_DATASET_HELP)
    single_test_envs: bool = option(False, SWITCH, "hold out single domains only; leave-one-out needs pairs too")
    single_source: bool = option(False, SWITCH, "train on each domain alone, and hold out all the others")
    halving: bool = option(
        False, SWITCH, "stop the worse half of the draws at an eighth, a quarter and half of the steps"
    )
    skip_confirmation: bool = option(False, SWITCH, "don't ask first")
    dry_run: bool = option(False, SWITCH, "print the jobs and change nothing")
    table: str | None = option(None, choice("benchmark", "summary", "gains"), "the table to end with")
    command_launcher: str = option("local", NAME, "local, multi_gpu, slurm, inline, dummy or a plugin's")

    def __post_init__(self) -> None:
        if not self.output_dir:
            raise InputError("--output_dir is required: the folder for the sweep's runs")
        if self.n_hparams_from >= self.n_hparams:
            raise InputError(f"--n_hparams_from {self.n_hparams_from} must be below --n_hparams {self.n_hparams}")
        if self.single_source and self.single_test_envs:
            raise InputError("--single_source contradicts --single_test_envs")
        if self.single_source and self.test_envs:
            raise InputError("--single_source contradicts --test_envs")
        for name, values in self.grid.items():
            if not isinstance(values, list) or not values:
                raise InputError(f"in grid, {name} needs a list of values, such as [0.1, 1, 10]")
            if name in self.run.hparams or name in self.run.search:
                raise InputError(f"{name} is in grid, and also fixed or in search; keep one")
        for dataset in self.per_dataset:
            if absolute_reference(dataset) not in map(absolute_reference, self.datasets):
                raise unknown("dataset in per_dataset", dataset, self.datasets)

    def on(self, dataset: str) -> Self:
        """With what `per_dataset` says of this one. Its tables add to the sweep's, one name at a time."""
        given = {absolute_reference(name): own for name, own in self.per_dataset.items()}
        own = dataset_overrides(dataset, given.get(absolute_reference(dataset), {}))
        for name, value in own.items():
            if isinstance(value, dict):
                own[name] = {**getattr(self.run if name in SHARED_RUN_OPTIONS else self, name), **value}
        of_run = {name: own.pop(name) for name in SHARED_RUN_OPTIONS if name in own}
        return replace(self, run=replace(self.run, dataset=dataset, **of_run), per_dataset={}, **own)


def dataset_overrides(dataset: str, given: object) -> dict[str, Any]:
    """One entry of `per_dataset`, checked and typed."""
    known = options_of(SweepOptions) | SHARED_RUN_OPTIONS
    try:
        return accepted(JSON.accept(given), {name: known[name] for name in _PER_DATASET}, "key")
    except (InputError, ValueError) as error:
        raise InputError(f"in per_dataset, {dataset}: {error}") from error
