"""A selector in one file. With --plugin algorithms/confidence_selector.py, DRM also scores maxp-sample and the rest."""

from domainbed_drm import register_selector
from domainbed_drm.algorithms import Selector


@register_selector("maxp")
class MaxProbability(Selector):
    """One less each head's largest class probability."""

    def forward(self, features, head_logits):
        return 1 - head_logits.double().softmax(dim=2).amax(dim=2)
