"""`fit`: one training on all domains, which ends in one model file."""

import os
import shutil
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from domainbed_drm.core.console import say
from domainbed_drm.core.errors import InputError, counted, log
from domainbed_drm.core.files import check_output_file, digest_of
from domainbed_drm.core.hparams import declared_hparams
from domainbed_drm.core.identity import run_id
from domainbed_drm.core.options import PATH, SWITCH, Option, accepted
from domainbed_drm.core.plugins import load_plugins, plugin_digests
from domainbed_drm.core.records import read_records
from domainbed_drm.core.registry import ALGORITHMS, dataset_info, dataset_name
from domainbed_drm.core.run_folder import RunFolder
from domainbed_drm.core.spec import RUN_OPTIONS, RunSpec
from domainbed_drm.sweep.choice import choose_from_sweep

_OF_A_RUN = (
    *("dataset", "dataset_options", "algorithm", "hparams", "steps", "checkpoint_freq", "holdout_fraction", "seed"),
    *("trial_seed", "precision", "data_dir", "cache_dir", "image_cache_gb", "device", "loader_workers", "plugin"),
)
_FROM_THE_SWEEP = ("dataset_options", "algorithm", "holdout_fraction", "trial_seed", "precision", "data_dir")
FIT_OPTIONS = {
    "output": Option(PATH, "the model file to write"),
    "from_sweep": Option(PATH, "a finished sweep or its pack, whose validation chooses the hyperparameters and steps"),
    "overwrite": Option(SWITCH, "replace the file if it exists"),
    **{name: RUN_OPTIONS[name] for name in _OF_A_RUN},
}
FIT_OPTIONS["dataset"] = RUN_OPTIONS["dataset"]._replace(default=None)


def fit(given: Mapping[str, Any]) -> Path:
    """Returns the model's file. Until it is written, a hidden folder beside it holds the run, which resumes."""
    values = accepted(given, FIT_OPTIONS)
    if "output" not in values or not values.keys() & {"dataset", "from_sweep"}:
        raise InputError("fit needs --output, and --dataset or --from_sweep")
    output, sweep = Path(values.pop("output")), values.pop("from_sweep", None)
    check_output_file(output, "--output")
    if not values.pop("overwrite", False) and output.exists():
        raise InputError(f"{output} exists; choose another --output, or pass --overwrite")
    load_plugins(values.get("plugin", ()))
    if sweep:
        values = _chosen_in(sweep, values)
    spec = RunSpec(**values, test_envs=(), save_best_model=not sweep).resolved()

    from domainbed_drm.training.data import copy_on_disk
    from domainbed_drm.training.single import train_here

    name = digest_of([run_id(spec.args()), copy_on_disk(spec), plugin_digests(spec)])[:12]
    folder = RunFolder(output.with_name(f".{output.name}.{name}"))
    train_here(replace(spec, output_dir=str(folder.path)), say)
    *_, last = read_records(folder.results)
    if last["diverged"]:
        log.warning("the loss diverged, so the model is probably useless; try a lower lr in --hparams")
    recommended = [f"model_best+{own['name']}.pkl" for own in last["variant_info"] if own.get("recommended")]
    kept = "model.pkl" if sweep else [*recommended, "model_best.pkl"][0]
    shutil.copyfile(folder.path / kept, folder.path / "output")  # so that a kill here leaves the run whole
    os.replace(folder.path / "output", output)
    shutil.rmtree(folder.path)
    return output


def _chosen_in(sweep: str, given: Mapping[str, Any]) -> dict[str, Any]:
    """What the user gives overrides it."""
    dataset = given.get("dataset") and dataset_name(given["dataset"])
    run, steps, validation = choose_from_sweep(sweep, dataset, given.get("algorithm"))
    args, declared = run.details.last["args"], declared_hparams(ALGORITHMS[run.algorithm])
    chosen = {name: args[name] for name in _FROM_THE_SWEEP if args.get(name) is not None}
    chosen |= {"dataset": args.get("dataset_source", run.dataset), "steps": steps} | dict(given)
    chosen["dataset_options"] = (args.get("dataset_options") or {}) | given.get("dataset_options", {})
    info = dataset_info(chosen["dataset"], chosen["dataset_options"])
    if (info.name, info.digest) != (run.dataset, args.get("dataset_digest", "")):
        log.warning("%s isn't the data that the sweep ran on, so its choice may not suit it", chosen["dataset"])
    known = declared.keys() | info.hparams.keys()
    chosen["hparams"] = {name: run.hparams[name] for name in known if name in run.hparams} | given.get("hparams", {})
    say(
        f"The sweep chose draw {run.draw} of trial {run.trial}, with {counted(steps, 'step')}: its validation accuracy "
        f"on the training domains was {validation:.1%}."
    )
    return chosen
