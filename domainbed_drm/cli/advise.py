"""Which method should I use on my data? Tries the few sensible ones on held-out domains, and names one."""

import math
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import chain, count
from pathlib import Path
from typing import TYPE_CHECKING, Any

from domainbed_drm.cli.parsing import Parser
from domainbed_drm.core.catalogue import DatasetInfo
from domainbed_drm.core.errors import InputError
from domainbed_drm.core.hparams import declared_hparams
from domainbed_drm.core.metrics import ACCURACY
from domainbed_drm.core.plugins.loading import load_plugins
from domainbed_drm.core.registry import ALGORITHMS, METRICS, dataset_info
from domainbed_drm.core.spec.input_kinds import IMAGES, ROWS
from domainbed_drm.core.spec.options import JSON, PATH, options_of, whole
from domainbed_drm.core.spec.run_spec import DATASET_HELP, RUN_OPTIONS, RunSpec
from domainbed_drm.core.variants import MOST_LOGITS, TARGET_HEAD
from domainbed_drm.results.advice import LABEL_COUNTS, advice, evidence_in
from domainbed_drm.results.reading.loading import load_runs
from domainbed_drm.results.selection.grouping import group_runs
from domainbed_drm.sweep.launch import Launch
from domainbed_drm.sweep.launchers.pool.launcher import PoolOptions
from domainbed_drm.sweep.settling import sweep_options

if TYPE_CHECKING:
    from domainbed_drm.training.survey import Survey

FROZEN = {"backbone": "timm/resnet18.a1_in1k", "freeze_backbone": True}
_PASSED_ON = ("dataset_options", "data_dir", "cache_dir", "device", "plugin")
# These limits keep a table of 5,000 rows under two minutes on two cores.
_RUNS_OF_A_METHOD = 6
_LARGEST_BATCH, _PASSES, _FEWEST_STEPS, _MOST_STEPS, _LOOKS = 256, 12, 100, 1000, 4
_MOST_HEADS = 40
_WIDE, _TOO_WIDE = 200, 5000  # columns × trees in a round of boosting
_SMALL_TREES = {"boosting_leaves": 4, "boosting_rounds": 30, "boosting_rate": 0.3}
_NO_OTHER_SELECTORS = {"drm_selectors": ["pem"], "drm_gamma_grid": []}


def _parser() -> Parser:
    parser = Parser("python -m domainbed_drm advise", __doc__)
    add = parser.add_argument
    add("--dataset", required=True, metavar="NAME", help=DATASET_HELP)
    add("--output_dir", type=PATH, default="advise_output", metavar="DIR", help="for the runs (default: advise_output)")
    add("--n_held_out", type=whole(2), default=6, help="the most domains to hold out, the largest first (default: 6)")
    add("--n_trials", type=whole(1), help="by default enough for 6 runs of each method")
    add("--steps", type=whole(1), help="by default 12 passes over the data, but from 101 to 1,001")
    add(
        "--hparams",
        type=JSON,
        help="by default an MLP for tables and the built-in digits, and a frozen ResNet-18 for other images",
    )
    add("--metric", metavar="NAME", help="what to judge by; by default accuracy, or auroc if one class dominates")
    add("--select_by", metavar="NAME", help="the metric that selects each run's step; by default nll, as for fit")
    parser.add_run_options(*_PASSED_ON)
    parser.add_options({"workers": options_of(PoolOptions)["workers"]})
    return parser


def advise(argv: Sequence[str]) -> int:
    given = vars(_parser().read(argv))
    load_plugins(given["plugin"] or ())
    metric, select_by = given["metric"], given["select_by"] or "nll"
    METRICS[select_by]  # refuses an unknown one
    if metric and not (METRICS[metric].IS_FRACTION and METRICS[metric].HIGHER_IS_BETTER):
        raise InputError(f"advise judges by a gain in points, which {metric} doesn't have; it can be the --select_by")
    info, hparams = dataset_info(given["dataset"], given["dataset_options"]), given["hparams"] or {}
    if len(info.domains) < 2:
        raise InputError(f"advise holds out one domain and trains on the others, and {info.name} has only one")
    has_backbone = bool({*hparams, *info.hparams} & {"backbone", "resnet18", "resnet50_augmix"})
    if not (has_backbone or info.small_images):
        hparams = FROZEN | hparams

    from domainbed_drm.training.survey import survey

    passed_on = {name: given[name] for name in _PASSED_ON}
    of_erm = _hparams_of("ERM", hparams)
    spec = RunSpec.from_options(passed_on | {"dataset": given["dataset"], "hparams": of_erm})
    data = survey(replace(spec, test_envs=()))
    if info.small_images and data.sample_shape.kind is IMAGES and not has_backbone:
        hparams = {"backbone": "mlp"} | hparams
    algorithms, thrifty, notes = _what_suits(info, data)
    hparams = thrifty | hparams
    by_size = sorted(range(len(info.domains)), key=lambda domain: -data.training_sizes[domain])
    held_out = sorted(by_size[: given["n_held_out"]])
    if len(held_out) < len(info.domains):
        notes.append(f"Only the {len(held_out)} largest of {len(by_size):,} domains were held out; see --n_held_out.")
    steps = given["steps"] or _steps_for(data, hparams.get("batch_size", data.batch_size))

    sweep = passed_on | {name: given[name] for name in ("output_dir", "workers")}
    sweep |= {
        "datasets": given["dataset"],
        "algorithms": algorithms,
        "hparams": _NO_OTHER_SELECTORS | hparams if _can_spare_selectors(algorithms, hparams) else hparams,
        "adapters": [TARGET_HEAD],
        "target_labels": LABEL_COUNTS,
        "n_hparams": 1,
        "n_trials": given["n_trials"] or math.ceil(_RUNS_OF_A_METHOD / len(held_out)),
        "test_envs": held_out,
        "single_test_envs": True,
        "steps": steps,
        "checkpoint_freq": max(1, math.ceil((steps - 1) / _LOOKS)),
        "skip_model_save": True,
    }
    planned = Launch(sweep_options(sweep))
    if counts := planned.run():
        counts.raise_if_unfinished()

    metric = metric or (ACCURACY if data.is_balanced else "auroc")
    # Only these jobs: the folder may hold other datasets and settings.
    runs = load_runs([job.output_dir for job in planned.jobs], metric=metric, select_by=select_by)
    experiments = sorted(group_runs(*runs, include_incomplete=False), key=lambda own: algorithms.index(own.algorithm))
    evidence = evidence_in(experiments)
    if data.has_rows:
        hparams = {"linear_encoder": False} | hparams  # or fit might keep another model than the one that was judged
    commands = {name: _fit_command(given, name, _hparams_of(name, hparams)) for name in algorithms}
    print(advice(info.name, evidence._replace(notes=[*notes, *evidence.notes]), commands))
    return 0


def _what_suits(info: DatasetInfo, data: "Survey") -> tuple[list[str], dict[str, Any], list[str]]:
    """The algorithms, the simplest first; hyperparameters that save time; and what the reader should know of both."""
    algorithms, notes = ["ERM"], []
    hparams: dict[str, Any] = {}
    sources = len(info.domains) - 1
    if sources * data.batch_size > _LARGEST_BATCH:
        hparams["batch_size"] = math.ceil(_LARGEST_BATCH / sources)
    if sources == 1:
        notes.append("DRM_Residual wasn't tried, since it needs two domains beside the held-out one.")
    elif sources > _MOST_HEADS or sources * data.n_classes > MOST_LOGITS:
        notes.append("DRM_Residual wasn't tried, since there are too many domains or classes for a head on each.")
    else:
        algorithms.append("DRM_Residual")
    if data.sample_shape.kind is ROWS and data.has_rows:
        width = data.sample_shape[0] * (data.n_classes if data.n_classes > 2 else 1)
        if width > _TOO_WIDE:
            notes.append("GradientBoosting wasn't tried, since it is slow on so many columns and classes.")
        else:
            algorithms.insert(0, "GradientBoosting")
        if _WIDE < width <= _TOO_WIDE:
            hparams |= _SMALL_TREES
            notes.append("GradientBoosting got few and small trees, since it is slow on so many columns and classes.")
    if data.has_rows or data.is_frozen:
        algorithms.insert(0, "LogisticRegression")
    return algorithms, hparams, notes


def _can_spare_selectors(algorithms: Sequence[str], hparams: Mapping[str, Any]) -> bool:
    return "DRM_Residual" in algorithms and "drm_selector" not in hparams


def _steps_for(data: "Survey", batch_size: int) -> int:
    wanted = round(_PASSES * sum(data.training_sizes) / (batch_size * len(data.training_sizes)) / _LOOKS) * _LOOKS
    return min(max(wanted, _FEWEST_STEPS), _MOST_STEPS) + 1


def _hparams_of(algorithm: str, hparams: Mapping[str, Any]) -> dict[str, Any]:
    """Without those that only the other algorithms have."""
    others = ("ERM", "DRM_Residual", "LogisticRegression", "GradientBoosting")
    foreign = {name for other in others for name in declared_hparams(ALGORITHMS[other])}
    foreign -= declared_hparams(ALGORITHMS[algorithm]).keys()
    return {name: value for name, value in hparams.items() if name not in foreign}


def _fit_command(given: Mapping[str, Any], algorithm: str, hparams: Mapping[str, Any]) -> str:
    values = {**given, "algorithm": algorithm, "hparams": hparams}
    words = ["python", "-m", "domainbed_drm", "fit"]
    for name in ("dataset", *_PASSED_ON, "algorithm", "hparams", "steps"):
        if values[name]:
            words += RUN_OPTIONS[name].kind.words(f"--{name}", values[name])
    if given["select_by"]:
        words += ["--select_by", given["select_by"]]
    names = chain(["model.pkl"], (f"model_{number}.pkl" for number in count(2)))
    return shlex.join([*words, "--refit", "--output", next(name for name in names if not Path(name).exists())])
