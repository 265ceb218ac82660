"""The formulas of docs/target-head.md, as pure functions of finite tensors on the CPU."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

# The method's constants. A prototype chose them on the suite.
MOST_OVERLAP = 1 / 3  # below it, the classes are separate
REACH_IF_SEPARATE, REACH_OTHERWISE = 3.0, 1.0  # s
PRIOR_SAMPLES = 10  # κ
SHRINKAGE = 0.7
ROUNDS = 10

# These only keep degenerate data in bounds.
TEMPERATURES = (0.01, 100.0)
SMALLEST_VARIANCE = 1e-6
FEWEST_IN_CLASS = 3  # the mean of fewer would give a sample away

UNKNOWN = -1


class Block(NamedTuple):
    """Some samples. A large target is a list of these, so that no formula copies all of it."""

    z: Tensor
    logits: Tensor  # the model's; for sources, as (samples, heads, classes)
    labels: Tensor  # UNKNOWN where there is none

    def where(self, wanted: Tensor) -> "Block":
        return self if wanted.all() else Block(*(own[wanted] for own in self))

    def finite(self) -> "Block":
        return self.where(self.z.isfinite().all(dim=1) & self.logits.isfinite().flatten(1).all(dim=1))


def joined(blocks: Sequence[Block]) -> Block:
    return Block(*map(torch.cat, zip(*blocks, strict=True)))


class Summary(NamedTuple):
    """All that is kept of the sources."""

    temperature: float  # it multiplies the logits
    overlap: float
    frequencies: Tensor  # π
    centre: Tensor
    radius: float  # ρ
    class_means: Tensor  # m
    covariance: Tensor  # S

    @property
    def is_separate(self) -> bool:
        return self.overlap < MOST_OVERLAP


class Head(NamedTuple):
    """temperature · the model's logits + (z − centre) @ on_offset + u(z) @ on_direction + bias"""

    temperature: float
    centre: Tensor
    on_offset: Tensor
    on_direction: Tensor
    bias: Tensor

    @classmethod
    def of_sources(cls, sources: Summary) -> Self:
        """ℓ"""
        zeros = torch.zeros_like(sources.class_means.T)
        return cls(sources.temperature, sources.centre, zeros, zeros, torch.zeros_like(sources.frequencies))

    def __call__(self, z: Tensor, logits: Tensor) -> Tensor:
        offset = z - self.centre
        return self.temperature * logits + offset @ self.on_offset + F.normalize(offset) @ self.on_direction + self.bias

    def times(self, factor: float) -> "Head":
        linear = (factor * own for own in (self.on_offset, self.on_direction, self.bias))
        return Head(factor * self.temperature, self.centre, *linear)


def summarise(training: Sequence[Block], validation: Sequence[Block]) -> Summary:
    """From a block for each source. Without validation samples, the classes don't count as separate."""
    (z, logits, y), share = joined(training), _shares(training)
    classes = logits.shape[-1]
    frequencies = torch.zeros(classes).index_add(0, y, share)
    centre = share @ z
    radius = float(share @ (z - centre).square().sum(dim=1)) ** 0.5

    u, counts = F.normalize(z - centre), y.bincount(minlength=classes)[:, None]
    sums = torch.zeros(classes, z.shape[1]).index_add(0, y, u)
    class_means = torch.where(counts >= FEWEST_IN_CLASS, sums / counts, 0)
    within = u - class_means[y]
    covariance = within.T @ within / max(1, len(y))

    temperature, overlap = 1.0, 1.0
    if any(len(own.z) for own in validation):
        (_, logits, y), share = joined(validation), _shares(validation)
        logits = logits.mean(dim=1)
        temperature = _likeliest_temperature(logits, y, share)
        if frequencies.count_nonzero() > 1:
            overlap = float(share[logits.argmax(dim=1) != y].sum() / (1 - frequencies.max()))
    return Summary(temperature, overlap, frequencies, centre, radius or 1.0, class_means, covariance)


def target_head(sources: Summary, target: Sequence[Block]) -> Head:
    head = Head.of_sources(sources)
    labelled = labelled_among(target)
    if len(labelled.z):
        head = with_residual(head, sources, labelled, REACH_IF_SEPARATE if sources.is_separate else REACH_OTHERWISE)
    if sources.is_separate and any(len(block.z) for block in target):
        head = _as_sure_as(head, _following_clusters(head, sources, target), target)
    return head


def labelled_among(target: Sequence[Block]) -> Block:
    return joined([block.where(block.labels != UNKNOWN) for block in target])


def with_residual(head: Head, sources: Summary, labelled: Block, reach: float, weights: Tensor | None = None) -> Head:
    """Step 1. It adds b + s · W (z − centre) / ρ, where b and W have a standard normal prior."""
    start = head(labelled.z, labelled.logits).double()
    inputs = F.pad(reach * (labelled.z - sources.centre).double() / sources.radius, (0, 1), value=1)
    W_and_b = inputs.new_zeros(inputs.shape[1], start.shape[1], requires_grad=True)
    optimizer = torch.optim.LBFGS([W_and_b], max_iter=300, history_size=10, line_search_fn="strong_wolfe")

    def objective() -> Tensor:
        optimizer.zero_grad()
        losses = F.cross_entropy(start + inputs @ W_and_b, labelled.labels, reduction="none")
        total = (losses if weights is None else weights * losses).sum() + W_and_b.square().sum() / 2
        total.backward()
        return total.detach()

    optimizer.step(objective)
    W, b = W_and_b.detach().float().split([inputs.shape[1] - 1, 1])
    return head._replace(on_offset=head.on_offset + reach * W / sources.radius, bias=head.bias + b[0])


def _following_clusters(head: Head, sources: Summary, target: Sequence[Block]) -> Head:
    """Step 2. Products over samples are in single precision, and the rest in double."""
    m, S, frequencies = sources.class_means.double(), sources.covariance.double(), sources.frequencies.double()
    (classes, d), n = m.shape, sum(len(block.z) for block in target)
    kappa, nu = PRIOR_SAMPLES, PRIOR_SAMPLES * classes
    a = [head(block.z, block.logits).log_softmax(dim=1) for block in target]
    second_moment = torch.zeros_like(S)
    for block in target:
        u = F.normalize(block.z - sources.centre)
        second_moment += u.T @ u

    slopes, intercepts = torch.zeros(d, classes), torch.zeros(classes)
    for _ in range(ROUNDS):
        counts, t = m.new_zeros(classes, 1), torch.zeros_like(m)
        for block, own_a in zip(target, a, strict=True):
            u = F.normalize(block.z - sources.centre)
            r = (u @ slopes + intercepts + own_a).softmax(dim=1)
            is_known = block.labels != UNKNOWN
            r[is_known] = torch.eye(classes)[block.labels[is_known]]
            counts += r.sum(dim=0)[:, None]
            t += r.T @ u
        offset = (t - counts * m).sum(dim=0) / (n + kappa)
        mu = (t + kappa * (m + offset)) / (counts + kappa)
        scatter = second_moment - t.T @ mu - mu.T @ t + mu.T @ (counts * mu)  # Σ r (u − μ)(u − μ)ᵀ, multiplied out
        covariance = (scatter + nu * S) / (n + nu)
        variance = covariance.trace().clamp_min(SMALLEST_VARIANCE) / d
        shrunk = (1 - SHRINKAGE) * covariance + SHRINKAGE * variance * torch.eye(d)
        solved = torch.linalg.solve(shrunk, mu.T)
        shares = ((counts[:, 0] + nu * frequencies) / (n + nu)).clamp_min(torch.finfo().tiny)
        slopes, intercepts = solved.float(), (shares.log() - (mu.T * solved).sum(dim=0) / 2).float()
    return head._replace(on_direction=slopes, bias=head.bias + intercepts)


def _as_sure_as(calibrated: Head, head: Head, target: Sequence[Block]) -> Head:
    """Step 3. Step 2 counts a sample's evidence twice, so a temperature takes back the confidence that it adds."""
    wanted = sum(_confidence(calibrated(block.z, block.logits)) for block in target)
    logits = [head(block.z, block.logits) for block in target]
    return head.times(_root(lambda factor: sum(_confidence(factor * own) for own in logits) - wanted, 1e-9, 1.0))


def _confidence(logits: Tensor) -> float:
    return float(logits.double().softmax(dim=1).amax(dim=1).sum())


def _likeliest_temperature(logits: Tensor, labels: Tensor, share: Tensor) -> float:
    # Without an error the likelihood rises for ever, so the labels then get the doubt of Laplace's rule.
    doubt = 1 / (len(labels) + 2) if (logits.argmax(dim=1) == labels).all() else 0
    logits = logits.double()
    wanted = (1 - doubt) * F.one_hot(labels, logits.shape[1]).double() + doubt / logits.shape[1]

    def slope(temperature: float) -> float:
        return float(share.double() @ (((temperature * logits).softmax(dim=1) - wanted) * logits).sum(dim=1))

    return _root(slope, *TEMPERATURES)


def _root(rising: Callable[[float], float], low: float, high: float) -> float:
    """Where a rising function of a positive number is 0, or else the nearer end."""
    for _ in range(20):
        middle = math.sqrt(low * high)
        low, high = (middle, high) if rising(middle) < 0 else (low, middle)
    return high


def _shares(sources: Sequence[Block]) -> Tensor:
    weights = balancing_weights(sources)
    return weights / weights.sum()


def balancing_weights(domains: Sequence[Block]) -> Tensor:
    """A weight for each sample, with which each domain counts alike."""
    return torch.cat([torch.ones(len(own.z)) / len(own.z) for own in domains])
