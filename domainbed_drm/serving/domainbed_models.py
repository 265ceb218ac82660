"""Reads a model.pkl that DomainBed wrote, as if it were ours. No code from the file runs."""

import re
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch

from domainbed_drm.core.errors import InputError
from domainbed_drm.datasets.images.domain import Preprocessing
from domainbed_drm.networks.backbone import IMAGENET_MEAN, IMAGENET_STD

# Those whose prediction is classifier(featurizer(x)), as ERM's is.
_PREDICT_AS_ERM = {
    *("ERM", "IRM", "VREx", "Mixup", "GroupDRO", "MLDG", "CORAL", "MMD", "DANN", "CDANN", "RSC", "SD", "ANDMask"),
    *("SANDMask", "IGA", "SelfReg", "IB_ERM", "IB_IRM", "CAD", "CondCAD", "Transfer", "TRM", "Fishr", "EQRM", "RDM"),
    *("CausIRL_MMD", "CausIRL_CORAL"),
}
_DECIDE_THE_NETWORK = ("resnet18", "resnet50_augmix", "nonlinear_classifier")


def read_domainbed_model(file: Path) -> dict[str, Any] | None:
    """None if the file isn't one."""
    # A random draw leaves NumPy's numbers among the hyperparameters.
    scalar = np.float64().__reduce__()[0]
    numbers: list[Any] = [(scalar, f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")]
    numbers += [np.dtype, *(type(np.dtype(kind)) for kind in ("f8", "f4", "i8", "i4", "?", "U"))]
    try:
        with torch.serialization.safe_globals(numbers):
            saved = torch.load(file, map_location="cpu", weights_only=True)
        args, hparams, shape = saved["args"], saved["model_hparams"], tuple(saved["model_input_shape"])
        algorithm, dataset, weights = args["algorithm"], args["dataset"], saved["model_dict"]
    except Exception:
        return None
    is_small = shape[-1] <= 32
    if (
        algorithm not in _PREDICT_AS_ERM
        or shape[1:] not in ((28, 28), (224, 224))
        or (hparams.get("vit") and not is_small)
    ):
        raise InputError(
            f"{file} is DomainBed's model of {algorithm}, with a network or a predict that we don't have. To use it, "
            "build its class from domainbed.algorithms, and pass the file's model_dict to load_state_dict"
        )
    ours = {_our_key(key): value for key, value in weights.items() if key.startswith(("featurizer.", "classifier."))}
    ours |= {key.replace("featurizer", "network.0", 1).replace("classifier", "network.1", 1): ours[key] for key in ours}
    steps = Preprocessing(shape[-1], IMAGENET_MEAN, IMAGENET_STD, as_viewed=False)
    return {
        "args": {"algorithm": "ERM", "dataset": dataset, "steps": args.get("steps") or 1},
        "model_input_shape": shape,
        "model_num_classes": saved["model_num_classes"],
        "model_num_domains": saved["model_num_domains"],
        "model_hparams": {name: bool(hparams.get(name)) for name in _DECIDE_THE_NETWORK},
        "model_dict": ours,
        "classes": [str(label) for label in range(saved["model_num_classes"])],
        "image_shape": shape,
        "preprocessing": None if is_small else asdict(steps),
        "backbone_digest": "",
    }


def _our_key(key: str) -> str:
    """The MNIST network's layers have other names here. A ResNet's are the same."""
    key = re.sub(r"^featurizer\.conv(\d)", lambda found: f"featurizer.convolutions.{int(found[1]) - 1}", key)
    return re.sub(r"^featurizer\.bn(\d)", r"featurizer.norms.\1", key)
