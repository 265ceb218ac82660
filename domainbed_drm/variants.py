"""The names of variants. A name carries all that reporting needs to know, so tables need no algorithm.

`RULE-sample` and `RULE-batch` choose by a rule for each sample or each group; a further `-gGAMMA` means soft
weights. `uniform` is an unweighted ensemble, and `headN` one member of it. Any other name is just a name.
"""

import math
import re
from collections.abc import Iterable
from typing import NamedTuple

from domainbed_drm.registry import SELECTORS

SCOPES = ("sample", "batch")
UNIFORM = "uniform"
AUTO = "auto"
_CHOICE = re.compile(r"(\w+)-(sample|batch)(?:-g(\d+(?:\.\d+)?(?:e[+-]\d+)?))?")


class Choice(NamedTuple):
    selector: str
    scope: str
    gamma: float = math.inf

    @property
    def name(self) -> str:
        if self.gamma == 0:
            return UNIFORM
        soft = "" if self.gamma == math.inf else f"-g{self.gamma:.15g}"
        return f"{self.selector}-{self.scope}{soft}"


def parse_choice(variant: str) -> Choice | None:
    match = _CHOICE.fullmatch(variant)
    return Choice(match[1], match[2], float(match[3] or math.inf)) if match else None


def is_transductive(variant: str) -> bool:
    """Whether a prediction depends on the other test samples of its group."""
    choice = parse_choice(variant)
    return choice is not None and choice.scope == "batch"


def is_single_head(variant: str) -> bool:
    """Such a name means different things in runs with different sources."""
    return re.fullmatch(r"head\d+", variant) is not None


def variant_order(variant: str) -> tuple[object, ...]:
    """Sorts by selector, scope and falling γ, then `uniform`, single heads and the rest."""
    if choice := parse_choice(variant):
        group = 1 if choice.selector == AUTO else 0
        return (group, SELECTORS.rank(choice.selector), SCOPES.index(choice.scope), -choice.gamma)
    if is_single_head(variant):
        return (3, int(variant.removeprefix("head")))
    return (2,) if variant == UNIFORM else (4, variant) if variant else (-1,)


def auto_candidates(variants: Iterable[str], scope: str) -> list[str]:
    """What `auto-SCOPE` chooses among, in the order that settles ties."""
    ordered = sorted(variants, key=variant_order)
    scoped = [name for name in ordered if (choice := parse_choice(name)) and choice.scope == scope]
    return scoped + [UNIFORM] * (UNIFORM in ordered) if scoped else []


def other_scope(variant: str) -> str:
    """The same rule by sample rather than by batch, or the reverse. Empty where there is none."""
    choice = parse_choice(variant)
    return choice._replace(scope=SCOPES[1 - SCOPES.index(choice.scope)]).name if choice else ""
