"""Backbones from torchvision, timm, Hugging Face and plugins."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Self

import torch
from torch import Tensor, nn

from domainbed_drm.core.errors import InputError, describe
from domainbed_drm.core.registry import BACKBONES
from domainbed_drm.core.spec.input_kinds import IMAGES, InputShape
from domainbed_drm.networks.backbone import RANDOM_WEIGHTS, Backbone, timm_config
from domainbed_drm.networks.encoder import Encoder
from domainbed_drm.networks.folding import can_fold, folded_forward
from domainbed_drm.networks.hugging_face import HuggingFaceNetwork
from domainbed_drm.networks.weights import load_trunk, read_trunk
from domainbed_drm.runtime.averaging import batch_norms
from domainbed_drm.runtime.randomness import side_stream

_skip_weights = ContextVar("skip_weights", default=False)


@contextmanager
def architecture_only() -> Iterator[None]:
    """Build backbones without fetching weights, for callers that bring a whole state of their own."""
    token = _skip_weights.set(True)
    try:
        yield
    finally:
        _skip_weights.reset(token)


def skips_weights() -> bool:
    return _skip_weights.get()


def blank_batch(size: int, input_shape: Sequence[int]) -> Tensor:
    """Zeros of the inputs' type, on which a network shows what it gives."""
    return torch.zeros(size, *input_shape, dtype=getattr(torch, InputShape.of(input_shape).dtype))


class PretrainedEncoder(Encoder):
    def __init__(self, backbone: Backbone, input_shape: Sequence[int], dropout: float, freeze_bn: bool):
        super().__init__()
        shape = InputShape.of(input_shape)
        if shape.kind is not IMAGES and backbone.name not in BACKBONES:
            raise InputError(f"the backbone {backbone.name} needs images, not inputs of shape {input_shape}")
        weights = RANDOM_WEIGHTS if skips_weights() else backbone.weights
        try:
            self.network = _build(backbone, weights, input_shape)
        except InputError:
            raise
        except Exception as error:
            if weights or backbone.name in BACKBONES:
                origin = f" from {weights} weights" * bool(weights)
                raise InputError(f"can't build {backbone.name}{origin}: {describe(error)}") from error
            raise InputError(
                f"can't get the pretrained weights of {backbone.name} ({describe(error)}). "
                'Without a network, copy them to a file and add "backbone_weights": "FILE" to --hparams.'
            ) from error
        self.name = backbone.name
        try:
            with torch.no_grad():
                features = self.network.eval()(blank_batch(1, shape))
        except InputError:
            raise
        except (RuntimeError, AssertionError, ValueError) as error:
            refuse_partial_patches(self, input_shape)
            raise InputError(
                f"{backbone.name} can't take {shape.kind.name} of shape {shape}: {describe(error)}"
            ) from error
        if not isinstance(features, Tensor) or features.dim() != 2:
            found = tuple(features.shape) if isinstance(features, Tensor) else type(features).__name__
            raise InputError(f"the backbone {backbone.name} must give (samples, features), and gives {found}")
        self.n_outputs = features.shape[1]
        self.dropout = nn.Dropout(dropout)
        self.freeze_bn = freeze_bn
        self.train()

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if self.freeze_bn:
            for norm in batch_norms(self.network):
                norm.eval()  # its statistics stay fixed; its scale and shift still learn
        return self

    def encode(self, x: Tensor) -> Tensor:
        if self.name not in BACKBONES:  # a plugin's network may call view, which needs the usual order
            x = x.to(memory_format=torch.channels_last)
        return self.dropout(folded_forward(self.network, x) if can_fold(self.network, x) else self.network(x))


def refuse_partial_patches(model: nn.Module, input_shape: Sequence[int]) -> None:
    """A network would silently drop the pixels beyond its last whole patch. A saved model may still do so."""
    for encoder in model.modules():
        if not isinstance(encoder, PretrainedEncoder):
            continue
        patch = getattr(getattr(encoder.network, "patch_embed", encoder.network), "patch_size", None)
        patch = patch[0] if isinstance(patch, tuple | list) else patch
        for side in input_shape[1:]:
            if isinstance(patch, int) and side % patch:
                lower = side - side % patch
                nearest = " or ".join(str(size) for size in (lower, lower + patch) if size)
                raise InputError(
                    f"{encoder.name} cuts images into patches of {patch} pixels, so it would ignore a part of each at "
                    f"{side} pixels. Use an image_size of {nearest}"
                )


def _build(backbone: Backbone, weights: str, input_shape: Sequence[int]) -> nn.Module:
    library, _, name = backbone.name.partition("/")
    if library == "hf" and name:
        pretrained = weights != RANDOM_WEIGHTS
        return HuggingFaceNetwork(backbone.name, backbone.weights, pretrained=pretrained, corrected=backbone.corrected)
    if name:
        return (_timm_network if library == "timm" else _torchvision_resnet)(name, weights, input_shape)
    network = BACKBONES[backbone.name](tuple(input_shape))
    if weights not in ("", RANDOM_WEIGHTS):
        load_trunk(network, backbone.name, weights)
    return network


def _torchvision_resnet(name: str, weights: str, input_shape: Sequence[int]) -> nn.Module:
    from torchvision.models import get_model

    network = get_model(name, weights=None if weights else "IMAGENET1K_V1")
    network.fc = nn.Identity()
    if weights not in ("", RANDOM_WEIGHTS):
        load_trunk(network, name, weights, heads=["fc"])
    if input_shape[0] != 3:
        first = network.conv1
        first.weight = nn.Parameter(first.weight.detach()[:, torch.arange(input_shape[0]) % 3].contiguous())
        first.in_channels = input_shape[0]
    return network


def _timm_network(name: str, weights: str, input_shape: Sequence[int]) -> nn.Module:
    import timm

    config = timm_config(name)
    options: dict[str, Any] = {"num_classes": 0, "in_chans": input_shape[0]}
    if config.fixed_input_size and tuple(config.input_size[1:]) != tuple(input_shape[1:]):
        options["img_size"] = tuple(input_shape[1:])
    if weights not in ("", RANDOM_WEIGHTS):
        # Through timm's loader, which resizes position embeddings and adapts the first layer. It insists on
        # every key only if it has no head to drop, so we drop that.
        heads = [config.classifier] if isinstance(config.classifier, str) else config.classifier or ()
        with torch.device("meta"), side_stream(0):
            outline = timm.create_model(name, **options)
        state = read_trunk(weights, outline, heads)
        headless = {"num_classes": 0, "label_offset": 0}
        options["pretrained_cfg_overlay"] = {"state_dict": state, "custom_load": False} | headless
    return timm.create_model(name, pretrained=weights != RANDOM_WEIGHTS, **options)
