"""A baseline that is installed as a package."""

from domainbed_drm import register_algorithm
from domainbed_drm.algorithms import ERM
from domainbed_drm.algorithms.parts import descend, domain_losses, forward_together


@register_algorithm
class WorstDomain(ERM):
    """Each step trains on the domain with the largest loss."""

    def update(self, minibatches, unlabeled=None):
        loss = domain_losses(forward_together(self.network, minibatches), minibatches).max()
        descend(self.optimizer, loss)
        return {"loss": loss.detach()}
