"""`model.pkl`: a trained algorithm, and all that rebuilds it."""

import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from domainbed_drm.algorithms.base import Trainable
from domainbed_drm.algorithms.building import Blueprint
from domainbed_drm.core.errors import InputError, describe, log
from domainbed_drm.core.hparams import as_it_ran
from domainbed_drm.core.registry import ALGORITHMS
from domainbed_drm.core.spec.corrections import warn_of_outdated_model
from domainbed_drm.core.spec.input_kinds import InputShape
from domainbed_drm.networks.backbone import RANDOM_WEIGHTS, Backbone, check_backbone_name
from domainbed_drm.networks.frozen import FrozenNeck, frozen_backbone
from domainbed_drm.networks.pretrained import architecture_only
from domainbed_drm.runtime.device import refuse_mps
from domainbed_drm.runtime.module_state import load_weights, set_numbers
from domainbed_drm.runtime.randomness import side_stream
from domainbed_drm.runtime.tensor_files import Damaged, Unreadable, load_tensors
from domainbed_drm.serving.domainbed_models import read_domainbed_model
from domainbed_drm.serving.model import Model
from domainbed_drm.serving.raw_inputs import raw_inputs_of
from domainbed_drm.serving.weights_place import with_weights_found


def load_model(
    path: str | os.PathLike[str], device: str | torch.device = "cpu", hparams: Mapping[str, Any] | None = None
) -> Model:
    """The saved model, in evaluation mode. No code from the file runs, and it makes us import no plugin.

    `path` is a model file, or a run's folder for the model that validation selected. `hparams` replaces values
    that only prediction reads, such as `drm_selector`.
    """
    return model_of(read_model_file(path), device, hparams or {})


def model_of(saved: Mapping[str, Any], device: str | torch.device, changes: Mapping[str, Any]) -> Model:
    saved = {**saved, "model_hparams": saved["model_hparams"] | dict(changes)}
    return Model(
        build_algorithm(saved, device), raw_inputs_of(saved), saved["classes"], saved.get("sources", ()), saved
    )


def read_model_file(path: str | os.PathLike[str], variant: str = "") -> dict[str, Any]:
    """In a run's folder, it is the model that validation selected for `variant`."""
    file = _selected_in(Path(path), variant) if Path(path).is_dir() else Path(path)
    if not file.is_file():
        raise InputError(f"the model file {file} doesn't exist")
    try:
        saved = load_tensors(file)
    except Unreadable as error:
        if not isinstance(error, Damaged) and (theirs := read_domainbed_model(file)):
            return _migrated(theirs)
        raise InputError(f"can't load the model {file}: {error}") from error
    if "model_dict" not in saved:
        raise InputError(f"{file} is not a model file; use the run's model.pkl")
    return with_weights_found(_migrated(saved), file)


def _migrated(saved: Mapping[str, Any]) -> dict[str, Any]:
    """Formats 1 and 2, and DomainBed's files, state no kind of input. They had only images and rows."""
    implied = InputShape(saved["image_shape"])
    unstated = {"input_kind": implied.kind.name, "input_dtype": implied.dtype}
    return unstated | dict(saved) | {"model_hparams": as_it_ran(saved["model_hparams"])}


def _selected_in(folder: Path, variant: str) -> Path:
    for name in (f"model_best+{variant}.pkl", "model_best.pkl"):
        if (folder / name).exists():
            return folder / name
    if (folder / "model.pkl").exists():
        log.warning("%s has kept only its last step's model, which validation may not have selected", folder)
    return folder / "model.pkl"


def build_algorithm(saved: Mapping[str, Any], device: str | torch.device = "cpu") -> Trainable:
    name = saved["args"]["algorithm"]
    source, colon, _ = name.partition(":")
    if not (source in sys.modules if colon else name in ALGORITHMS):
        remedy = f"import {source}" if colon else "import its plugin, or pass --plugin"
        raise InputError(f"this model needs the algorithm {name!r}, which isn't registered: first {remedy}")
    values = saved["model_hparams"]
    weights = values.get("backbone_weights", "")
    if (
        saved["backbone_digest"]
        and weights not in ("", RANDOM_WEIGHTS)
        and not os.path.exists(os.path.expanduser(weights))
    ):
        raise InputError(
            f"this model's frozen backbone needs the weights {weights}. Put them beside the model, or give their path "
            'as the hyperparameter "backbone_weights"'
        )
    refuse_mps(device)
    try:
        check_backbone_name(values.get("backbone", "auto"))
    except ValueError as error:
        raise InputError(f"the model's backbone {error}") from error
    warn_of_outdated_model(values)
    shape = InputShape(saved["image_shape"], saved["input_kind"], saved["input_dtype"])
    built_on = tuple(saved["model_input_shape"]) if saved["backbone_digest"] else shape  # frozen features, or inputs
    try:
        with architecture_only(), side_stream(0):
            sizes = built_on, saved["model_num_classes"], saved["model_num_domains"]
            names = saved["args"]["dataset"], saved["classes"], saved.get("sources", ())
            model = Blueprint(ALGORITHMS[name], *sizes, values, saved["args"]["steps"], *names).build().algorithm
        load_weights(model, saved["model_dict"])
        set_numbers(model, saved.get("numbers", {}))
    except (RuntimeError, ValueError, KeyError) as error:
        raise InputError(f"the model file doesn't fit {name} as it is defined now: {describe(error)}") from error
    if saved["backbone_digest"]:
        backbone = frozen_backbone(Backbone.of(values, shape), shape)
        if backbone.digest != saved["backbone_digest"]:
            raise InputError("the frozen backbone's weights differ from those that this model was trained on")
        for module in model.modules():
            if isinstance(module, FrozenNeck):
                module.backbone = backbone
    model.to(device).eval()
    return model
