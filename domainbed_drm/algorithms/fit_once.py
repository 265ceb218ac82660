"""Algorithms that take no steps: they are fitted once, on whole sources."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from torch import Tensor, nn

from domainbed_drm.algorithms.base import Algorithm, Metrics, Minibatches, Trainable
from domainbed_drm.core.catalogue import DatasetInfo
from domainbed_drm.core.hparams import BACKBONE_HPARAMS, Hparam, Hparams, Values
from domainbed_drm.networks.backbone import Backbone, check_backbone_name, refuse_contradictions
from domainbed_drm.networks.frozen import FrozenNeck


class FitsOnce(Trainable):
    """Subclasses write `fit` and `predict` on `features(x)`, and keep what they learn in their `state_dict`."""

    FITS_ONCE = True
    RESUMABLE = False
    HPARAMS: ClassVar[dict[str, Hparam]] = {
        **{name: Algorithm.HPARAMS[name] for name in (*BACKBONE_HPARAMS, "scale_features")},
        "backbone": Hparam("auto", check=check_backbone_name),  # small images get no CNN here
    }

    def __init__(self, input_shape: Sequence[int], num_classes: int, num_domains: int, hparams: Mapping[str, Any]):
        super().__init__()
        self.hparams: Hparams = Values(type(self), hparams)
        self.n_features = math.prod(input_shape)
        self.featurizer: nn.Module = nn.Flatten()
        self._gain = 1.0
        if Backbone.of(self.hparams, input_shape).frozen:
            self.featurizer = FrozenNeck(self.n_features, dropout=0.0, scales=self.hparams["scale_features"])
            self.featurizer.layers = nn.Sequential()  # nothing would train them
            if self.hparams["scale_features"]:
                self._gain = math.sqrt(self.n_features)  # so that a feature is about as large as a table's column

    def fit(self, sources: Minibatches) -> Metrics:
        """Gets each source's whole training split, as an (x, y) pair. Returns numbers for the record, if any."""
        raise NotImplementedError(f"{type(self).__name__} has no fit")

    def features(self, x: Tensor) -> Tensor:
        """A row of `n_features` numbers for each input."""
        return self.featurizer(x) * self._gain

    def eval_batch_size(self, proposed: int) -> int:
        return proposed

    @classmethod
    def check_hparams(cls, hparams: Mapping[str, Any], dataset: DatasetInfo) -> None:
        refuse_contradictions({"freeze_bn": True, **hparams}, dataset.small_images)
