"""A variant is a further prediction that a run scores. Records describe each, so that tables need know no method."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from itertools import chain
from typing import Any, NamedTuple

SCOPES = ("sample", "batch")
UNIFORM = "uniform"
AUTO = "auto"
LOW_R2 = 0.5  # below it, a mixture leaves most of what sets a target apart unexplained
MOST_LOGITS = 4096  # heads × classes, for a mixture; its fit's memory grows with the square, and its time with the cube


class Family(StrEnum):
    """Those that tables treat in a way of their own. A variant may name any other."""

    SELECTOR = "selector"  # heads that are weighed by a score; its settings are selector, scope and gamma
    ENSEMBLE = "ensemble"  # the plain mean of the heads, which the others are measured against
    HEAD = "head"
    MIXTURE = "mixture"  # heads under fitted weights; its diagnostics are NAME_weightK and NAME_r2
    HOOK = "hook"
    ADAPTER = "adapter"
    RUNS = "runs"  # the models of a cell's draws, taken together


@dataclass(frozen=True)
class Variant:
    name: str  # empty for the algorithm's own predict
    family: str = ""
    transductive: bool = False  # a sample's prediction depends on other samples of its split
    shown: bool = False  # in the tables for reading; CSV and JSON have every variant
    recommended: bool = False
    comparable: bool = True  # the name means the same in runs with other source domains
    picks_from: tuple[str, ...] = ()  # it isn't scored: selection takes the best of these, the first on a tie
    afterwards: bool = False  # scored after training, on the model that selection chose for the algorithm itself
    settings: Mapping[str, Any] = field(default_factory=dict)  # what sets it apart within its family

    @property
    def is_add_on(self) -> bool:
        return self.family in (Family.HOOK, Family.ADAPTER, Family.RUNS)

    @property
    def is_by_group(self) -> bool:
        """Whether it is transductive within groups of samples, and not over the whole split."""
        return self.settings.get("scope") == "batch"

    def stored(self) -> dict[str, Any]:
        """As a record holds it: the fields that aren't at their defaults."""
        usual = vars(Variant(""))
        return {key: value for key, value in vars(self).items() if key == "name" or value != usual[key]}

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> "Variant":
        return cls(**{**stored, "picks_from": tuple(stored.get("picks_from", ()))})


class Choice(NamedTuple):
    """A member of the selector family."""

    selector: str
    scope: str
    gamma: float = math.inf

    @property
    def name(self) -> str:
        if self.gamma == 0:
            return UNIFORM
        soft = "" if self.gamma == math.inf else f"-g{self.gamma:.15g}"
        return f"{self.selector}-{self.scope}{soft}"

    def in_other_scope(self) -> "Choice":
        return self._replace(scope="batch" if self.scope == "sample" else "sample")

    def variant(self, shown: bool = False) -> Variant:
        if self.gamma == 0:
            return Variant(UNIFORM, Family.ENSEMBLE)
        settings = self._asdict() | {"gamma": "inf" if self.gamma == math.inf else self.gamma}
        return Variant(self.name, Family.SELECTOR, self.scope == "batch", shown, settings=settings)


def auto_variant(scope: str, candidates: Sequence[str], n_sources: int) -> Variant:
    # With one source all candidates predict alike, so such a run can't choose among them for another.
    facts: dict[str, Any] = {"transductive": scope == "batch", "comparable": n_sources > 1}
    return Variant(f"{AUTO}-{scope}", picks_from=tuple(candidates), settings={"scope": scope}, **facts)


def merge_variants(descriptions: Iterable[Sequence[Variant]]) -> dict[str, Variant]:
    """Each name's first description, with the candidates of all."""
    merged: dict[str, Variant] = {}
    for variant in chain.from_iterable(descriptions):
        first = merged.setdefault(variant.name, variant)
        if first.picks_from != variant.picks_from:
            merged[variant.name] = replace(
                first, picks_from=tuple(dict.fromkeys(first.picks_from + variant.picks_from))
            )
    return merged
