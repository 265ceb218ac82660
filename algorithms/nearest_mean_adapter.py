"""An adapter that knows the sources. Try: --plugin algorithms/nearest_mean_adapter.py --adapters nearest_mean"""

import torch.nn.functional as F

from domainbed_drm import Adapter, register_adapter


@register_adapter("nearest_mean")
class NearestMean(Adapter):
    """Classifies by the angle to each class's mean features in the sources."""

    def observe_sources(self, sources):
        sums = 0
        for batches in sources.training:
            for x, y in batches:
                sums += F.one_hot(y, sources.num_classes).T.float() @ self.model.features(x)
        self.directions = F.normalize(sums)

    def predict(self, x):
        return self.model.features(x) @ self.directions.T
