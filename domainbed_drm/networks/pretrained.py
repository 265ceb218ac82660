"""Backbones from torchvision and timm."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from domainbed_drm.core.errors import InputError, abridged, describe
from domainbed_drm.networks.backbone import RANDOM_WEIGHTS, Backbone, timm_config
from domainbed_drm.networks.encoder import Encoder

_skip_weights = ContextVar("skip_weights", default=False)


@contextmanager
def architecture_only() -> Iterator[None]:
    """Build backbones without fetching weights, for callers that bring a whole state of their own."""
    token = _skip_weights.set(True)
    try:
        yield
    finally:
        _skip_weights.reset(token)


class PretrainedEncoder(Encoder):
    def __init__(self, backbone: Backbone, input_shape: Sequence[int], dropout: float, freeze_bn: bool):
        super().__init__()
        if len(input_shape) != 3:
            raise InputError(f"the backbone {backbone.name} needs images, not inputs of shape {input_shape}")
        weights = RANDOM_WEIGHTS if _skip_weights.get() else backbone.weights
        library, name = backbone.name.split("/", 1)
        build = _timm_network if library == "timm" else _torchvision_resnet
        try:
            self.network = build(name, weights, input_shape)
        except InputError:
            raise
        except Exception as error:
            if weights:
                raise InputError(f"can't build {backbone.name} from {weights} weights: {describe(error)}") from error
            raise InputError(
                f"can't get the pretrained weights of {backbone.name} ({describe(error)}). "
                'Without a network, copy them to a file and add "backbone_weights": "FILE" to --hparams.'
            ) from error
        try:
            with torch.no_grad():
                self.n_outputs = self.network.eval()(torch.zeros(1, *input_shape)).shape[1]
        except (RuntimeError, AssertionError, ValueError) as error:
            raise InputError(f"{backbone.name} can't take images of shape {input_shape}: {describe(error)}") from error
        self.dropout = nn.Dropout(dropout)
        self.freeze_bn = freeze_bn
        self.train()

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for module in self.network.modules():
            if self.freeze_bn and isinstance(module, nn.modules.batchnorm._BatchNorm):
                module.eval()  # its statistics stay fixed; its scale and shift still learn
        return self

    def encode(self, x: Tensor) -> Tensor:
        return self.dropout(self.network(x.to(memory_format=torch.channels_last)))


def _torchvision_resnet(name: str, weights: str, input_shape: Sequence[int]) -> nn.Module:
    from torchvision.models import get_model

    network = get_model(name, weights=None if weights else "IMAGENET1K_V1")
    network.fc = nn.Identity()
    if weights not in ("", RANDOM_WEIGHTS):
        state = {key: value for key, value in _read_weights(weights).items() if not key.startswith("fc.")}
        _check_fit(network.load_state_dict(state, strict=False), name, weights)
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
        state = {key: value for key, value in _read_weights(weights).items() if key.rpartition(".")[0] not in heads}
        headless = {"num_classes": 0, "label_offset": 0}
        options["pretrained_cfg_overlay"] = {"state_dict": state, "custom_load": False} | headless
    return timm.create_model(name, pretrained=weights != RANDOM_WEIGHTS, **options)


def _check_fit(outcome: Any, name: str, weights: str) -> None:
    if wrong := outcome.missing_keys + outcome.unexpected_keys:
        raise InputError(f"{weights} doesn't hold the weights of {name}: {abridged(wrong, 3)} don't match")


def _read_weights(file: str) -> dict[str, Tensor]:
    path = Path(file).expanduser()
    try:
        with path.open("rb") as opened:
            is_safetensors = opened.read(9)[8:] == b"{"  # by content: hub caches drop the extension
        if is_safetensors:
            from safetensors.torch import load_file

            return load_file(path)
        state = torch.load(path, map_location="cpu", weights_only=True)
    except OSError as error:
        raise InputError(f"can't read the backbone_weights file {file}: {error.strerror}") from error
    except Exception as error:
        raise InputError(f"{file} is neither a safetensors file nor a torch file of plain tensors") from error
    for wrapper in ("state_dict", "model"):
        state = state.get(wrapper, state) if isinstance(state, dict) else state
    if not isinstance(state, dict) or not state or not all(isinstance(v, Tensor) for v in state.values()):
        raise InputError(f"{file} holds no state dict")
    return {key.removeprefix("module."): value for key, value in state.items()}
