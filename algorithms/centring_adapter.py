"""An adapter in one file. Try: --plugin algorithms/centring_adapter.py --adapters centred"""

import torch

from domainbed_drm import Adapter, register_adapter


@register_adapter("centred")
class Centred(Adapter):
    """Takes each class's mean logit on the split away, so that a shift of domain favours no class."""

    def fit(self, batches):
        self.mean = torch.cat([self.model.predict(x) for x in batches]).mean(dim=0)

    def predict(self, x):
        return self.model.predict(x) - self.mean
