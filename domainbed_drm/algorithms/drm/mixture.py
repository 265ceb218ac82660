"""Weights on the source domains, fitted to a target's unlabelled inputs. docs/mixture.md has the formulas.

Every function takes the heads' logits in batches of the shape (samples, heads, classes), and holds one at a time.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

COMPONENTS = 16
SMALLEST_SHARE = 1e-6  # of the largest component, or direction, that is kept
ROUNDING = 1e-12  # a squared length this far below its scale is no signal

Logits = Iterable[Tensor]


class SourceMoments(NamedTuple):
    """All that a fit needs to know of the sources."""

    centre: Tensor  # of z
    whitening: Tensor  # from z to its leading components; those that aren't kept are zero
    moments: Tensor  # a row m_k for each source
    noise: Tensor  # ν, the expected squared error of one m_k


class Fit(NamedTuple):
    shift: Tensor  # a, which sums to 0
    r2: float
    samples: int = 0  # of the target, those with finite logits

    def weights(self, full: bool = False) -> Tensor:
        """The less a mixture explains the target, the nearer they stay to equal, unless `full`."""
        return 1 / len(self.shift) + (1 if full else self.r2) * self.shift


def source_moments(sources: Sequence[Logits]) -> SourceMoments:
    """Each source's batches are read twice."""
    centre, whitening = _whitening(sources)
    moments, noises, _ = zip(*(_moments(source, centre, whitening) for source in sources), strict=True)
    return SourceMoments(centre, whitening, torch.stack(moments), torch.stack(noises).mean())


def fit_mixture(sources: SourceMoments, target: Logits) -> Fit:
    """Where the sources or the target have no finite logits, nothing is explained."""
    m = sources.moments
    m_mean = m.mean(dim=0)
    m_target, _, samples = _moments(target, sources.centre, sources.whitening)
    D, d = (m - m_mean).T, m_target - m_mean
    no_shift = m.new_zeros(len(m))
    if not d.isfinite().all():
        return Fit(no_shift, 0.0, samples)
    floor = ROUNDING * m_mean.square().sum()
    if d.square().sum() <= floor:
        return Fit(no_shift, 1.0, samples)

    U, s, Vt = torch.linalg.svd(D, full_matrices=False)
    rank = min(len(m) - 1, int(((s >= SMALLEST_SHARE * s[0]) & (s.square() > floor)).sum()))
    U, s, Vt = U[:, :rank], s[:rank], Vt[:rank]
    explained = U.T @ d
    r2 = float(explained.square().sum() / d.square().sum())
    # Noise in the m_k pulls least squares, which has 1 / s here, toward 0.
    gain = s / torch.maximum(s.square() - sources.noise, s.square() / 2)
    return Fit(Vt.T @ (gain * explained), min(r2, 1.0), samples)


def _joined(logits: Tensor) -> Tensor:
    """z: all heads' logits, each less its mean over classes. Samples that aren't finite are left out."""
    logits = logits.double()
    z = (logits - logits.mean(dim=2, keepdim=True)).flatten(1)
    return z[z.isfinite().all(dim=1)]


def _whitening(sources: Sequence[Logits]) -> tuple[Tensor, Tensor]:
    """Each source counts alike, whatever its size."""
    centre = second = torch.tensor(0.0)
    for source in sources:
        total, outer, count = _sums(source)
        centre = centre + total / (max(1, count) * len(sources))
        second = second + outer / (max(1, count) * len(sources))

    variances, axes = torch.linalg.eigh(second - torch.outer(centre, centre))
    variances, axes = variances.flip(0)[:COMPONENTS], axes.flip(1)[:, :COMPONENTS]
    is_kept = (variances >= SMALLEST_SHARE * variances[0]) & (variances > ROUNDING * second.trace())
    whitening = axes * torch.where(is_kept, variances.rsqrt(), 0)
    return centre, F.pad(whitening, (0, COMPONENTS - len(variances)))


def _sums(batches: Logits) -> tuple[Tensor, Tensor, int]:
    """Of z and of z zᵀ, and the number of samples."""
    total, outer, count = torch.tensor(0.0), torch.tensor(0.0), 0
    for z in map(_joined, batches):
        total, outer, count = total + z.sum(dim=0), outer + z.T @ z, count + len(z)
    return total, outer, count


def _moments(batches: Logits, centre: Tensor, whitening: Tensor) -> tuple[Tensor, Tensor, int]:
    """The mean of u uᵀ, flattened; its expected squared error; and the number of samples."""
    outer, fourth, count = centre.new_zeros(COMPONENTS + 1, COMPONENTS + 1), centre.new_zeros(()), 0
    for z in map(_joined, batches):
        u = F.pad((z - centre) @ whitening, (0, 1), value=1)
        outer += u.T @ u
        fourth += u.square().sum(dim=1).square().sum()  # the squared entries of u uᵀ sum to ‖u‖⁴
        count += len(u)
    m = outer.flatten() / count
    return m, (fourth / count - m.square().sum()) / count, count
