"""DRM whose heads are small departures from one pooled head. It is ours, and not the paper's."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from domainbed_drm.algorithms.base import Metrics, Minibatches, last_linear
from domainbed_drm.algorithms.drm.model import DRM, check_gamma
from domainbed_drm.algorithms.parts import domain_losses
from domainbed_drm.core.hparams import Hparam
from domainbed_drm.networks import Classifier


class ResidualHeads(nn.Module):
    """head_k(z) = pooled(z) + δ_k(z) − mean_j δ_j(z), so the mean of the heads is the pooled head."""

    def __init__(self, width: int, num_classes: int, num_heads: int, is_nonlinear: bool):
        super().__init__()
        self.pooled = Classifier(width, num_classes, is_nonlinear)
        self.deltas = nn.ModuleList(nn.Linear(width, num_classes) for _ in range(num_heads))
        for parameter in self.deltas.parameters():
            nn.init.zeros_(parameter)

    def __len__(self) -> int:
        return len(self.deltas)

    def forward(self, features: Tensor) -> Tensor:
        """Of shape (heads, samples, classes)."""
        deltas = torch.stack([delta(features) for delta in self.deltas])
        return self.pooled(features) + (deltas - deltas.mean(dim=0))


class DRM_Residual(DRM):
    """DRM whose heads, a classifier for each source domain, learn only how they depart from one that all share."""

    # At γ = 0, predict is the mean of the heads.
    HPARAMS = {"drm_gamma": Hparam(0, check=check_gamma, any_type=True)}

    def make_heads(self, num_classes: int) -> nn.Module:
        layout = self.layout
        return ResidualHeads(layout.head_width, num_classes, layout.num_heads, self.hparams["nonlinear_classifier"])

    def objective(self, features: Sequence[Tensor], minibatches: Minibatches) -> tuple[Tensor, Metrics]:
        by_domain = self.heads(torch.cat(list(features))).split([len(own) for own in features], dim=1)
        own_loss = domain_losses([logits[k] for k, logits in enumerate(by_domain)], minibatches).mean()
        pooled_loss = domain_losses([logits.mean(dim=0) for logits in by_domain], minibatches).mean()
        loss = (own_loss + pooled_loss) / 2
        return loss, {"loss": loss.detach()}

    def output_layers(self) -> list[nn.Linear]:
        return [last_linear(self.heads.pooled)]

    def _heads_on(self, features: Tensor) -> Tensor:
        return self.heads(features)
