"""`model.pkl`: a trained algorithm, and all that rebuilds it."""

import os
import sys
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import nn

from domainbed_drm.algorithms.base import Algorithm
from domainbed_drm.algorithms.building import Blueprint
from domainbed_drm.core.errors import InputError, describe, log
from domainbed_drm.core.hparams import Hparams
from domainbed_drm.core.lazy import load
from domainbed_drm.core.registry import ALGORITHMS
from domainbed_drm.core.spec import RunSpec
from domainbed_drm.networks.backbone import Backbone, check_backbone_name
from domainbed_drm.networks.frozen import FrozenNeck, frozen_backbone
from domainbed_drm.networks.pretrained import architecture_only
from domainbed_drm.runtime.module_state import cpu_copy, load_weights
from domainbed_drm.runtime.randomness import side_stream
from domainbed_drm.runtime.tensor_files import Damaged, Unreadable, load_tensors, save_tensors
from domainbed_drm.training.data import RunData
from domainbed_drm.training.deployed import Deployed
from domainbed_drm.training.scores import Evaluation


class ModelKeeper:
    """Writes a run's model files. A hook's model gets its own, as model+NAME.pkl, if it is a copy of the algorithm."""

    def __init__(self, spec: RunSpec, args: dict[str, Any], hparams: Hparams, data: RunData):
        self.spec = spec
        self.best: dict[str, dict[str, Any]] = {}  # by variant
        self._description = {
            "args": args,
            "model_input_shape": data.input_shape,
            "model_num_classes": len(data.classes),
            "model_num_domains": len(spec.sources),
            "model_hparams": hparams,
            "sources": [spec.info.domains[domain] for domain in spec.sources],
            "classes": data.classes,
            "image_shape": data.image_shape,
            "preprocessing": data.preprocessing and asdict(data.preprocessing),
            "encoding": data.encoding and asdict(data.encoding),
            "backbone_digest": data.frozen.digest if data.frozen else "",
        }

    def after_record(self, step: int, models: Mapping[str, Any], evaluation: Evaluation) -> None:
        """`models` is by variant, with the algorithm under the empty name."""
        spec, is_last = self.spec, step == self.spec.steps - 1
        if spec.skip_model_save:
            return
        for name, model in models.items():
            if type(model) is not type(models[""]):
                continue
            if spec.keeps_best_model and name in evaluation.improved:
                self.best[name] = _snapshot(step, model)
            if spec.save_model_every_checkpoint:
                self._write(f"model_step{step}", name, _snapshot(step, model))
            if is_last:
                self._write("model", name, _snapshot(step, model))
        for name in evaluation.recommended:  # it has a best step of its own, and that is what the tables score
            if spec.keeps_best_model and name in evaluation.improved:
                self.best[name] = _snapshot(step, models[""])
        for name, snapshot in self.best.items() if is_last and spec.keeps_best_model else ():
            self._write("model_best", name, snapshot)

    def state_dict(self) -> dict[str, Any]:
        return self.best

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.best = dict(state)

    def _write(self, stem: str, variant: str, snapshot: dict[str, Any]) -> None:
        name = f"{stem}+{variant}.pkl" if variant else f"{stem}.pkl"
        save_tensors(Path(self.spec.output_dir, name), self._description | snapshot)


def _snapshot(step: int, model: nn.Module) -> dict[str, Any]:
    return {"step": step, "model_dict": cpu_copy(model.state_dict())}


def load_model(
    path: str | os.PathLike[str], device: str | torch.device = "cpu", hparams: Mapping[str, Any] | None = None
) -> Algorithm:
    """The saved algorithm, in evaluation mode. No code from the file runs, and it makes us import no plugin.

    `path` is a model file or a run's folder. `hparams` replaces values that only prediction reads, such as
    `drm_selector`. The model also has its `classes`, `sources` and `preprocessing`, and `classify` for raw inputs.
    """
    saved = read_model_file(path)
    return Deployed(build_model(saved, device, hparams), saved).equipped_model()


def read_model_file(path: str | os.PathLike[str]) -> dict[str, Any]:
    file = _file_in(Path(path)) if Path(path).is_dir() else Path(path)
    if not file.is_file():
        raise InputError(f"the model file {file} doesn't exist")
    try:
        saved = load_tensors(file)
    except Unreadable as error:
        if not isinstance(error, Damaged) and (theirs := load("compat.models:read_domainbed_model")(file)):
            return theirs
        raise InputError(f"can't load the model {file}: {error}") from error
    if "model_dict" not in saved:
        raise InputError(f"{file} is not a model file; use the run's model.pkl")
    return saved


def _file_in(folder: Path) -> Path:
    last, best = folder / "model.pkl", folder / "model_best.pkl"
    if last.exists() and best.exists():
        for_mix = folder / "model_best+mix.pkl"
        selected = f"{best}, or {for_mix} for adapting" if for_mix.exists() else best
        log.warning("%s is the last step's model. The one that source validation selects is %s", last, selected)
    return best if best.exists() and not last.exists() else last  # sweep trim may have removed either


def build_model(
    saved: Mapping[str, Any], device: str | torch.device = "cpu", hparams: Mapping[str, Any] | None = None
) -> Algorithm:
    name = saved["args"]["algorithm"]
    source, colon, _ = name.partition(":")
    if not (source in sys.modules if colon else name in ALGORITHMS):
        remedy = f"import {source}" if colon else "import its plugin, or pass --plugin"
        raise InputError(f"this model needs the algorithm {name!r}, which isn't registered: first {remedy}")
    values = dict(saved["model_hparams"]) | dict(hparams or {})
    try:
        check_backbone_name(values.get("backbone", "auto"))
        with architecture_only(), side_stream(0):
            sizes = tuple(saved["model_input_shape"]), saved["model_num_classes"], saved["model_num_domains"]
            model = Blueprint(ALGORITHMS[name], *sizes, values, saved["args"]["steps"]).build().algorithm
        load_weights(model, saved["model_dict"])
    except (RuntimeError, ValueError, KeyError) as error:
        raise InputError(f"the model file doesn't fit {name} as it is defined now: {describe(error)}") from error
    if saved["backbone_digest"]:
        backbone = frozen_backbone(Backbone.of(values), tuple(saved["image_shape"]))
        if backbone.digest != saved["backbone_digest"]:
            raise InputError("the frozen backbone's weights differ from those that this model was trained on")
        for module in model.modules():
            if isinstance(module, FrozenNeck):
                module.backbone = backbone
    model.to(device).eval()
    return model
