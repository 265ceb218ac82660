"""Which network the hyperparameters ask for."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from domainbed_drm.core.errors import InputError, unknown
from domainbed_drm.core.hub_models import source_of
from domainbed_drm.core.registry import BACKBONES
from domainbed_drm.core.spec.input_kinds import HUB_NAME, IMAGES, SERIES_CNN, TEXTS, InputShape
from domainbed_drm.networks.hugging_face import normalization_of

RANDOM_WEIGHTS = "random"
IMAGE_SIZE = 224
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


@dataclass(frozen=True)
class Backbone:
    name: str  # cnn, cnn1d, mlp, torchvision/NAME, timm/NAME, hf/NAME or a registered name
    weights: str = ""  # a file, "random", or empty for the published ones
    frozen: bool = False
    corrected: bool = True  # False for a model that was stored before the correction hf_features

    @classmethod
    def of(cls, hparams: Mapping[str, Any], input_shape: Sequence[int] = (3, IMAGE_SIZE, IMAGE_SIZE)) -> "Backbone":
        """By default, the backbone for image files."""
        shape = InputShape.of(input_shape)
        if shape.kind is TEXTS:
            return cls(TEXTS.encoder)
        name = hparams.get("backbone", "auto")
        frozen = hparams.get("freeze_backbone", False)
        is_photo = shape.kind is IMAGES and (shape[-1] > 32 or shape[-1] == hparams.get("image_size"))
        if name in ("auto", "cnn") and not frozen and not is_photo:  # cnn is the default of the small search space
            name = shape.kind.encoder
        if name == "auto" and hparams.get("resnet50_augmix"):
            name = "timm/resnet50.ram_in1k"
        elif name == "auto":
            name = "torchvision/resnet18" if hparams.get("resnet18") else "torchvision/resnet50"
        return cls(name, hparams.get("backbone_weights", ""), frozen, hparams.get("hf_features", True))

    @property
    def is_light(self) -> bool:
        return self.frozen or self.name == "mlp"

    def normalization(self) -> tuple[tuple[float, ...], tuple[float, ...]]:
        """The mean and deviation that the published weights were trained with."""
        if self.name in BACKBONES:
            cls = BACKBONES[self.name]
            return tuple(getattr(cls, "MEAN", IMAGENET_MEAN)), tuple(getattr(cls, "STD", IMAGENET_STD))
        if self.name.startswith("hf/"):
            return normalization_of(source_of(self.name, self.weights), self.corrected)
        if not self.name.startswith("timm/"):
            return IMAGENET_MEAN, IMAGENET_STD
        config = timm_config(self.name.removeprefix("timm/"))
        return tuple(config.mean), tuple(config.std)


def is_from_scratch(name: str) -> bool:
    return name in ("cnn", "mlp") or (name == SERIES_CNN and name not in BACKBONES)  # a plugin may have that name


def timm_config(name: str) -> Any:
    import timm

    architecture = name.partition(".")[0]
    if not timm.is_model(architecture):
        close = timm.list_models(f"{architecture[:3]}*")
        raise unknown("timm model", name, close or ["see timm.list_pretrained()"])
    try:
        return timm.models.get_pretrained_cfg(name) or timm.models.PretrainedCfg()
    except RuntimeError:
        raise unknown("timm model", name, timm.list_pretrained(f"{architecture}.*")) from None


def check_backbone_name(name: Any) -> None:
    # A name may come from a model file, so it must not be a path, nor one of timm's prefixes that load other files.
    pattern = rf"auto|cnn|cnn1d|mlp|timm/[\w.-]+|{HUB_NAME}"
    if not isinstance(name, str) or not (re.fullmatch(pattern, name) or name in BACKBONES):
        raise ValueError(
            'must be "auto", "cnn", "cnn1d", "mlp", "timm/NAME", "hf/OWNER/NAME", or a name that a plugin registers'
        )


def refuse_contradictions(hparams: Mapping[str, Any], small_images: bool) -> None:
    name = hparams["backbone"]
    resnets = [option for option in ("resnet18", "resnet50_augmix") if hparams[option]]
    if len(resnets) == 2:
        raise InputError("the hyperparameters resnet18 and resnet50_augmix contradict each other")
    # As in DomainBed, the ResNet switches pass small images by, so that one sweep can hold both sizes.
    if resnets and name != "auto" and not (small_images and is_from_scratch(name)):
        raise InputError(f'the hyperparameter {resnets[0]} contradicts backbone "{name}"')
    for option in ("freeze_backbone", "backbone_weights"):
        if hparams[option] and is_from_scratch(name):
            raise InputError(f'the hyperparameter {option} needs a pretrained backbone, not "{name}"')
    if hparams.get("batched_augmentation") and (hparams["freeze_backbone"] or not hparams["data_augmentation"]):
        other = "freeze_backbone" if hparams["freeze_backbone"] else "data_augmentation = false"
        raise InputError(f"the hyperparameter batched_augmentation contradicts {other}, which augments nothing")
    if hparams["freeze_backbone"] and not hparams["freeze_bn"]:
        raise InputError("the hyperparameter freeze_backbone contradicts freeze_bn = false")
