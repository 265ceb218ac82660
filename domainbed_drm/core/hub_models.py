"""What a Hugging Face model's configuration files say of it. Imports neither torch nor transformers."""

import importlib
import json
import math
import os
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from domainbed_drm.core.errors import InputError, describe, import_extra


def source_of(backbone: str, weights: str) -> str:
    """A folder in `backbone_weights`, or else the model's name on the hub."""
    return weights if weights and os.path.isdir(weights) else backbone.removeprefix("hf/")


def configuration_folder(source: str) -> Path:
    return Path(source) if os.path.isdir(source) else _downloaded(source)


@cache
def _downloaded(name: str) -> Path:
    hub = import_extra("huggingface_hub", "transformers")
    importlib.import_module("huggingface_hub.utils").disable_progress_bars()
    try:
        commit = Path(hub.hf_hub_download(name, "config.json")).parent.name  # the one that transformers will load
        return Path(hub.snapshot_download(name, revision=commit, allow_patterns=["modules.json", "*config*.json"]))
    except Exception as error:
        raise InputError(
            f"can't get the configuration of {name} ({describe(error)}). Without a network, copy the model's files "
            'to a folder, and add "backbone_weights": "FOLDER" to --hparams.'
        ) from error


def read_configuration(file: Path) -> Any:
    """Empty if the model has no such file."""
    try:
        return json.loads(file.read_bytes()) if file.exists() else {}
    except (OSError, ValueError) as error:
        raise InputError(f"can't read {file}: {describe(error)}") from error


class Quirks(NamedTuple):
    """How a vision model departs from the usual ones. Each is a reason for the correction `hf_features`."""

    reads_tokens: bool  # it has no class token, or it masks patches
    takes_bgr: bool
    rescales: bool  # its processor does more, or less, than (pixel / 255 − mean) / deviation


def quirks_of(source: str) -> Quirks:
    folder = configuration_folder(source)
    family = read_configuration(folder / "config.json").get("model_type")
    processor = read_configuration(folder / "processor_config.json").get("image_processor")
    processor = processor or read_configuration(folder / "preprocessor_config.json")
    kind = str(processor.get("image_processor_type") or processor.get("feature_extractor_type") or family).lower()
    # The defaults of these two classes, which a file needn't repeat.
    is_mobilevit, is_efficientnet = kind.startswith("mobilevit"), kind.startswith(("efficientnet", "align"))
    normalises = processor.get("do_normalize", not is_mobilevit)
    scale = processor.get("rescale_factor", 1 / 255) if processor.get("do_rescale", True) else 1
    does_more = is_efficientnet and (processor.get("include_top", True) or processor.get("rescale_offset"))
    return Quirks(
        reads_tokens=family in ("vit_mae", "ijepa"),
        takes_bgr=bool(is_mobilevit and processor.get("do_flip_channel_order", True)),
        rescales=bool(does_more or not normalises or not math.isclose(scale, 1 / 255, rel_tol=1e-4)),
    )
