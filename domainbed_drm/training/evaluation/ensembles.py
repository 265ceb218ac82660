"""The models of several runs as one predictor."""

import copy
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from domainbed_drm.algorithms.base import Trainable, as_class_logits
from domainbed_drm.runtime.averaging import averaged_tensors


class LogitEnsemble(nn.ModuleList):
    """The mean of the members' logits, as in EoA (Arpit et al., 2022)."""

    def predict(self, x: Tensor) -> Tensor:
        members: list[Trainable] = list(self)  # type: ignore[arg-type]
        return as_class_logits(torch.stack([member.predict(x) for member in members]), len(x)).mean(dim=0)


@torch.no_grad()
def weight_average(members: Sequence[Trainable]) -> Trainable:
    """DiWA's uniform average (Ramé et al., 2022)."""
    average = copy.deepcopy(members[0])
    for count, member in enumerate(members[1:], 2):
        torch._foreach_lerp_(averaged_tensors(average), averaged_tensors(member), 1 / count)
    return average


def restricted_members(members: Sequence[Trainable], validate: Callable[[Trainable], float]) -> list[Trainable]:
    """From the best to the worst, each that doesn't lower the validation accuracy of the average so far."""
    ranked = sorted(((validate(member), member) for member in members), key=lambda pair: -pair[0])
    best, kept = ranked[0][0], [ranked[0][1]]
    for _, member in ranked[1:]:
        if (accuracy := validate(weight_average([*kept, member]))) >= best:
            best = accuracy
            kept.append(member)
    return kept
