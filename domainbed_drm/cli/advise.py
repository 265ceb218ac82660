"""Will DRM help on my data? Runs a small sweep that holds out each domain in turn, and says what it found."""

import json
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from domainbed_drm.cli.parsing import Parser
from domainbed_drm.core.catalogue import DatasetInfo
from domainbed_drm.core.errors import InputError, counted
from domainbed_drm.core.metrics import ACCURACY
from domainbed_drm.core.plugins.loading import load_plugins
from domainbed_drm.core.registry import METRICS, dataset_info
from domainbed_drm.core.spec.options import JSON, PATH, options_of, whole
from domainbed_drm.core.spec.run_spec import DATASET_HELP, RUN_OPTIONS, RunSpec
from domainbed_drm.core.variants import MOST_LOGITS
from domainbed_drm.results.advice import advice, evidence_in
from domainbed_drm.results.reading.loading import load_runs
from domainbed_drm.results.selection.grouping import group_runs
from domainbed_drm.sweep.launch import Launch
from domainbed_drm.sweep.launchers.pool.launcher import PoolOptions
from domainbed_drm.sweep.settling import sweep_options

FROZEN = {"backbone": "timm/resnet18.a1_in1k", "freeze_backbone": True}
_RAREST_LOOK, _OFTENEST_LOOK = 100, 25  # steps between evaluations
_NEXT_FOLDER = "outputs/search"
_PASSED_ON = ("dataset_options", "data_dir", "cache_dir", "device", "plugin")


def advise(argv: Sequence[str]) -> int:
    parser = Parser("python -m domainbed_drm advise", __doc__)
    add = parser.add_argument
    add("--dataset", required=True, metavar="NAME", help=DATASET_HELP)
    add("--output_dir", type=PATH, default="advise_output", metavar="DIR", help="for the runs (default: advise_output)")
    add("--n_trials", type=whole(3), default=5, help="default: 5")
    add("--steps", type=whole(1), default=1001, help="default: 1,001")
    add(
        "--hparams",
        type=JSON,
        help="by default an MLP for tables and the built-in digits, and a frozen ResNet-18 for other images",
    )
    add("--metric", metavar="NAME", help="what to judge by; by default accuracy, or auroc if one class dominates")
    add("--select_by", metavar="NAME", help="the metric that selects each run's step; by default --metric")
    parser.add_run_options(*_PASSED_ON)
    parser.add_options({"workers": options_of(PoolOptions)["workers"]})
    given = vars(parser.read(argv))
    load_plugins(given["plugin"] or ())
    reference, hparams = given.pop("dataset"), given.pop("hparams") or {}
    info = dataset_info(reference, given["dataset_options"])
    _refuse_without_mixture(info)
    if not hparams.keys() & {"backbone", "resnet18", "resnet50_augmix"}:
        hparams = ({"backbone": "mlp"} if info.small_images else FROZEN) | hparams

    metric, select_by = given.pop("metric"), given.pop("select_by")
    for name in filter(None, (metric, select_by)):
        METRICS[name]  # refuses an unknown one
    if metric and not (METRICS[metric].IS_FRACTION and METRICS[metric].HIGHER_IS_BETTER):
        raise InputError(f"advise judges by a gain in points, which {metric} doesn't have; it can be the --select_by")

    from domainbed_drm.training.survey import survey

    passed_on = {name: given[name] for name in _PASSED_ON}
    data = survey(replace(RunSpec.from_options(passed_on | {"dataset": reference, "hparams": hparams}), test_envs=()))
    metric = metric or (ACCURACY if data.is_balanced else "auroc")
    select_by = select_by or metric
    sweep = {"datasets": reference, "algorithms": ["ERM", "DRM_Residual"], "hparams": hparams, "n_hparams": 1}
    sweep |= {
        "single_test_envs": True,
        "eval": "selected" if select_by == ACCURACY else "needed",
        "checkpoint_freq": _RAREST_LOOK if data.checkpoint_freq > _OFTENEST_LOOK else _OFTENEST_LOOK,
        "skip_model_save": True,
    }
    planned = Launch(sweep_options(sweep | given))
    if counts := planned.run():
        counts.raise_if_unfinished()
    # Only these jobs: the folder may hold other datasets and settings.
    runs = load_runs([job.output_dir for job in planned.jobs], details=True, metric=metric, select_by=select_by)
    erm, drm = group_runs(*runs, include_incomplete=False)
    judged_by = ["--metric", metric, "--select_by", select_by]
    commands = _next_commands(reference, hparams, given, sweep["checkpoint_freq"], judged_by)
    reading = f"python -m domainbed_drm.collect_results --input_dir {_NEXT_FOLDER} {shlex.join(judged_by)}"
    print(advice(info.name, evidence_in(erm, drm), commands, "" if metric == select_by == ACCURACY else reading))
    return 0


def _refuse_without_mixture(info: DatasetInfo) -> None:
    sources = len(info.domains) - 1
    if sources < 2:
        in_all = counted(len(info.domains), "domain")
        raise InputError(f"DRM needs two source domains beside the held-out one, and {info.name} has {in_all} in all")
    if info.num_classes and sources * info.num_classes > MOST_LOGITS:
        size = f"{sources:,} × {info.num_classes:,}"
        raise InputError(f"a mixture's source domains × classes may be {MOST_LOGITS:,}, and {info.name} has {size}")


def _next_commands(
    reference: str,
    hparams: Mapping[str, Any],
    given: Mapping[str, Any],
    checkpoint_freq: object,
    judged_by: Sequence[str],
) -> dict[str, str]:
    shared = ["--hparams", json.dumps(hparams), "--steps", str(given["steps"])]
    for name in _PASSED_ON:
        if given[name]:
            shared += RUN_OPTIONS[name].kind.words(f"--{name}", given[name])
    launch = ["domainbed_drm.sweep", "launch", "--datasets", reference, *shared, "--single_test_envs"]
    launch += ["--checkpoint_freq", str(checkpoint_freq), "--n_hparams", "10"]
    launch += ["--output_dir", _NEXT_FOLDER, "--algorithms", "ERM"]
    again = ["domainbed_drm", "advise", "--dataset", reference, *shared, *judged_by]
    commands = {verdict: [*launch, "DRM_Residual"] for verdict in ("yes", "diverged", "constant")} | {
        "no": [*launch, "--hooks", "sma", "--adapters", "t3a"],
        "unclear": [*again, "--output_dir", given["output_dir"], "--n_trials", str(3 * given["n_trials"])],
    }
    return {verdict: shlex.join(["python", "-m", *words]) for verdict, words in commands.items()}
