"""Methods that train the featurizer to fool a domain discriminator."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from domainbed_drm.algorithms.base import (
    DROPOUT,
    LEARNING_RATE,
    WEIGHT_DECAY,
    Algorithm,
    Metrics,
    Minibatches,
    Unlabeled,
    UpdateCounter,
)
from domainbed_drm.algorithms.parts import descend, make_optimizer, pooled
from domainbed_drm.core.hparams import Hparam, at_least, between
from domainbed_drm.networks import MLP, Classifier, Featurizer


class DANN(Algorithm):
    """Domain-adversarial training (Ganin et al., 2016), in alternating steps as DomainBed does it."""

    HPARAMS = {
        "lr_g": LEARNING_RATE,
        "lr_d": LEARNING_RATE,
        "weight_decay_g": WEIGHT_DECAY,
        "weight_decay_d": Hparam(0.0, lambda r: 10 ** r.uniform(-6, -2), check=at_least(0)),
        "lambda": Hparam(1.0, lambda r: 10 ** r.uniform(-2, 2), check=at_least(0)),
        "d_steps_per_g_step": Hparam(1, lambda r: int(2 ** r.uniform(0, 3)), check=at_least(0)),
        "grad_penalty": Hparam(0.0, lambda r: 10 ** r.uniform(-2, 1), check=at_least(0)),
        "beta1": Hparam(0.5, lambda r: r.choice([0.0, 0.5]), check=between(0, 0.9999)),
        "mlp_width": Hparam(256, lambda r: int(2 ** r.uniform(6, 10)), check=at_least(1)),
        "mlp_depth": Hparam(3, lambda r: r.choice([3, 4, 5]), check=at_least(2)),
        "mlp_dropout": DROPOUT,
    }

    def __init__(self, input_shape: Sequence[int], num_classes: int, num_domains: int, hparams: Mapping[str, Any]):
        super().__init__(input_shape, num_classes, num_domains, hparams)
        hparams = self.hparams
        self.featurizer = Featurizer(input_shape, hparams)
        width = self.featurizer.n_outputs
        self.classifier = Classifier(width, num_classes, hparams["nonlinear_classifier"])
        self.discriminator = MLP(width, num_domains, hparams)
        self.class_embeddings = nn.Embedding(num_classes, width)  # only CDANN uses them
        self.updates = UpdateCounter()

        def optimizer(side: str, *modules: nn.Module) -> torch.optim.Optimizer:
            own = hparams | {"lr": hparams[f"lr_{side}"], "weight_decay": hparams[f"weight_decay_{side}"]}
            return make_optimizer(nn.ModuleList(modules).parameters(), own, betas=(float(hparams["beta1"]), 0.9))

        self.disc_opt = optimizer("d", self.discriminator, self.class_embeddings)
        self.gen_opt = optimizer("g", self.featurizer, self.classifier)

    def update(self, minibatches: Minibatches, unlabeled: Unlabeled = None) -> Metrics:
        self.updates.value += 1
        turns = self.hparams["d_steps_per_g_step"]
        discriminators_turn = self.updates.value % (turns + 1) < turns
        x, y = pooled(minibatches)
        domains = torch.cat([torch.full_like(labels, k) for k, (_, labels) in enumerate(minibatches)])
        with torch.set_grad_enabled(not discriminators_turn):  # its turn needs no pass back through the encoder
            features = self.featurizer(x)
        adversary = self._discriminator_loss(features.requires_grad_(), y, domains)
        if discriminators_turn:
            descend(self.disc_opt, adversary)
            return {"disc_loss": adversary.detach()}
        loss = F.cross_entropy(self.classifier(features), y) - self.hparams["lambda"] * adversary
        descend(self.gen_opt, loss)
        return {"gen_loss": loss.detach()}

    def predict(self, x: Tensor) -> Tensor:
        return self.classifier(self.featurizer(x))

    def discriminator_view(self, features: Tensor, y: Tensor) -> tuple[Tensor, Tensor | float]:
        """What the discriminator sees, and each sample's weight in its loss."""
        return features, 1 / len(y)

    def _discriminator_loss(self, features: Tensor, y: Tensor, domains: Tensor) -> Tensor:
        seen, weights = self.discriminator_view(features, y)
        losses = F.cross_entropy(self.discriminator(seen), domains, reduction="none")
        loss = (weights * losses).sum()
        if not self.hparams["grad_penalty"]:
            return loss
        (slopes,) = torch.autograd.grad(losses.sum(), seen, create_graph=True)
        return loss + self.hparams["grad_penalty"] * slopes.square().sum(dim=1).mean()


class CDANN(DANN):
    """DANN whose discriminator also knows the class, and weighs all classes alike (Li et al., 2018)."""

    def discriminator_view(self, features: Tensor, y: Tensor) -> tuple[Tensor, Tensor | float]:
        class_sizes = (y[:, None] == y).sum(dim=1).to(features.dtype)
        # DomainBed counts classes up to the batch's largest label, whether or not they occur.
        return features + self.class_embeddings(y), 1 / (class_sizes * (y.max() + 1))
