"""Vision models from Hugging Face, through transformers. No code of theirs is ever run."""

import inspect
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from domainbed_drm.core.errors import InputError, abridged, describe, import_extra
from domainbed_drm.core.hub_models import Quirks, quirks_of, source_of
from domainbed_drm.core.warm import kept_warm
from domainbed_drm.networks.weights import cut_short, read_trunk
from domainbed_drm.runtime.randomness import side_stream

_WITHOUT_POOLER = ("vit", "deit")  # their checkpoints hold none, so it would be random
# Where a model gives no pooled output, we take what its own classifier takes.
_BY_CLASS_TOKEN = (*_WITHOUT_POOLER, "vit_mae", "vit_msn", "pvt")
_BY_MEAN = ("ijepa",)
_PROBE_COLOURS = np.array([(0, 0, 0), (255, 255, 255), (200, 120, 30)])


class HuggingFaceNetwork(nn.Module):
    def __init__(self, name: str, weights: str, *, pretrained: bool, corrected: bool):
        """`weights` may be a folder that `save_pretrained` wrote, or a file in place of the hub's weights."""
        super().__init__()
        transformers, source = quiet_transformers(), source_of(name, weights)
        config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
        config = getattr(config, "vision_config", config)  # one of CLIP's two towers
        options: dict[str, Any] = {"add_pooling_layer": False} if config.model_type in _WITHOUT_POOLER else {}
        cls = transformers.MODEL_MAPPING.get(type(config), None)
        if cls is None or cls.main_input_name != "pixel_values":
            raise InputError(f"{name} is no vision model that transformers knows; its type is {config.model_type}")
        if config.model_type == "vit_mae" and corrected:
            config.mask_ratio = 0.0  # it would hide most patches, even in evaluation
        self.model = with_weights(cls, config, source, weights, **options) if pretrained else cls(config, **options)
        self.name, self.config, self.corrected = name, config, corrected
        self.patch_size: Any = getattr(config, "patch_size", None)
        takes_other_sizes = "interpolate_pos_encoding" in inspect.signature(self.model.forward).parameters
        self._options = {"interpolate_pos_encoding": True} if takes_other_sizes else {}
        self.quirks = quirks_of(source) if corrected else Quirks(False, False, False)
        if any(self.quirks):  # enters the digest by which cached features are found
            self.register_buffer("applied_quirks", torch.tensor(self.quirks))

    def forward(self, x: Tensor) -> Tensor:
        family, options = self.config.model_type, dict[str, Any](self._options)
        if x.shape[1] < 3:
            x = torch.cat([x] * 3, dim=1)[:, :3]
        if self.quirks.takes_bgr:
            x = x.flip(1)
        if family == "vit_mae" and self.corrected:  # it sorts the patches by this, and would else draw it at random
            patches = (x.shape[2] // self.patch_size) * (x.shape[3] // self.patch_size)
            options["noise"] = torch.arange(patches, device=x.device).expand(len(x), -1)
        output = self.model(pixel_values=x, **options)
        if getattr(output, "pooler_output", None) is not None:
            return output.pooler_output.flatten(1)
        if family in _BY_CLASS_TOKEN or not self.corrected:
            return output.last_hidden_state[:, 0]
        if family in _BY_MEAN:
            return output.last_hidden_state.mean(dim=1)
        raise InputError(
            f"{self.name} gives no pooled output, and how to pool its family, {family}, isn't known. "
            "Use the model from timm, or register a backbone that pools it"
        )


@kept_warm
def normalization_of(source: str, corrected: bool) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """The mean and deviation of red, green and blue that give what the model's own processor makes of plain colours."""
    transformers = quiet_transformers()
    try:
        processor = transformers.AutoImageProcessor.from_pretrained(source, trust_remote_code=False)
        if not corrected:
            return tuple(processor.image_mean), tuple(processor.image_std)
        images = [Image.new("RGB", (64, 64), tuple(colour)) for colour in _PROBE_COLOURS.tolist()]
        pixels = processor(images, return_tensors="pt")["pixel_values"]
    except Exception as error:
        raise InputError(
            f"can't get the image processor of {source} ({describe(error)}). Without a network, save the model and "
            'its processor with save_pretrained, and add "backbone_weights": "FOLDER" to --hparams.'
        ) from error
    quirks = quirks_of(source)
    if pixels.dim() == 4 and pixels.shape[1] == 3:
        middle = pixels[:, :, pixels.shape[2] // 2, pixels.shape[3] // 2].double()
        theirs = (middle.flip(1) if quirks.takes_bgr else middle).numpy()
        mean, std = getattr(processor, "image_mean", None), getattr(processor, "image_std", None)
        if quirks.rescales or mean is None or std is None:
            std = 1 / (theirs[1] - theirs[0])
            mean = 0 - theirs[0] * std
            mean, std = ([float(f"{value:.6g}") for value in values] for values in (mean, std))  # alike on any machine
        if np.allclose((_PROBE_COLOURS / 255 - mean) / std, theirs, rtol=1e-3, atol=1e-3):
            return tuple(np.broadcast_to(mean, 3).tolist()), tuple(np.broadcast_to(std, 3).tolist())
    raise InputError(
        f"the image processor of {source} does more to an image than shift and scale its channels. "
        "Use the model from timm, or register a backbone that prepares its inputs"
    )


def quiet_transformers() -> Any:
    transformers = import_extra("transformers", "transformers")
    transformers.logging.set_verbosity_error()  # it would list the classifier's unused weights in every job
    transformers.logging.disable_progress_bar()
    return transformers


def with_weights(
    cls: Any, config: Any, source: str, weights: str, unused: tuple[str, ...] = (), **options: Any
) -> nn.Module:
    """Only weights whose names begin with one of `unused` may be missing."""
    from safetensors import SafetensorError

    place: dict[str, Any] = {"pretrained_model_name_or_path": source, "use_safetensors": True}
    if weights and weights != source:
        with torch.device("meta"), side_stream(0):
            outline = cls(config, **options)
        place = {"pretrained_model_name_or_path": None, "state_dict": read_trunk(weights, outline)}
    try:
        model, loading = cls.from_pretrained(
            **place, config=config, dtype=torch.float32, output_loading_info=True, **options
        )
    except SafetensorError as error:
        raise cut_short(source) from error
    missing = [key for key in loading["missing_keys"] if not key.endswith("num_batches_tracked")]
    if missing := sorted(key for key in missing if not key.startswith(unused)):
        raise InputError(f"{weights or source} lacks {abridged(missing, 3)}, so those weights would be random")
    return model
