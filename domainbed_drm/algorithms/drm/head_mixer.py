"""The mixture as a part of a model: the sources' moments that it keeps, and the weights that `adapt` has fixed."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from domainbed_drm.algorithms.base import SplitRule
from domainbed_drm.algorithms.drm.mixture import COMPONENTS, Fit, SourceMoments, fit_mixture, source_moments
from domainbed_drm.algorithms.drm.selectors import HeadLayout
from domainbed_drm.algorithms.drm.weighting import combine
from domainbed_drm.core.errors import InputError, counted, log, unknown
from domainbed_drm.core.variants import FULL_SHIFT, LOW_R2, MIXTURES, MOST_LOGITS

FEWEST_SAMPLES = 64


class Mixture(NamedTuple):
    weights: Tensor  # one for each source; they sum to 1, and may be negative
    r2: float  # how much of the target's difference from the sources a mixture explains, from 0 to 1


class HeadMixer(nn.Module):
    fixed: Tensor | None  # a weight for each head
    model_checksum: Tensor  # of the weights that the moments were taken with

    def __init__(self, layout: HeadLayout, num_classes: int):
        super().__init__()
        self.layout = layout
        width = layout.num_heads * num_classes
        self.is_on = width <= MOST_LOGITS
        if not self.is_on:
            log.warning("no mixture is scored: heads × classes is %d, and the limit is %d", width, MOST_LOGITS)
        shapes = {
            "centre": (width,),
            "whitening": (width, COMPONENTS),
            "moments": (layout.num_domains, (COMPONENTS + 1) ** 2),
            "noise": (),
        }
        for name, shape in shapes.items():
            self.register_buffer(name, torch.zeros(shape, dtype=torch.double))
        self.register_buffer("model_checksum", torch.tensor(0))
        self.register_buffer("fixed", None)

    def observe(self, sources: Sequence[Iterable[Tensor]], model_checksum: int) -> None:
        for name, tensor in source_moments(sources)._asdict().items():
            setattr(self, name, tensor)
        self.model_checksum.fill_(model_checksum)

    def rule(self, logits: Iterable[Tensor], source: int | None) -> SplitRule:
        """For a source's own samples the weights are known."""
        if source is None:
            fit = self._fit(logits)
        else:
            known = torch.eye(self.layout.num_domains, dtype=torch.double, device=self.model_checksum.device)[source]
            fit = Fit(known - 1 / len(known), 1.0)
        by_variant = {name: fit.weights(full=name == FULL_SHIFT) for name in MIXTURES}
        diagnostics = {}
        for name, weights in by_variant.items():
            diagnostics[f"{name}_r2"] = fit.r2
            if source is None or self.layout.has_few_sources:
                diagnostics |= {f"{name}_weight{k}": weight for k, weight in enumerate(weights.tolist())}

        def variants(batch: Tensor) -> dict[str, Tensor]:
            of_sources = batch.transpose(0, 1)[: self.layout.num_domains]
            return {name: combine(of_sources, weights[:, None]) for name, weights in by_variant.items()}

        return SplitRule(variants, diagnostics)

    def fix(self, logits: Iterable[Tensor], variant: str, model_checksum: int) -> Mixture:
        if variant not in MIXTURES:
            raise unknown("variant", str(variant), MIXTURES)
        if not self.is_on:
            raise InputError(f"this model can't adapt, since its heads × classes is past the limit of {MOST_LOGITS:,}")
        self._require_moments(model_checksum)
        fit = self._fit(logits)
        if not fit.samples:
            raise InputError("adapt needs at least one input that gives finite logits")
        weights = fit.weights(full=variant == FULL_SHIFT)
        self.fixed = F.pad(weights, (0, self.layout.num_heads - len(weights)))
        if fit.samples < FEWEST_SAMPLES:
            log.warning("the weights rest on only %s, and are unreliable", counted(fit.samples, "usable input"))
        if fit.r2 < LOW_R2 and len(weights) > 1:
            cause = "these inputs are unlike any mixture of the sources, or just like all sources together"
            log.warning("low R² (%.2f): %s. Adapting may do worse than not adapting", fit.r2, cause)
        return Mixture(weights, fit.r2)

    def weights(self, logits: Iterable[Tensor], model_checksum: int) -> Tensor:
        """Past the limit on the logits, the sources weigh alike."""
        weights = torch.ones(self.layout.num_domains) / self.layout.num_domains
        if self.is_on:
            self._require_moments(model_checksum)
            weights = self._fit(batch.to(self.model_checksum.device) for batch in logits).weights()
        return F.pad(weights, (0, self.layout.num_heads - len(weights)))

    def _require_moments(self, model_checksum: int) -> None:
        if int(self.model_checksum) != model_checksum:
            raise InputError(
                "this model can't adapt, since it has no moments of its sources. Models of version 0.1 have none, and "
                "averaging or further training outdates them. Use the model_best+mix.pkl of a new run"
            )

    def _fit(self, logits: Iterable[Tensor]) -> Fit:
        return fit_mixture(SourceMoments(*(self.get_buffer(name).double() for name in SourceMoments._fields)), logits)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        fixed = state_dict.get(f"{prefix}fixed")
        self.fixed = None if fixed is None else torch.empty_like(fixed, device=self.model_checksum.device)
        for name, buffer in self.named_buffers():  # the first release's models have none of these
            state_dict.setdefault(prefix + name, torch.zeros_like(buffer))
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
