"""Will DRM help on my data? Runs a small sweep that holds out each domain in turn, and says what it found."""

import json
import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from domainbed_drm.cli.parsing import Parser
from domainbed_drm.core.catalogue import DatasetInfo
from domainbed_drm.core.errors import InputError, counted
from domainbed_drm.core.options import JSON, PATH, options_of, whole
from domainbed_drm.core.plugins import load_plugins
from domainbed_drm.core.registry import dataset_info
from domainbed_drm.core.spec import DATASET_HELP, RUN_OPTIONS
from domainbed_drm.core.variants import MOST_LOGITS
from domainbed_drm.results.advice import advice, evidence_in
from domainbed_drm.results.experiments import group_runs
from domainbed_drm.results.loading import load_runs
from domainbed_drm.sweep.launch import Launch
from domainbed_drm.sweep.launchers.pooled import PoolOptions
from domainbed_drm.sweep.settling import sweep_options

FROZEN = {"backbone": "timm/resnet18.a1_in1k", "freeze_backbone": True}
_CHECKPOINT_FREQ = 100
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
    parser.add_run_options(*_PASSED_ON)
    parser.add_options({"workers": options_of(PoolOptions)["workers"]})
    given = vars(parser.read(argv))
    load_plugins(given["plugin"] or ())
    reference, hparams = given.pop("dataset"), given.pop("hparams") or {}
    info = dataset_info(reference, given["dataset_options"])
    _refuse_without_mixture(info)
    if not hparams.keys() & {"backbone", "resnet18", "resnet50_augmix"}:
        hparams = ({"backbone": "mlp"} if info.small_images else FROZEN) | hparams

    sweep = {"datasets": reference, "algorithms": ["ERM", "DRM_Residual"], "hparams": hparams, "n_hparams": 1}
    sweep |= {
        "single_test_envs": True,
        "eval": "selected",
        "checkpoint_freq": _CHECKPOINT_FREQ,
        "skip_model_save": True,
    }
    planned = Launch(sweep_options(sweep | given))
    if tally := planned.run():
        tally.raise_if_unfinished()
    # Only these jobs: the folder may hold other datasets and settings.
    erm, drm = group_runs(*load_runs([job.output_dir for job in planned.jobs], details=True), include_incomplete=False)
    print(advice(info.name, evidence_in(erm, drm), _next_commands(reference, hparams, given)))
    return 0


def _refuse_without_mixture(info: DatasetInfo) -> None:
    sources = len(info.domains) - 1
    if sources < 2:
        in_all = counted(len(info.domains), "domain")
        raise InputError(f"DRM needs two source domains beside the held-out one, and {info.name} has {in_all} in all")
    if info.num_classes and sources * info.num_classes > MOST_LOGITS:
        size = f"{sources:,} × {info.num_classes:,}"
        raise InputError(f"a mixture's source domains × classes may be {MOST_LOGITS:,}, and {info.name} has {size}")


def _next_commands(reference: str, hparams: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, str]:
    shared = ["--hparams", json.dumps(hparams), "--steps", str(given["steps"])]
    for name in _PASSED_ON:
        if given[name]:
            shared += RUN_OPTIONS[name].kind.words(f"--{name}", given[name])
    launch = ["domainbed_drm.sweep", "launch", "--datasets", reference, *shared, "--single_test_envs"]
    launch += ["--checkpoint_freq", str(_CHECKPOINT_FREQ), "--n_hparams", "10"]
    launch += ["--output_dir", "outputs/search", "--algorithms", "ERM"]
    again = ["domainbed_drm", "advise", "--dataset", reference, *shared, "--output_dir", given["output_dir"]]
    commands = {
        "yes": [*launch, "DRM_Residual"],
        "no": [*launch, "--hooks", "sma", "--adapters", "t3a"],
        "unclear": [*again, "--n_trials", str(3 * given["n_trials"])],
        "diverged": [*launch, "DRM_Residual"],
    }
    return {verdict: shlex.join(["python", "-m", *words]) for verdict, words in commands.items()}
