"""From the heads' scores to their weights. Scores and weights have the shape (heads, samples), or stacks of that."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

SCORE_FLOOR = 1e-12


def head_weights(scores: Tensor, gamma: float) -> Tensor:
    """Weights proportional to score^−γ. At infinity the lowest score takes all, the first on a tie."""
    if gamma == math.inf:
        return torch.zeros_like(scores).scatter_(-2, scores.min(dim=-2, keepdim=True).indices, 1.0)
    logs = scores.double().clamp_min(SCORE_FLOOR).log()
    return (-gamma * (logs - logs.amin(dim=-2, keepdim=True))).softmax(dim=-2).to(scores.dtype)


def group_means(scores: Tensor, group_size: int) -> Tensor:
    """Each score replaced by the mean of its run of `group_size` samples. The last run may be shorter."""
    heads, samples = scores.shape
    sums = F.pad(scores, (0, -samples % group_size)).reshape(heads, -1, group_size).sum(dim=2)
    sizes = (samples - torch.arange(0, samples, group_size, device=scores.device)).clamp_max(group_size)
    return (sums / sizes)[:, :, None].expand(-1, -1, group_size).flatten(1)[:, :samples]


def combine(head_logits: Tensor, weights: Tensor) -> Tensor:
    return (weights.to(head_logits.dtype)[:, :, None] * head_logits).sum(dim=0)


def combine_each(head_logits: Tensor, weights: Tensor) -> Tensor:
    """`combine` for a stack of weights, as (stack, samples, classes)."""
    # With the samples along the last axis, a few classes don't leave the CPU's vector units idle.
    by_class = head_logits.transpose(1, 2).contiguous()
    by_head = weights.to(head_logits.dtype).flatten(0, -3).unsqueeze(2).unbind(1)
    total = by_head[0] * by_class[0]
    for weight, logits in zip(by_head[1:], by_class[1:], strict=True):
        total += weight * logits
    return total.transpose(1, 2)
