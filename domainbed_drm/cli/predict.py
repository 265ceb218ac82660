"""Classify images with a trained model. Prints CSV."""

import csv
import math
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from domainbed_drm.cli.parsing import Parser
from domainbed_drm.core.catalogue import CATALOGUE, DatasetInfo
from domainbed_drm.core.console import progress_bar
from domainbed_drm.core.errors import InputError, counted, note
from domainbed_drm.core.options import JSON, PATH, Value
from domainbed_drm.core.plugins import load_plugins
from domainbed_drm.core.registry import ALGORITHMS
from domainbed_drm.core.search import space_of
from domainbed_drm.core.variants import SCOPES
from domainbed_drm.datasets.images.folders import FolderScan
from domainbed_drm.results.escaping import guard_formula

if TYPE_CHECKING:
    from torch import Tensor

_CHANGEABLE = ("drm_selector", "drm_scope", "drm_gamma", "drm_group_size", "backbone_weights")


def _parser() -> Parser:
    parser = Parser("python -m domainbed_drm predict", __doc__)
    add = parser.add_argument
    add("images", nargs="+", type=PATH, metavar="IMAGE_OR_FOLDER")
    add("--model", type=PATH, required=True, metavar="FILE", help="a run's model.pkl")
    add("--selector", "--drm_selector", dest="drm_selector", metavar="NAME", help="pem, csm, l2sm, nnm or a plugin's")
    add("--scope", "--drm_scope", dest="drm_scope", choices=SCOPES, help="batch needs images of one domain")
    gamma = Value(float, "a number of at least 0, or inf", lambda value: 0 <= value <= math.inf)
    add("--gamma", "--drm_gamma", dest="drm_gamma", type=gamma, metavar="G", help="0 is uniform, and inf one head")
    add("--adapt_to", type=PATH, metavar="FOLDER", help="first fit the heads' weights to these images of one domain")
    add("--variant", choices=["mix", "mix-full"], help="of that fit (default: mix)")
    add("--hparams", type=JSON, metavar="JSON", help=f"any of {', '.join(_CHANGEABLE)}")
    parser.add_run_options("device", "plugin")
    return parser


def predict(argv: Sequence[str]) -> int:
    options = _parser().read(argv)
    load_plugins(options.plugin or ())
    flags = {name: value for name, value in vars(options).items() if name in _CHANGEABLE and value is not None}
    wanted = (options.hparams or {}) | flags
    if options.adapt_to and wanted.keys() - {"backbone_weights"}:
        raise InputError("--adapt_to replaces the selector, so it takes no selector, scope or gamma")
    if options.variant and not options.adapt_to:
        raise InputError("--variant needs --adapt_to")
    files = _image_files(options.images)
    unlabelled = _image_files([options.adapt_to]) if options.adapt_to else []

    import torch

    from domainbed_drm.algorithms.drm import DRM
    from domainbed_drm.datasets.images.decoding import refuse_faulty
    from domainbed_drm.runtime.device import choose_device
    from domainbed_drm.training.model_file import build_model, read_model_file

    saved, device = read_model_file(options.model), choose_device(options.device or "auto")
    model = build_model(saved, device, _changes(saved, wanted))
    load, size = _image_loader(saved), model.eval_batch_size(64)
    refuse_faulty(files + unlabelled)

    def batches(paths: Sequence[str], title: str) -> Iterator[tuple[Sequence[str], "Tensor"]]:
        with progress_bar(len(paths), "image", title) as progress:
            for own in (paths[start : start + size] for start in range(0, len(paths), size)):
                yield own, torch.stack([load(path) for path in own]).to(device)
                progress.update(len(own))

    heads: list[str] = []
    if isinstance(model, DRM):
        heads = saved["sources"] + ["pooled"] * (model.layout.num_heads - len(saved["sources"]))
        if unlabelled:
            weights, r2 = model.adapt((x for _, x in batches(unlabelled, "Adapting")), options.variant or "mix")
            named = ", ".join(f"{name} {weight:.2f}" for name, weight in zip(heads, weights.tolist(), strict=False))
            note("adapted to %s. Weights: %s. R² = %.2f.", counted(len(unlabelled), "image"), named, r2)
        elif model.choice.gamma == 0:
            if wanted.keys() & {"drm_selector", "drm_scope"}:
                note("at γ = 0 all heads weigh alike, so a selector and a scope have no effect; see --gamma")
        elif model.choice.scope == "batch":
            note(
                "Transductive: each run of %d images chooses together, so they should be a mixed sample of one domain.",
                model.hparams["drm_group_size"],
            )
    elif unlabelled:
        raise InputError(f"--adapt_to needs a model of DRM's family, and this is one of {saved['args']['algorithm']}")

    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(["path", "class", "confidence", *(f"weight_{head}" for head in heads)])
    for paths, x in batches(files, ""):
        with torch.no_grad():
            logits, head_weights = _classify(model, x)
        for path, probabilities, own in zip(paths, logits.softmax(dim=1).cpu(), head_weights, strict=True):
            numbers = (f"{number:.6f}" for number in (probabilities.max(), *own))
            writer.writerow([guard_formula(path), guard_formula(saved["classes"][probabilities.argmax()]), *numbers])
    return 0


def _classify(model: Any, x: "Tensor") -> tuple["Tensor", list[list[float]]]:
    """The logits, and each sample's weights for the heads, if there are any."""
    from domainbed_drm.algorithms.drm import DRM
    from domainbed_drm.algorithms.drm.weighting import combine

    if not isinstance(model, DRM):
        return model.predict(x), [[]] * len(x)
    head_logits, weights = model.weigh_heads(x)
    return combine(head_logits, weights) if model.predicts_by_weights else model.predict(x), weights.T.tolist()


def _image_files(given: Sequence[str]) -> list[str]:
    files = []
    for entry in given:
        if not os.path.exists(entry):
            raise InputError(f"{entry} doesn't exist")
        found = list(FolderScan().images(entry)) if os.path.isdir(entry) else [entry]
        if not found:
            raise InputError(f"the folder {entry} holds no image")
        files += found
    return files


def _changes(saved: Mapping[str, Any], wanted: Mapping[str, Any]) -> dict[str, Any]:
    algorithm = saved["args"]["algorithm"]
    for name in wanted:
        if name not in _CHANGEABLE:
            raise InputError(f"{name} can't be changed after training; only {', '.join(_CHANGEABLE)} can")
        if name not in saved["model_hparams"]:
            raise InputError(f"{name} doesn't apply: this is a model of {algorithm}, which has no selector")
    if algorithm not in ALGORITHMS:
        return dict(wanted)
    checked = space_of(ALGORITHMS[algorithm], DatasetInfo("", ()), wanted).values()
    return {name: checked[name] for name in wanted}


def _image_loader(saved: Mapping[str, Any]) -> Callable[[str], "Tensor"]:
    """Prepares a file as the model's held-out images were prepared."""
    import torch

    from domainbed_drm.datasets.images.decoding import decode
    from domainbed_drm.datasets.images.domain import Preprocessing, channels_first

    dataset = saved["args"]["dataset"]
    if saved["preprocessing"]:
        steps, channels = Preprocessing(**saved["preprocessing"]), 3
    elif dataset in CATALOGUE:  # digits, in [0, 1]: grey, or red and green
        channels, side, _ = saved["image_shape"]
        steps = Preprocessing(side, (0.0,) * 3, (1.0,) * 3, as_viewed=False)
    else:
        raise InputError(f"only the plugin knows how {dataset} prepares its inputs; use load_model from Python")

    def load(file: str) -> "Tensor":
        image = steps.resized(decode(file, steps.as_viewed))
        image = image.convert("L").convert("RGB") if channels == 1 else image
        return steps.normalised(torch.from_numpy(channels_first(image)))[:channels]

    return load
