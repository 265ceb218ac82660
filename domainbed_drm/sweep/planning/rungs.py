"""Successive halving, as pure functions. At each rung, a step, the worse half of a cell's draws stops."""

import math
from collections.abc import Mapping, Set

from domainbed_drm.core.store.records import recorded_steps

RUNG_SHARES = (1 / 8, 1 / 4, 1 / 2)

Contenders = dict[str, set[int]]  # for each variant, the draws that may still win under it


def rung_steps(steps: int, checkpoint_freq: int) -> list[int]:
    """The recorded steps nearest to those shares of the run. The first and the last step are never rungs."""
    inner = recorded_steps(steps, checkpoint_freq)[1:-1]
    return sorted({min(inner, key=lambda step: abs(step - share * steps)) for share in RUNG_SHARES}) if inner else []


def halved(contenders: Contenders, best: Mapping[int, Mapping[str, float]], unproven: Set[int]) -> Contenders:
    """`best` has each running draw's best source validation so far, by variant.

    Each variant keeps the better half of its own contenders, so several variants don't weaken the halving rung by rung.
    It also keeps the `unproven` ones, whose method has yet to begin.
    """
    kept = {}
    for variant in {variant for own in best.values() for variant in own}:
        draws = contenders.get(variant, set(best))
        # Ties go to the higher draw, as in the tables.
        ranked = sorted((best[draw][variant], draw) for draw in draws if variant in best[draw])
        better = {draw for _, draw in ranked[-math.ceil(len(ranked) / 2) :]}
        unscored = {draw for draw in draws if variant not in best[draw]}  # a hook's model may come late
        kept[variant] = better | unscored | (draws & unproven)
    return kept
