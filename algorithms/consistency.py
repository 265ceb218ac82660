"""A method with two views of each sample. Try: --plugin algorithms/consistency.py --algorithms ERM Consistent"""

import torch.nn.functional as F

from domainbed_drm import Hparam, register_algorithm
from domainbed_drm.algorithms import ERM
from domainbed_drm.algorithms.parts import descend, pooled


@register_algorithm
class Consistent(ERM):
    """ERM with a penalty on predictions that differ between two augmented views of a sample."""

    HPARAMS = {"consistency": Hparam(1.0, lambda r: 10 ** r.uniform(-1, 1))}
    VIEWS = 2

    def update(self, minibatches, unlabeled=None):
        x, y = pooled(minibatches)  # x is (samples, views, channels, height, width)
        first, second = (self.predict(view) for view in x.unbind(dim=1))
        nll = (F.cross_entropy(first, y) + F.cross_entropy(second, y)) / 2
        penalty = (first.softmax(dim=1) - second.softmax(dim=1)).square().sum(dim=1).mean()
        descend(self.optimizer, nll + self.hparams["consistency"] * penalty)
        return {"loss": nll.detach(), "disagreement": penalty.detach()}
