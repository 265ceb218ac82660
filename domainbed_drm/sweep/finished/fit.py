"""`fit`: one training on all domains, which ends in one model file."""

import shutil
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from itertools import count
from pathlib import Path
from typing import Any

from domainbed_drm.core.best_step import Selection
from domainbed_drm.core.console import say
from domainbed_drm.core.errors import InputError, log
from domainbed_drm.core.hparams import as_it_ran, declared_hparams
from domainbed_drm.core.plugins.code_parts import parts_of
from domainbed_drm.core.plugins.loading import load_plugins, plugin_digests
from domainbed_drm.core.registry import ALGORITHMS, METRICS, dataset_info, dataset_name
from domainbed_drm.core.spec.identity import run_id
from domainbed_drm.core.spec.options import NAME, PATH, SWITCH, Option, accepted, option, options_of, whole
from domainbed_drm.core.spec.run_spec import RunSpec
from domainbed_drm.core.store.files import check_output_file, digest_of
from domainbed_drm.sweep.finished.best_draw import choose_from_sweep
from domainbed_drm.sweep.finished.fit_outcome import (
    Kept,
    NoModel,
    beats_constant,
    best_of,
    retrained,
    summary,
    with_validation_of,
)

_LEAST_PATIENCE, _LEAST_PATIENCE_ON_ROWS, _LOOKS_OF_PATIENCE = 300, 100, 10
_MOST_AT_ONCE = 200_000  # rows × classes, for a LogisticRegression, which holds all rows in memory
_EARLIEST = 50  # on a few validation samples, an untrained step often looks best by chance
_PATIENCE = "end after this many steps without a gain; by default 10 evaluations, or more on small data; 0 never does"


@dataclass(frozen=True, kw_only=True)
class FitSpec(RunSpec):
    select_by: str = option("nll", NAME, "the metric whose validation chooses the model")
    patience: int | None = option(None, whole(0), _PATIENCE)
    validation_sizes: tuple[int, ...] = ()  # by source; a small domain's few samples mustn't outvote the rest

    @property
    def selection(self) -> Selection:
        return Selection(self.select_by, self.patience or 0, min(_EARLIEST, self.steps - 1), self.validation_sizes)

    @property
    def record_steps(self) -> tuple[int, ...]:
        """The first, which shows mistakes early, and those that may be chosen."""
        return tuple(step for step in super().record_steps if not 0 < step < min(_EARLIEST, self.steps - 1))


@dataclass(frozen=True, kw_only=True)
class RefitSpec(FitSpec):
    """It has seen its validation samples, so they choose nothing."""

    @property
    def trains_on_all(self) -> bool:
        return True

    @property
    def selection(self) -> Selection:
        return Selection(self.select_by, 0, self.steps - 1, self.validation_sizes)


_OF_A_RUN = (
    *("dataset", "dataset_options", "algorithm", "hparams", "hooks", "select_by", "steps", "patience"),
    *("checkpoint_freq", "holdout_fraction", "seed", "trial_seed", "precision"),
    *("data_dir", "cache_dir", "image_cache_gb", "device", "loader_workers", "plugin"),
)
_FROM_THE_SWEEP = ("dataset_options", "algorithm", "holdout_fraction", "trial_seed", "precision", "data_dir", "steps")
FIT_OPTIONS = {
    "output": Option(PATH, "the model file to write"),
    "from_sweep": Option(PATH, "a finished sweep or its pack, whose validation chooses the hyperparameters"),
    "refit": Option(SWITCH, "then train the chosen model again on all samples, for as many steps"),
    "overwrite": Option(SWITCH, "replace the file if it exists"),
    **{name: options_of(FitSpec)[name] for name in _OF_A_RUN},
}
FIT_OPTIONS["dataset"] = FIT_OPTIONS["dataset"]._replace(default=None)
FIT_OPTIONS["algorithm"] = FIT_OPTIONS["algorithm"]._replace(
    default=None, help="the method to train; by default ERM or, if it does as well on a table, LogisticRegression"
)
FIT_OPTIONS["steps"] = FIT_OPTIONS["steps"]._replace(help="the most training steps; by default the dataset's, 5,001")
FIT_OPTIONS["checkpoint_freq"] = FIT_OPTIONS["checkpoint_freq"]._replace(
    help="steps between evaluations; by default the dataset's, or one pass over the data if that is fewer"
)


def fit(given: Mapping[str, Any]) -> Path:
    """Returns the model's file. Until it is written, hidden folders beside it hold the runs, which resume."""
    values = accepted(given, FIT_OPTIONS)
    if "output" not in values or not values.keys() & {"dataset", "from_sweep"}:
        raise InputError("fit needs --output, and --dataset or --from_sweep")
    output, sweep = Path(values.pop("output")), values.pop("from_sweep", None)
    check_output_file(output, "--output")
    if not values.pop("overwrite", False) and output.exists():
        raise InputError(f"{output} exists; choose another --output, or pass --overwrite")
    load_plugins(values.get("plugin", ()))
    METRICS[values.get("select_by", FitSpec.select_by)]  # refuses an unknown one
    refits = values.pop("refit", False)
    if refits and "swad" in values.get("hooks", ()):
        raise InputError("swad needs validation samples that it hasn't trained on, so it can't go with --refit")
    if sweep:
        values = _chosen_in(sweep, values)
    tried = _to_try(values, may_be_linear="linear_encoder" not in (given.get("hparams") or {}))
    runs = [_trained(own, output) for own in tried]
    try:
        kept = best_of(runs, sum(tried[0].validation_sizes))
        if refits:
            runs.append(_trained(_on_all_samples(kept), output))
        final = retrained(kept, runs[-1]) if refits else kept
    except NoModel:
        _remove(runs)
        raise
    _write(kept, final, output)
    _remove(runs)
    return output


def _to_try(values: Mapping[str, Any], *, may_be_linear: bool) -> list[FitSpec]:
    """The simplest first, with the defaults that depend on the data."""
    from domainbed_drm.training.survey import survey

    spec = FitSpec(**values, test_envs=(), save_best_model=True).resolved()
    data = survey(spec)
    spec = replace(spec, validation_sizes=data.validation_sizes)
    if "checkpoint_freq" not in values:
        spec = replace(spec, checkpoint_freq=data.checkpoint_freq)
    if "patience" not in values:
        least = _LEAST_PATIENCE_ON_ROWS if data.has_rows else _LEAST_PATIENCE
        spec = replace(spec, patience=max(least, _LOOKS_OF_PATIENCE * spec.checkpoint_freq))
    if "select_by" not in values and spec.space().values().get("class_balanced"):
        # Such a model has a poor nll until it is calibrated, and overfitting would look like a gain.
        spec = replace(spec, select_by="auroc" if data.n_classes == 2 else "balanced_accuracy")
    if not (data.has_rows and may_be_linear) or "linear_encoder" in spec.hparams:
        return [spec]
    # On few rows a linear model is often the better one, and it is quick to try. One that takes steps is noisier.
    size = sum(data.training_sizes + data.validation_sizes) * data.n_classes
    if values.keys() & {"algorithm", "hooks"} or size > _MOST_AT_ONCE:
        return [replace(spec, hparams={**spec.hparams, "linear_encoder": True}), spec]
    known = declared_hparams(ALGORITHMS["LogisticRegression"])
    hparams = {name: value for name, value in spec.hparams.items() if name in known}
    return [replace(spec, algorithm="LogisticRegression", hparams=hparams, precision="fp32").resolved(), spec]


def _on_all_samples(kept: Kept) -> RefitSpec:
    spec = RefitSpec(**{own.name: getattr(kept.spec, own.name) for own in fields(FitSpec)})
    return replace(spec, steps=kept.record["step"] + 1, checkpoint_freq=0).resolved()


def _trained(spec: RunSpec, output: Path) -> RunSpec:
    from domainbed_drm.training.batches.run_data import copy_on_disk
    from domainbed_drm.training.foreground import train_here

    identity = [run_id(spec.args()), spec.selection, copy_on_disk(spec), parts_of(plugin_digests(spec))]
    name = digest_of([*identity, spec.trains_on_all])[:12]
    spec = replace(spec, output_dir=str(output.with_name(f".{output.name}.{name}")))
    if spec.trains_on_all:  # its validation scores would flatter it, so they aren't shown
        say(f"Training {spec.algorithm} again, on all samples.")
        train_here(spec, lambda text: None, lambda line: say(line.partition("  validation")[0]))
    else:
        interval = spec.info.checkpoint_freq // max(1, spec.checkpoint_freq)
        train_here(spec, lambda text: say(text) if text else None, _every(interval))
    return spec


def _write(kept: Kept, final: Kept, output: Path) -> None:
    from domainbed_drm.runtime.tensor_files import load_tensors, save_tensors

    saved = load_tensors(kept.file)
    if final is not kept:
        saved = with_validation_of(saved, load_tensors(final.file))
    say(summary(kept, saved, is_refitted=final is not kept), sys.stdout)
    if kept.last["diverged"]:
        log.warning("the loss diverged; try a lower lr in --hparams")
    if not beats_constant(kept):
        log.warning("by %s, the model is no better than a constant prediction", kept.spec.selection.metric)
    save_tensors(output, saved)


def _remove(runs: Sequence[RunSpec]) -> None:
    for run in runs:
        shutil.rmtree(run.output_dir)


def _every(interval: int) -> Callable[[str], None]:
    """Says every so many lines, since small data is evaluated every few steps."""
    lines = count()

    def show(line: str) -> None:
        if next(lines) % max(1, interval) == 0:
            say(line)

    return show


def _chosen_in(sweep: str, given: Mapping[str, Any]) -> dict[str, Any]:
    """What the user gives overrides it."""
    dataset = given.get("dataset") and dataset_name(given["dataset"])
    run = choose_from_sweep(sweep, dataset, given.get("algorithm"), given.get("select_by", FitSpec.select_by))
    args, declared = run.details.last["args"], declared_hparams(ALGORITHMS[run.algorithm])
    chosen = {name: args[name] for name in _FROM_THE_SWEEP if args.get(name) is not None}
    chosen |= {"dataset": args.get("dataset_source", run.dataset)} | dict(given)
    chosen["dataset_options"] = (args.get("dataset_options") or {}) | given.get("dataset_options", {})
    info = dataset_info(chosen["dataset"], chosen["dataset_options"])
    if (info.name, info.digest) != (run.dataset, args.get("dataset_digest", "")):
        log.warning("%s isn't the data that the sweep ran on, so its choice may not suit it", chosen["dataset"])
    known, hparams = declared.keys() | info.hparams.keys(), as_it_ran(run.hparams)
    chosen["hparams"] = {name: hparams[name] for name in known if name in hparams} | given.get("hparams", {})
    say(
        f"The sweep chose draw {run.draw} of trial {run.trial}, which has the best {run.yardstick.select_by.name} on "
        "the training domains' validation data."
    )
    return chosen
