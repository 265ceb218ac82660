"""Domain-specific risk minimization (Zhang et al., arXiv 2208.08661). docs/method.md has our decisions."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain, product
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from domainbed_drm.algorithms.alignment import MMD_GAMMA, coral_penalty
from domainbed_drm.algorithms.base import (
    Algorithm,
    Metrics,
    Minibatches,
    Prediction,
    SplitRule,
    Unlabeled,
    entropy,
    evaluating,
    last_linear,
)
from domainbed_drm.algorithms.drm.head_mixer import HeadMixer, Mixture
from domainbed_drm.algorithms.drm.selectors import HeadLayout, SelectorBank
from domainbed_drm.algorithms.drm.weighting import combine, combine_each, group_means, head_weights
from domainbed_drm.algorithms.parts import descend, domain_losses, forward_together, make_optimizer
from domainbed_drm.core.catalogue import DatasetInfo
from domainbed_drm.core.errors import InputError, describe, unknown
from domainbed_drm.core.hparams import Hparam, between, one_of
from domainbed_drm.core.registry import SELECTORS
from domainbed_drm.core.variants import MIXTURES, SCOPES, UNIFORM, Choice, Family, Variant, auto_variant
from domainbed_drm.networks import Classifier, Encoder, Featurizer
from domainbed_drm.runtime.device import is_machine_fault
from domainbed_drm.runtime.fingerprints import checksum
from domainbed_drm.runtime.module_state import device_of


def _check_selector(name: Any) -> None:
    if not isinstance(name, str) or name not in SELECTORS:
        raise unknown("selector", str(name), SELECTORS)


def _check_selectors(names: Any) -> None:
    for name in names:
        _check_selector(name)


def check_gamma(gamma: Any) -> None:
    if gamma != "inf" and not (type(gamma) in (int, float) and 0 <= gamma < 1e300):
        raise ValueError('must be a number of at least 0, or "inf"')


def _check_gamma_grid(grid: Any) -> None:
    if len(grid) > 16 or not all(type(gamma) in (int, float) and 0 < gamma < 1e300 for gamma in grid):
        raise ValueError("must be a list of at most 16 finite numbers above 0")


class DRM(Algorithm):
    """One shared encoder, a head (a classifier) for each source domain, and a selector that weighs the heads."""

    HPARAMS = {
        "drm_selector": Hparam("pem", check=_check_selector),
        "drm_selectors": Hparam([], check=_check_selectors),  # those to train and score; by default all
        "drm_scope": Hparam("sample", check=one_of(*SCOPES)),
        "drm_gamma": Hparam("inf", check=check_gamma),
        "drm_gamma_grid": Hparam([1, 5], check=_check_gamma_grid),
        "drm_group_size": Hparam(64, check=between(1, 4096)),
    }
    EXTRA_HEADS: ClassVar[int] = 0
    RECOMMENDED_VARIANTS = 1

    def __init__(self, input_shape: Sequence[int], num_classes: int, num_domains: int, hparams: Mapping[str, Any]):
        super().__init__(input_shape, num_classes, num_domains, hparams)
        encoders = [self.make_encoder(input_shape) for _ in range(num_domains if self.ENCODER_PER_DOMAIN else 1)]
        self.featurizer: Any = _JoinedEncoders(encoders) if self.ENCODER_PER_DOMAIN else encoders[0]
        width = encoders[0].n_outputs
        self.layout = HeadLayout(num_domains, num_domains + self.EXTRA_HEADS, len(encoders), width)
        self.heads: Any = self.make_heads(num_classes)
        self.optimizer = make_optimizer(self.parameters(), self.hparams)
        self.selectors = SelectorBank(self.layout, self.hparams)  # after the optimizer, which must not own them
        self.head_mixer = HeadMixer(self.layout, num_classes)

    @classmethod
    def check_hparams(cls, hparams: Mapping[str, Any], dataset: DatasetInfo) -> None:
        super().check_hparams(hparams, dataset)
        if hparams["drm_selectors"] and hparams["drm_selector"] not in hparams["drm_selectors"]:
            raise InputError(f"drm_selectors must include drm_selector, which is {hparams['drm_selector']}")

    def make_encoder(self, input_shape: Sequence[int]) -> Encoder:
        return Featurizer(input_shape, self.hparams)

    def make_heads(self, num_classes: int) -> nn.Module:
        sizes = self.layout.head_width, num_classes, self.hparams["nonlinear_classifier"]
        return nn.ModuleList(Classifier(*sizes) for _ in range(self.layout.num_heads))

    def update(self, minibatches: Minibatches, unlabeled: Unlabeled = None) -> Metrics:
        features = forward_together(self.featurizer, minibatches)
        objective, metrics = self.objective(features, minibatches)
        descend(self.optimizer, objective)
        self.selectors.show("observe", [own.detach() for own in features])
        return metrics

    def objective(self, features: Sequence[Tensor], minibatches: Minibatches) -> tuple[Tensor, Metrics]:
        """The mean over sources of the loss of each one's own head."""
        loss = domain_losses([self.heads[k](own) for k, own in enumerate(features)], minibatches).mean()
        return loss, {"loss": loss.detach()}

    def calibrate(self, sources: Sequence[Iterable[Tensor]]) -> None:
        if not self.selectors.need("calibrate"):
            return
        with evaluating(self):
            self.selectors.show("calibrate", [torch.cat([self.featurizer(x) for x in own]) for own in sources])

    def head_logits(self, x: Tensor) -> Tensor:
        """Of shape (heads, samples, classes)."""
        return self._heads_on(self.featurizer(x))

    def predict(self, x: Tensor) -> Tensor:
        return combine(*self.weigh_heads(x))

    def predict_with_weights(self, x: Tensor) -> tuple[Tensor, Tensor]:
        head_logits, weights = self.weigh_heads(x)
        return combine(head_logits, weights) if self.predicts_by_weights else self.predict(x), weights

    def weigh_heads(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The heads' logits, and their weights as (heads, samples) from `adapt`, or else from the selector."""
        features = self.featurizer(x)
        logits = self._heads_on(features)
        if self.head_mixer.fixed is not None:
            return logits, self.head_mixer.fixed[:, None].expand(logits.shape[:2])
        own = self.choice
        scores = self.selectors[own.selector](features, logits)
        if own.scope == "batch":  # only then, since it would fix the batch's size in an export
            scores = group_means(scores, self.hparams["drm_group_size"])
        return logits, head_weights(scores, own.gamma)

    def infer(self, x: Tensor) -> Prediction:
        features = self.featurizer(x)
        logits = self._heads_on(features)
        scores = {name: self._by_scope(selector(features, logits)) for name, selector in self.selectors.named().items()}
        own_scores = scores[self.choice.selector][self.choice.scope]
        stacked = torch.stack([by_scope[scope].double() for by_scope in scores.values() for scope in SCOPES])
        weighed = combine_each(logits, torch.stack([head_weights(stacked, gamma) for gamma in self._gammas], dim=1))
        variants = dict(zip((choice.name for choice in self._scored_choices()), weighed, strict=True))
        variants[UNIFORM] = logits.mean(dim=0)

        diagnostics = {}
        if self.layout.has_few_sources:
            entropies = scores["pem"]["sample"] if "pem" in scores else entropy(logits)
            for k, chosen in enumerate(head_weights(own_scores, math.inf)):
                variants[f"head{k}"] = logits[k]
                diagnostics[f"head{k}_entropy"] = entropies[k]
                diagnostics[f"head{k}_chosen"] = chosen

        kept = logits.transpose(0, 1) if self.head_mixer.is_on else None
        if not self.predicts_by_weights or self.head_mixer.fixed is not None:
            return Prediction(self.predict(x), variants, diagnostics, kept=kept)
        own = combine(logits, head_weights(own_scores, self.choice.gamma))
        return Prediction(own, variants, diagnostics, self.choice.name, kept)

    def observe_validation(self, sources: Sequence[Iterable[Tensor]]) -> None:
        self.head_mixer.observe(sources, self._checksum())

    def infer_split(self, kept: Iterable[Tensor], source: int | None) -> SplitRule:
        return self.head_mixer.rule(kept, source)

    def adapt(self, unlabelled: Tensor | Iterable[Tensor], variant: str = "mix") -> Mixture:
        """Fit the heads' weights to one domain's inputs, or batches of them. `predict` then uses those weights."""
        if not self.predicts_by_weights:
            raise InputError(f"{type(self).__name__} can't adapt, since its own predict doesn't weigh the heads")
        with evaluating(self):
            return self.head_mixer.fix(self._logits_of_batches(unlabelled), variant, self._checksum())

    def mixture_weights(self, logits: Iterable[Tensor]) -> Tensor:
        """Those of `mix`, one for each head, from batches as (samples, heads, classes). It changes nothing."""
        return self.head_mixer.weights(logits, self._checksum())

    def describe_variants(self) -> list[Variant]:
        choices = self._scored_choices()
        shown = self.choice.in_other_scope() if self.predicts_by_weights else Choice("pem", "batch")
        variants = [choice.variant(shown=choice == shown) for choice in choices]
        for scope in SCOPES:
            candidates = [choice.name for choice in choices if choice.scope == scope]
            variants.append(auto_variant(scope, [*candidates, UNIFORM], self.layout.num_domains))
        variants.append(Variant(UNIFORM, Family.ENSEMBLE))
        for name in MIXTURES:
            variants.append(Variant(name, Family.MIXTURE, transductive=True, shown=True, recommended=name == "mix"))
        # A head's number means another domain in a run with other sources.
        heads = range(self.layout.num_heads) if self.layout.has_few_sources else ()
        variants += [Variant(f"head{k}", Family.HEAD, comparable=False) for k in heads]
        if self.predicts_by_weights:
            variants.append(replace(self.choice.variant(), name="", family="", shown=True))
        return variants

    def adopt_new_variants(self) -> None:
        self.selectors.add_missing(self.layout, self.hparams, SELECTORS.added())
        self.selectors.to(device_of(self)).eval()

    def output_layers(self) -> list[nn.Linear]:
        return [last_linear(head) for head in self.heads]

    def eval_batch_size(self, proposed: int) -> int:
        group = self.hparams["drm_group_size"]
        return group * max(1, proposed // group)

    @property
    def predicts_by_weights(self) -> bool:
        """False in a subclass with a `predict` of its own."""
        return type(self).predict is DRM.predict

    @property
    def is_mixed(self) -> bool:
        """Whether `adapt` has fixed the heads' weights."""
        return self.head_mixer.fixed is not None

    @property
    def choice(self) -> Choice:
        return Choice(self.hparams["drm_selector"], self.hparams["drm_scope"], float(self.hparams["drm_gamma"]))

    def _checksum(self) -> int:
        """Of all that the heads' logits depend on."""
        state = chain(self.featurizer.parameters(), self.featurizer.buffers(), self.heads.parameters())
        return checksum([checksum(tensor.float()) for tensor in state])

    def _logits_of_batches(self, unlabelled: Any) -> Iterator[Tensor]:
        try:
            for batch in unlabelled.split(64) if isinstance(unlabelled, Tensor) else unlabelled:
                x = batch[0] if isinstance(batch, list | tuple) else batch  # as a DataLoader gives it
                yield self._heads_on(self.featurizer(x.to(device_of(self)))).transpose(0, 1)
        except (RuntimeError, TypeError, IndexError, AttributeError) as error:
            if is_machine_fault(error):
                raise
            wanted = "a tensor with a row for each input, or batches of that kind"
            raise InputError(f"adapt takes {wanted} ({describe(error)})") from error

    @property
    def _gammas(self) -> list[float]:
        return sorted({math.inf, *self.hparams["drm_gamma_grid"]}, reverse=True)

    def _scored_choices(self) -> list[Choice]:
        return [Choice(*fields) for fields in product(self.selectors.named(), SCOPES, self._gammas)]

    def _heads_on(self, features: Tensor) -> Tensor:
        return torch.stack([head(own) for head, own in zip(self.heads, self.layout.by_head(features), strict=True)])

    def _by_scope(self, scores: Tensor) -> dict[str, Tensor]:
        return {"sample": scores, "batch": group_means(scores, self.hparams["drm_group_size"])}


class DRM_CORAL(DRM):
    """DRM with CORAL's penalty on the shared features."""

    HPARAMS = {"mmd_gamma": MMD_GAMMA}
    MIN_BATCH_SIZE = 2

    def objective(self, features: Sequence[Tensor], minibatches: Minibatches) -> tuple[Tensor, Metrics]:
        loss, metrics = super().objective(features, minibatches)
        penalty = coral_penalty(features)
        return loss + self.hparams["mmd_gamma"] * penalty, metrics | {"penalty": penalty.detach()}


class DRM_Pooled(DRM):
    """DRM with one more head, the last, which is trained on all sources."""

    EXTRA_HEADS = 1

    def objective(self, features: Sequence[Tensor], minibatches: Minibatches) -> tuple[Tensor, Metrics]:
        loss, metrics = super().objective(features, minibatches)
        pooled = F.cross_entropy(self.heads[-1](torch.cat(list(features))), torch.cat([y for _, y in minibatches]))
        return loss + pooled, metrics | {"pooled_loss": pooled.detach()}


class _JoinedEncoders(nn.Module):
    def __init__(self, encoders: Sequence[Encoder]):
        super().__init__()
        self.encoders = nn.ModuleList(encoders)
        self.n_outputs = sum(encoder.n_outputs for encoder in encoders)

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([encoder(x) for encoder in self.encoders], dim=1)


class DRM_Separate(DRM):
    """The paper's ablation: an encoder for each source domain."""

    ENCODER_PER_DOMAIN = True

    def update(self, minibatches: Minibatches, unlabeled: Unlabeled = None) -> Metrics:
        # A pass of its own, in evaluation mode: dropout on one encoder alone would give the domain away.
        with evaluating(self.featurizer):
            joined = forward_together(self.featurizer, minibatches)
        features = [encoder(x) for encoder, (x, _) in zip(self.featurizer.encoders, minibatches, strict=True)]
        objective, metrics = self.objective(features, minibatches)
        descend(self.optimizer, objective)
        self.selectors.show("observe", joined)
        return metrics
