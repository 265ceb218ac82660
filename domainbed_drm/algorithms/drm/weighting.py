"""From the heads' scores to their weights. Scores and weights have the shape (heads, samples)."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

SCORE_FLOOR = 1e-12


def head_weights(scores: Tensor, gamma: float) -> Tensor:
    """Weights proportional to score^−γ. At infinity the lowest score takes all, the first on a tie."""
    if gamma == math.inf:
        return torch.zeros_like(scores).scatter_(0, scores.min(dim=0, keepdim=True).indices, 1.0)
    logs = scores.double().clamp_min(SCORE_FLOOR).log()
    return (-gamma * (logs - logs.amin(dim=0))).softmax(dim=0).to(scores.dtype)


def group_means(scores: Tensor, group_size: int) -> Tensor:
    """Each score replaced by the mean of its run of `group_size` samples. The last run may be shorter."""
    heads, samples = scores.shape
    sums = F.pad(scores, (0, -samples % group_size)).reshape(heads, -1, group_size).sum(dim=2)
    sizes = (samples - torch.arange(0, samples, group_size, device=scores.device)).clamp_max(group_size)
    return (sums / sizes)[:, :, None].expand(-1, -1, group_size).flatten(1)[:, :samples]


def combine(head_logits: Tensor, weights: Tensor) -> Tensor:
    return (weights.to(head_logits.dtype)[:, :, None] * head_logits).sum(dim=0)
