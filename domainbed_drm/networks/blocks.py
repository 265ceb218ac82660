"""The blocks of a ResNet or a ViT, whose outputs methods such as MIRO read."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from domainbed_drm.core.errors import InputError
from domainbed_drm.networks.hugging_face import HuggingFaceNetwork

_STAGES = ("layer1", "layer2", "layer3", "layer4")


def blocks_of(network: Any) -> Sequence[nn.Module]:
    """The stem and the four stages of a ResNet, or the embedding and every third layer of a ViT."""
    if hasattr(network, "feature_blocks"):  # a registered backbone's own
        return network.feature_blocks()
    parts = dict(network.named_children())
    if parts.keys() >= {"maxpool", *_STAGES}:
        return [parts[name] for name in ("maxpool", *_STAGES)]
    if isinstance(network, HuggingFaceNetwork):
        kind = network.config.model_type
        stem = next(network.model.children())
        layers = next((module for module in network.modules() if isinstance(module, nn.ModuleList)), nn.ModuleList())
        if kind == "resnet":
            return [stem, *layers]
        if len(layers) == getattr(network.config, "num_hidden_layers", None) and kind != "swin":
            return [stem, *layers[2::3]]
    elif parts.keys() >= {"patch_embed", "blocks"}:
        return [parts["patch_embed"], *parts["blocks"][2::3]]
    raise InputError(
        f"the blocks of {type(network).__name__} aren't known. Use a ResNet or a ViT, or register a backbone that has "
        "a feature_blocks method"
    )
