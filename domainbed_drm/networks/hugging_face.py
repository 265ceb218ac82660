"""Vision models from Hugging Face, through transformers. No code of theirs is ever run."""

import inspect
import os
from typing import Any

import torch
from torch import Tensor, nn

from domainbed_drm.core.errors import InputError, abridged, describe, import_extra
from domainbed_drm.core.warm import kept_warm
from domainbed_drm.networks.weights import cut_short, read_weights

# Their checkpoints hold no pooler, so it would be random. The class token is the feature.
_WITHOUT_POOLER = ("vit", "deit")


class HuggingFaceNetwork(nn.Module):
    def __init__(self, name: str, weights: str, *, pretrained: bool):
        """`weights` may be a folder that `save_pretrained` wrote, or a file in place of the hub's weights."""
        super().__init__()
        transformers, source = _transformers(), source_of(name, weights)
        config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
        config = getattr(config, "vision_config", config)  # one of CLIP's two towers
        options = {"add_pooling_layer": False} if config.model_type in _WITHOUT_POOLER else {}
        cls = transformers.MODEL_MAPPING.get(type(config), None)
        if cls is None or cls.main_input_name != "pixel_values":
            raise InputError(f"hf/{name} is no vision model that transformers knows; its type is {config.model_type}")
        if pretrained:
            self.model = _with_weights(cls, config, options, source, weights)
        else:
            self.model = cls(config, **options)
        self.config = config
        self.patch_size = getattr(config, "patch_size", None)
        takes_other_sizes = "interpolate_pos_encoding" in inspect.signature(self.model.forward).parameters
        self._options = {"interpolate_pos_encoding": True} if takes_other_sizes else {}

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[1] < 3:
            x = torch.cat([x] * 3, dim=1)[:, :3]
        output = self.model(pixel_values=x, **self._options)
        if getattr(output, "pooler_output", None) is None:
            return output.last_hidden_state[:, 0]
        return output.pooler_output.flatten(1)


def source_of(name: str, weights: str) -> str:
    return weights if weights and os.path.isdir(weights) else name


@kept_warm
def normalization_of(source: str) -> tuple[tuple[float, ...], tuple[float, ...]]:
    transformers = _transformers()
    try:
        processor = transformers.AutoImageProcessor.from_pretrained(source, trust_remote_code=False)
        return tuple(processor.image_mean), tuple(processor.image_std)
    except Exception as error:
        raise InputError(
            f"can't get the image processor of {source} ({describe(error)}). Without a network, save the model and "
            'its processor with save_pretrained, and add "backbone_weights": "FOLDER" to --hparams.'
        ) from error


def _transformers() -> Any:
    transformers = import_extra("transformers", "transformers")
    transformers.logging.set_verbosity_error()  # it would list the classifier's unused weights in every job
    transformers.logging.disable_progress_bar()
    return transformers


def _with_weights(cls: Any, config: Any, options: dict[str, Any], source: str, weights: str) -> nn.Module:
    from safetensors import SafetensorError

    place: dict[str, Any] = {"pretrained_model_name_or_path": source, "use_safetensors": True}
    if weights and weights != source:
        place = {"pretrained_model_name_or_path": None, "state_dict": read_weights(weights)}
    try:
        model, loading = cls.from_pretrained(
            **place, config=config, dtype=torch.float32, output_loading_info=True, **options
        )
    except SafetensorError as error:
        raise cut_short(source) from error
    if missing := sorted(key for key in loading["missing_keys"] if not key.endswith("num_batches_tracked")):
        raise InputError(f"{weights or source} lacks {abridged(missing, 3)}, so those weights would be random")
    return model
