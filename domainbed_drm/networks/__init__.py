"""Featurizers and heads, under the names that DomainBed's algorithms use."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from domainbed_drm.core.spec.input_kinds import SERIES_CNN
from domainbed_drm.networks.backbone import Backbone, is_from_scratch
from domainbed_drm.networks.blocks import after_blocks, blocks_of
from domainbed_drm.networks.encoder import Encoder
from domainbed_drm.networks.frozen import FrozenNeck
from domainbed_drm.networks.pretrained import PretrainedEncoder
from domainbed_drm.networks.small import MLP, SeriesCNN, SmallCNN, SmallMLP

__all__ = ["MLP", "Classifier", "Encoder", "Featurizer", "after_blocks", "blocks_of"]


def Featurizer(input_shape: Sequence[int], hparams: Mapping[str, Any]) -> Encoder:
    """The encoder that the hyperparameters ask for. Its `n_outputs` is the number of features."""
    backbone = Backbone.of(hparams, input_shape)
    dropout = hparams.get("resnet_dropout", 0.0)
    if backbone.frozen:
        return FrozenNeck(input_shape[0], dropout, hparams.get("scale_features", True))
    if backbone.name == "mlp":
        return SmallMLP(input_shape, hparams.get("linear_encoder", False))
    if backbone.name == "cnn":
        return SmallCNN(input_shape[0])
    if backbone.name == SERIES_CNN and is_from_scratch(SERIES_CNN):
        return SeriesCNN(input_shape)
    return PretrainedEncoder(backbone, input_shape, dropout, hparams.get("freeze_bn", True))


def Classifier(in_features: int, out_features: int, is_nonlinear: bool = False) -> nn.Module:
    if not is_nonlinear:
        return nn.Linear(in_features, out_features)
    half, quarter = in_features // 2, in_features // 4
    hidden = [nn.Linear(in_features, half), nn.ReLU(), nn.Linear(half, quarter), nn.ReLU()]
    return nn.Sequential(*hidden, nn.Linear(quarter, out_features))
