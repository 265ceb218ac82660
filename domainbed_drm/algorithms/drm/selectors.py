"""DRM's selectors: each scores every head on every sample, and lower is better."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from domainbed_drm.algorithms.base import UpdateCounter, entropy
from domainbed_drm.algorithms.parts import adam, descend
from domainbed_drm.core.errors import InputError
from domainbed_drm.core.registry import SELECTORS
from domainbed_drm.core.seeding import seed_hash
from domainbed_drm.runtime.randomness import side_stream

MOST_SOURCES_IN_DETAIL = 16


@dataclass(frozen=True)
class HeadLayout:
    """Head k belongs to source k, and any further head to all. Several encoders' features come joined."""

    num_domains: int
    num_heads: int
    num_encoders: int
    head_width: int

    @property
    def n_features(self) -> int:
        return self.num_encoders * self.head_width

    @property
    def has_few_sources(self) -> bool:
        """If not, records have no figure for each head on each source, whose number grows with the square."""
        return self.num_domains <= MOST_SOURCES_IN_DETAIL

    def by_head(self, features: Tensor) -> Tensor:
        """What each head sees of (samples, n_features), as (heads, samples, head_width)."""
        return features.unflatten(1, (self.num_encoders, -1)).transpose(0, 1).expand(self.num_heads, -1, -1)


class Selector(nn.Module):
    """Subclasses write `forward`. State that they keep in buffers, parameters or optimizers is saved."""

    def __init__(self, layout: HeadLayout, hparams: Mapping[str, Any]):
        super().__init__()
        self.layout = layout
        self.hparams = hparams

    def observe(self, features: Sequence[Tensor]) -> None:
        """Called after each training step, with each source's detached features."""

    def calibrate(self, features: Sequence[Tensor]) -> None:
        """Called before each evaluation, with each source's features under the current encoder."""

    def forward(self, features: Tensor, head_logits: Tensor) -> Tensor:
        """Scores ≥ 0, as (heads, samples), from (samples, n_features) and (heads, samples, classes)."""
        raise NotImplementedError(f"{type(self).__name__} has no forward")


class PredictionEntropy(Selector):
    """The entropy of each head's prediction."""

    def forward(self, features: Tensor, head_logits: Tensor) -> Tensor:
        return entropy(head_logits)


class CentroidSelector(Selector):
    MOMENTUM = 0.9
    centroids: Tensor
    momentum: Tensor

    def __init__(self, layout: HeadLayout, hparams: Mapping[str, Any]):
        super().__init__(layout, hparams)
        self.register_buffer("centroids", torch.zeros(layout.num_domains, layout.head_width))
        self.register_buffer("momentum", torch.zeros(()))  # 0 until there is a centroid worth keeping

    def observe(self, features: Sequence[Tensor]) -> None:
        self.centroids.lerp_(self._means(features), 1 - self.momentum)
        self.momentum.fill_(self.MOMENTUM)

    def calibrate(self, features: Sequence[Tensor]) -> None:
        self.centroids.copy_(self._means(features))
        self.momentum.fill_(self.MOMENTUM)

    def _means(self, features: Sequence[Tensor]) -> Tensor:
        if self.layout.num_encoders > 1:
            features = [self.layout.by_head(own)[k] for k, own in enumerate(features)]
        return torch.stack([own.mean(dim=0) for own in features])

    def head_centroids(self) -> Tensor:
        """As (heads, 1, head_width)."""
        pooled = self.centroids.mean(dim=0).expand(self.layout.num_heads - self.layout.num_domains, -1)
        return torch.cat([self.centroids, pooled])[:, None]


class CosineDistance(CentroidSelector):
    """One less the cosine between a sample's features and each source's mean."""

    def forward(self, features: Tensor, head_logits: Tensor) -> Tensor:
        # Double precision: features after a ReLU are nearly parallel, and the score is what is left of 1.
        precise = features.double()
        lengths = precise.unflatten(1, (self.layout.num_encoders, -1)).norm(dim=2).clamp_min(1e-12)
        directions, lengths = self.layout.by_head(precise), lengths.T.expand(self.layout.num_heads, -1)
        centroids = F.normalize(self.head_centroids().double(), dim=2)
        cosines = [x @ c[0] / length for x, c, length in zip(directions, centroids, lengths, strict=True)]
        return (1 - torch.stack(cosines)).clamp_min(0)


class EuclideanDistance(CentroidSelector):
    """The distance from a sample's features to each source's mean."""

    def forward(self, features: Tensor, head_logits: Tensor) -> Tensor:
        return (self.layout.by_head(features) - self.head_centroids()).norm(dim=2)


class DomainDiscriminator(Selector):
    """One less a discriminator's probability that a sample comes from each source."""

    WIDTH = 64
    LEARNING_RATE = 1e-3

    def __init__(self, layout: HeadLayout, hparams: Mapping[str, Any]):
        super().__init__(layout, hparams)
        self.network = nn.Sequential(
            nn.Linear(layout.n_features, self.WIDTH), nn.ReLU(), nn.Linear(self.WIDTH, layout.num_domains)
        )
        self.optimizer = adam(self.network.parameters(), self.LEARNING_RATE)

    def observe(self, features: Sequence[Tensor]) -> None:
        domains = torch.cat([own.new_full((len(own),), k, dtype=torch.long) for k, own in enumerate(features)])
        descend(self.optimizer, F.cross_entropy(self.network(torch.cat(list(features))), domains))

    def forward(self, features: Tensor, head_logits: Tensor) -> Tensor:
        sources = self.layout.num_domains
        probabilities = self.network(features).double().softmax(dim=1).T
        return 1 - F.pad(probabilities, (0, 0, 0, self.layout.num_heads - sources), value=1 / sources)


def learns_in_training(cls: type[Selector]) -> bool:
    """If not, it can be added to a trained model."""
    return cls.observe not in (Selector.observe, CentroidSelector.observe)


class SelectorBank(nn.Module):
    """One of every registered selector, or of `drm_selectors`. None draws from the training's random streams."""

    def __init__(self, layout: HeadLayout, hparams: Mapping[str, Any]):
        super().__init__()
        self.seed = torch.initial_seed()
        self.updates = UpdateCounter()
        self.members = nn.ModuleDict()
        self.add_missing(layout, hparams, hparams.get("drm_selectors") or SELECTORS)

    def add_missing(self, layout: HeadLayout, hparams: Mapping[str, Any], wanted: Container[str]) -> None:
        for name in SELECTORS:
            if name in wanted and self._key(name) not in self.members:
                with side_stream(seed_hash(self.seed, name)):
                    self.members[self._key(name)] = SELECTORS[name](layout, hparams)

    @staticmethod
    def _key(name: str) -> str:
        return f"{name}_selector"  # a bare name might be an attribute of nn.Module, such as "type"

    def named(self) -> dict[str, Any]:
        return {key.removesuffix("_selector"): member for key, member in self.members.items()}

    def __getitem__(self, name: str) -> Any:
        if self._key(name) not in self.members:
            raise InputError(f"this model has no selector {name!r}; it has {', '.join(self.named())}")
        return self.members[self._key(name)]

    def need(self, hook: str) -> bool:
        """Whether any member has an `observe`, or a `calibrate`, of its own."""
        return any(getattr(type(member), hook) is not getattr(Selector, hook) for member in self.members.values())

    def show(self, hook: str, features: Sequence[Tensor]) -> None:
        """Call each member's `observe` or `calibrate`."""
        self.updates.value += hook == "observe"
        for name, member in self.named().items():
            if name in SELECTORS.builtins:  # they draw nothing, so a step is spared the switch of streams
                getattr(member, hook)(features)
            elif getattr(type(member), hook) is not getattr(Selector, hook):
                with side_stream(seed_hash(self.seed, name, hook, self.updates.value)):
                    getattr(member, hook)([own.clone() for own in features])

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        """A model stays usable whichever selector plugins are loaded: it keeps those that both sides have."""
        start = f"{prefix}members."
        saved = {key: key.removeprefix(start).partition(".")[0] for key in state_dict if key.startswith(start)}
        for key, owner in saved.items():
            if owner not in self.members:
                del state_dict[key]
        for name, member in self.named().items():
            if name not in SELECTORS.builtins and member.state_dict() and self._key(name) not in saved.values():
                del self.members[self._key(name)]
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
