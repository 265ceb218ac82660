"""A backbone that is never trained, and the neck that is trained on its features."""

import hashlib
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from domainbed_drm.core.errors import InputError
from domainbed_drm.core.warm import kept_warm
from domainbed_drm.networks.backbone import Backbone
from domainbed_drm.networks.encoder import Encoder
from domainbed_drm.networks.pretrained import PretrainedEncoder
from domainbed_drm.runtime.randomness import side_stream


class FrozenBackbone:
    """Not a module, so that it is in no optimizer, checkpoint or model file."""

    def __init__(self, backbone: Backbone, image_shape: tuple[int, ...]):
        with side_stream(0):
            self.encoder = PretrainedEncoder(backbone, image_shape, dropout=0.0, freeze_bn=True).eval()
        self.n_outputs = self.encoder.n_outputs
        digest = hashlib.sha256(backbone.name.encode())
        for tensor in self.encoder.state_dict().values():
            digest.update(tensor.flatten().contiguous().view(torch.uint8).numpy())
        self.digest = digest.hexdigest()

    def __deepcopy__(self, memo: object) -> Self:
        return self

    @torch.no_grad()
    def __call__(self, images: Tensor) -> Tensor:
        return self.encoder.to(images.device)(images)


@kept_warm
def frozen_backbone(backbone: Backbone, image_shape: tuple[int, ...]) -> FrozenBackbone:
    return FrozenBackbone(backbone, image_shape)


class FrozenNeck(Encoder):
    """Takes features. Once `backbone` is set, as `load_model` does, it takes the backbone's inputs too."""

    n_outputs = 256

    def __init__(self, n_features: int, dropout: float, scales: bool):
        super().__init__()
        self.n_features, self.scales = n_features, scales
        self.layers = nn.Sequential(nn.Dropout(dropout), nn.Linear(n_features, self.n_outputs), nn.ReLU())
        self.backbone: FrozenBackbone | None = None

    def encode(self, x: Tensor) -> Tensor:
        if x.shape[1:] != (self.n_features,) or not x.is_floating_point():
            if self.backbone is None:
                raise InputError("with freeze_backbone, an algorithm is built on features, not on images")
            x = self.backbone(x)
        # Backbones differ severalfold in the length of their features, and one range of learning rates serves all.
        return self.layers(F.normalize(x) if self.scales else x)
