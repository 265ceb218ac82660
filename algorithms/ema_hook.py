"""A hook in one file. Try: --plugin algorithms/ema_hook.py --hooks ema"""

import copy

import torch

from domainbed_drm import Hook, Hparam, register_hook


@register_hook("ema")
class ExponentialAverage(Hook):
    """An exponential moving average of the weights."""

    HPARAMS = {"ema_decay": Hparam(0.99, lambda r: 1 - 10 ** r.uniform(-3, -1))}

    def __init__(self, algorithm, hparams):
        super().__init__(algorithm, hparams)
        self.average = copy.deepcopy(algorithm)  # a submodule, and so a part of the checkpoint

    @torch.no_grad()
    def after_step(self, run):
        share = max(1 - self.hparams["ema_decay"], 1 / run.step)  # so that the untrained weights don't linger
        for mean, live in zip(self.average.parameters(), run.algorithm.parameters(), strict=True):
            mean.lerp_(live, share)
        for ours, live in zip(self.average.buffers(), run.algorithm.buffers(), strict=True):
            ours.copy_(live)

    def models(self):
        return {"ema": self.average}
