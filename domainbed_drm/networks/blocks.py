"""The blocks of a backbone, whose outputs MIRO reads and MixStyle changes."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

from domainbed_drm.core.errors import InputError
from domainbed_drm.networks.frozen import FrozenNeck
from domainbed_drm.networks.hugging_face import HuggingFaceNetwork
from domainbed_drm.networks.pretrained import PretrainedEncoder
from domainbed_drm.networks.small import SeriesCNN, SmallCNN, SmallMLP

_OF_A_RESNET = ("maxpool", "layer1", "layer2", "layer3", "layer4")
# Each of their stages runs once, and gives (samples, channels, height, width). That isn't so of every family.
_TIMM_WITH_STAGES = ("ConvNeXt", "EfficientNet", "MobileNetV3", "RegNet")
_HUGGING_FACE_WITH_STAGES = ("convnext", "regnet", "resnet")


class NoBlocks(InputError):
    """The backbone has none, or none that we know."""


def blocks_of(featurizer: nn.Module) -> list[nn.Module]:
    """The modules at which the backbone's blocks end, in the order in which they run."""
    if isinstance(featurizer, SmallCNN):
        return list(featurizer.norms)
    if isinstance(featurizer, SeriesCNN):
        return [layer for layer in featurizer.modules() if isinstance(layer, nn.ReLU)]
    if isinstance(featurizer, FrozenNeck):
        raise NoBlocks("with freeze_backbone, training sees only cached features, so it can't reach any block")
    name = "mlp" if isinstance(featurizer, SmallMLP) else type(featurizer).__name__
    if isinstance(featurizer, PretrainedEncoder):
        name, featurizer = featurizer.name, featurizer.network
    if blocks := _known_blocks(featurizer):
        return list(blocks)
    raise NoBlocks(
        f"the backbone {name} has no known blocks. Use a ResNet or a ViT for images, cnn1d for series, or register "
        "a backbone that has a feature_blocks method"
    )


@contextmanager
def after_blocks(featurizer: nn.Module, function: Callable[[int, Tensor], Tensor | None]) -> Iterator[None]:
    """Within it, `function` gets each block's index and output. If it returns a tensor, that replaces the output."""
    if getattr(featurizer, "compiled", None) and featurizer.training:
        raise NotImplementedError("a compiled encoder doesn't stop after its blocks")

    def hook(index: int, block: nn.Module, inputs: object, output: Any) -> Any:
        if not isinstance(output, tuple):
            return function(index, output)
        changed = function(index, output[0])  # some layers of transformers add their attention weights
        return None if changed is None else (changed, *output[1:])

    with ExitStack() as hooks:
        for index, block in enumerate(blocks_of(featurizer)):
            hooks.enter_context(block.register_forward_hook(partial(hook, index)))
        yield


def with_block_outputs(featurizer: nn.Module, x: Tensor) -> tuple[Tensor, list[Tensor]]:
    """The features, and the output of each block."""
    outputs: list[Tensor] = []
    with after_blocks(featurizer, lambda _, output: outputs.append(output.float())):
        return featurizer(x), outputs


def _known_blocks(network: Any) -> Sequence[nn.Module]:
    """The stem and the stages of a convolutional network, or the embedding and every third layer of a ViT."""
    if hasattr(network, "feature_blocks"):  # a registered backbone's own
        return network.feature_blocks()
    parts = dict(network.named_children())
    if parts.keys() >= set(_OF_A_RESNET):
        return [parts[name] for name in _OF_A_RESNET]
    if parts.keys() >= {"patch_embed", "blocks"}:
        return [parts["patch_embed"], *parts["blocks"][2::3]]
    if type(network).__name__ in _TIMM_WITH_STAGES and hasattr(network, "feature_info"):
        return [network.get_submodule(stage["module"]) for stage in network.feature_info]
    if isinstance(network, HuggingFaceNetwork):
        kind = network.config.model_type
        stem = next(network.model.children())
        layers = next((module for module in network.modules() if isinstance(module, nn.ModuleList)), nn.ModuleList())
        if kind in _HUGGING_FACE_WITH_STAGES:
            return [stem, *layers]
        if len(layers) == getattr(network.config, "num_hidden_layers", None) and kind != "swin":
            return [stem, *layers[2::3]]
    return []
