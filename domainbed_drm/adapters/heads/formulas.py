"""The formulas of docs/target-head.md, as pure functions of finite tensors on the CPU."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from domainbed_drm.adapters.heads.blocks import UNKNOWN, Block, thinned
from domainbed_drm.adapters.heads.summary import Summary, root

# The method's constants. They were chosen on the suite.
AXES, AXES_PER_CLASS = 64, 2
NEIGHBOURS, HOPS = 5, 3
ROUNDS = 10
MEAN_PRIOR, CLASS_PRIOR = 5, 10  # κ, and ν for each class, both as a number of samples
MOST_TRUST = 4.0
CHANCE = 2.0  # a shift must be this many times what chance gives
WIDEST_REACH, NARROWING = 3.0, 20.0  # s at a separation of 1, and how many times less it is at 0
SCALE_DEVIATION = 0.5  # of α

FITTED_SAMPLES, FITTED_PER_CLASS = 8192, 32  # more would cost time, and change little


class Head(NamedTuple):
    """temperature · the model's logits + (z − centre) @ on_offset + u(z) @ on_direction + bias"""

    temperature: float
    centre: Tensor
    whitening: Tensor
    on_offset: Tensor  # only the rivals use it
    on_direction: Tensor
    bias: Tensor

    @classmethod
    def of_sources(cls, sources: Summary) -> Self:
        """ℓ"""
        classes, width = sources.class_means.shape
        linear = torch.zeros(width, classes), torch.zeros(1, classes), torch.zeros(classes)
        return cls(sources.temperature, sources.centre, torch.zeros(width, 1), *linear)

    def u(self, z: Tensor) -> Tensor:
        return F.normalize((z - self.centre) @ self.whitening)

    def __call__(self, z: Tensor, logits: Tensor) -> Tensor:
        own = (z - self.centre) @ self.on_offset + self.u(z) @ self.on_direction + self.bias
        return self.temperature * logits + own

    def times(self, factor: float) -> "Head":
        linear = (factor * own for own in (self.on_offset, self.on_direction, self.bias))
        return Head(factor * self.temperature, self.centre, self.whitening, *linear)

    def plus(self, slopes: Tensor, intercepts: Tensor) -> "Head":
        return self._replace(on_direction=self.on_direction + slopes.float(), bias=self.bias + intercepts.float())


class Shift(NamedTuple):
    class_mix: Tensor  # how far the mean of z has moved because the classes have other frequencies
    novelty: float  # from 0, for a target like the sources, to 1


def fitted_samples(target: Sequence[Block]) -> Block:
    return thinned(target, max(FITTED_SAMPLES, FITTED_PER_CLASS * target[0].logits.shape[1]))


def target_head(sources: Summary, target: Block) -> Head:
    shift = shift_of(sources, target)
    head = _in_own_space(Head.of_sources(sources), target.z, target.z.mean(dim=0) - shift.class_mix / 2)
    if len((labelled := target.labelled()).z):
        head = _with_labels(head, labelled, reach=WIDEST_REACH / NARROWING ** (1 - sources.separation))
    if trust := trust_in_clusters(sources, shift):
        head = _as_sure_as(head, _following_clusters(head, target, sources.frequencies, trust), target)
    return head


def shift_of(sources: Summary, target: Block) -> Shift:
    """Step 1. What is new is the part of the target's mean that no mix of the classes and the sources explains."""
    expected = (sources.temperature * target.logits).softmax(dim=1).mean(dim=0) @ sources.class_means
    unexplained = _squared_distance_to_hull(sources.offsets - (target.z.mean(dim=0) - expected))
    by_chance = CHANCE * sources.spread * (1 / len(target.z) + 1 / max(1, sources.samples))
    return Shift(expected - sources.centre, 1 - by_chance / unexplained if unexplained > by_chance else 0.0)


def _squared_distance_to_hull(points: Tensor) -> float:
    """From the origin. Non-negative least squares gives the nearest point's weights but for a factor."""
    from scipy.optimize import nnls

    system = F.pad(points.double() / (float(points.norm()) or 1), (0, 1), value=1).T.numpy()
    weights, _ = nnls(system, [*[0] * points.shape[1], 1], maxiter=100 * len(points))
    return float((torch.from_numpy(weights / weights.sum()).float() @ points).square().sum())


def trust_in_clusters(sources: Summary, shift: Shift) -> float:
    """τ"""
    return MOST_TRUST * sources.separation**3 * shift.novelty


def _in_own_space(head: Head, z: Tensor, centre: Tensor) -> Head:
    """Step 2. Whitening lets weak directions count, and adding the mean variance keeps mere noise from counting."""
    x = z - centre
    variances, axes = torch.linalg.eigh((x.T @ x).double() / len(z))
    scales = (variances + variances.mean()).clamp_min(torch.finfo().tiny).rsqrt()
    kept = min(len(axes), max(AXES, AXES_PER_CLASS * len(head.bias)))
    whitening = (axes * scales)[:, -kept:].float().contiguous()
    return head._replace(centre=centre, whitening=whitening, on_direction=torch.zeros(kept, len(head.bias)))


def _with_labels(head: Head, labelled: Block, reach: float) -> Head:
    """Step 3: (1 + α) ℓ + s · W u + b"""
    start, u = head(labelled.z, labelled.logits).double(), head.u(labelled.z).double()
    alpha, W, b = (u.new_zeros(shape, requires_grad=True) for shape in ((), head.on_direction.shape, head.bias.shape))

    def objective() -> Tensor:
        loss = F.cross_entropy((1 + alpha) * start + reach * u @ W + b, labelled.labels, reduction="sum")
        return loss + ((alpha / SCALE_DEVIATION) ** 2 + W.square().sum() + b.square().sum()) / 2

    minimize(objective, [alpha, W, b])
    return head.times(1 + alpha.item()).plus(reach * W.detach(), b.detach())


def _following_clusters(head: Head, target: Block, frequencies: Tensor, trust: float) -> Head:
    """Step 4: Gaussians with one covariance, whose shares r are smoothed over neighbours."""
    u, start = head.u(target.z).double(), head(target.z, target.logits).double()
    (n, d), classes = u.shape, len(frequencies)
    kappa, nu = MEAN_PRIOR, CLASS_PRIOR * classes
    smoothed, second_moment = _smoothing(u, target.labels, classes), u.T @ u

    logits = start
    for _ in range(ROUNDS):
        r = smoothed(logits.softmax(dim=1))
        counts, t = r.sum(dim=0)[:, None], r.T @ u
        mu = t / (counts + kappa)
        scatter = second_moment - t.T @ mu - mu.T @ t + mu.T @ (counts * mu)  # Σ r (u − μ)(u − μ)ᵀ, multiplied out
        covariance = (scatter + nu * torch.eye(d) / d) / (n + nu)
        shares = ((counts[:, 0] + nu * frequencies) / (n + nu)).clamp_min(torch.finfo().tiny)
        slopes = torch.linalg.solve(covariance, mu.T)
        intercepts = shares.log() - (mu.T * slopes).sum(dim=0) / 2
        logits = start + trust * (u @ slopes + intercepts)
    return head.plus(trust * slopes, trust * intercepts)


def _smoothing(u: Tensor, labels: Tensor, classes: int) -> Callable[[Tensor], Tensor]:
    """Gives each sample the mean shares of its neighbours, several times over. A labelled one keeps its label."""
    count = min(NEIGHBOURS, len(u) // (4 * classes))  # in a small class, most neighbours would be of another
    unit = u.float()
    nearest = torch.cat([(rows @ unit.T).topk(count + 1).indices for rows in unit.split(1024)])
    neighbours = nearest[:, 1:]  # the nearest is the sample itself, or its twin
    is_known, known = (labels != UNKNOWN)[:, None], F.one_hot(labels.clamp_min(0), classes)

    def smoothed(r: Tensor) -> Tensor:
        r = torch.where(is_known, known, r)
        for _ in range(HOPS if count else 0):
            r = torch.where(is_known, known, F.embedding_bag(neighbours, r, mode="mean"))
        return r

    return smoothed


def _as_sure_as(calibrated: Head, head: Head, target: Block) -> Head:
    """Step 5. Step 4 counts a sample's evidence twice, so a temperature takes back the confidence that it adds."""
    wanted, logits = _confidence(calibrated(target.z, target.logits)), head(target.z, target.logits)
    return head.times(root(lambda factor: _confidence(factor * logits) - wanted, 1e-9, 1.0))


def _confidence(logits: Tensor) -> float:
    return float(logits.double().softmax(dim=1).amax(dim=1).mean())


def minimize(objective: Callable[[], Tensor], parameters: list[Tensor]) -> None:
    optimizer = torch.optim.LBFGS(
        parameters, max_iter=200, tolerance_change=1e-6, history_size=10, line_search_fn="strong_wolfe"
    )

    def with_gradient() -> Tensor:
        optimizer.zero_grad()
        value = objective()
        value.backward()
        return value.detach()

    optimizer.step(with_gradient)
