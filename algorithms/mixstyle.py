"""A method inside the backbone. Try: --plugin algorithms/mixstyle.py --algorithms ERM MixStyle"""

import torch

from domainbed_drm import Hparam, InputError, register_algorithm
from domainbed_drm.algorithms import ERM
from domainbed_drm.networks import after_blocks


@register_algorithm
class MixStyle(ERM):
    """ERM that blends each image's channel statistics with another's, after early blocks (Zhou et al., 2021)."""

    HPARAMS = {"style_blocks": Hparam([1, 2]), "style_chance": Hparam(0.5), "style_alpha": Hparam(0.1)}
    READS_BLOCKS = True

    def update(self, minibatches, unlabeled=None):
        with after_blocks(self.featurizer, self.mix):  # only here, so predictions are never mixed
            return super().update(minibatches, unlabeled)

    def mix(self, block, x):
        if x.dim() != 4:
            raise InputError("MixStyle needs a convolutional backbone on images, such as a ResNet")
        if block not in self.hparams["style_blocks"] or torch.rand(()) >= self.hparams["style_chance"]:
            return None
        variance, mean = torch.var_mean(x.detach(), dim=(2, 3), correction=0, keepdim=True)
        deviation = (variance + 1e-6).sqrt()
        alpha, others = self.hparams["style_alpha"], torch.randperm(len(x))
        share = torch.distributions.Beta(alpha, alpha).sample((len(x), 1, 1, 1)).to(x)
        return (x - mean) / deviation * deviation.lerp(deviation[others], share) + mean.lerp(mean[others], share)
