"""A variant is a further prediction that a run scores. Records describe each, so that tables need know no method."""

import json
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from functools import cache
from itertools import chain
from typing import Any, NamedTuple

from domainbed_drm.core.registry import SELECTORS
from domainbed_drm.core.store.records import Record

SCOPES = ("sample", "batch")
UNIFORM = "uniform"
AUTO = "auto"
FULL_SHIFT = "mix-full"
MIXTURES = ("mix", FULL_SHIFT)
TARGET_HEAD = "target_head"
LOW_R2 = 0.5  # below it, a mixture leaves most of what sets a target apart unexplained
MOST_LOGITS = 4096  # heads × classes, for a mixture; its fit's memory grows with the square, and its time with the cube
_CHOICE = re.compile(r"(\w+)-(sample|batch)(?:-g(\d+(?:\.\d+)?(?:e[+-]\d+)?))?")
_HEAD = re.compile(r"head(\d+)")


class Family(StrEnum):
    """Those that tables treat in a way of their own. A variant may name any other."""

    SELECTOR = "selector"  # heads that are weighed by a score; its settings are selector, scope and gamma
    ENSEMBLE = "ensemble"  # the plain mean of the heads, which the others are measured against
    HEAD = "head"
    MIXTURE = "mixture"  # heads under fitted weights; its diagnostics are NAME_weightK and NAME_r2
    HOOK = "hook"
    ADAPTER = "adapter"
    RUNS = "runs"  # the models of a cell's draws, taken together


# Of the variants that no class of their own makes, by family and name. Here they cost the records no room.
_OUR_SUMMARIES: dict[tuple[str, str], str] = {
    (Family.ENSEMBLE, ""): "The plain mean of the training domains' heads.",
    (Family.HEAD, ""): "One training domain's head alone.",
    (Family.MIXTURE, "mix"): "The heads under weights fitted to the test inputs, scaled by how good the fit is.",
    (Family.MIXTURE, FULL_SHIFT): "The heads under weights fitted to the test inputs, however poor the fit.",
    (Family.HOOK, ""): "A further model that was kept during training.",
    (Family.ADAPTER, ""): "A method that adapts the trained model to the unlabelled test inputs.",
    (Family.RUNS, "eoa"): "The mean prediction of the models of all draws.",
    (Family.RUNS, "diwa"): "The average of the weights of the models of all draws.",
    (Family.RUNS, "diwa-restricted"): "The average of the weights of those draws that help on the validation data.",
}


@dataclass(frozen=True)
class Variant:
    name: str  # empty for the algorithm's own predict
    family: str = ""
    transductive: bool = False  # a sample's prediction depends on other samples of its split
    shown: bool = False  # in the tables for reading; CSV and JSON have every variant
    recommended: bool = False
    comparable: bool = True  # the name means the same in runs with other source domains
    picks_from: tuple[str, ...] = ()  # it isn't scored: selection takes the best of these, the first on a tie
    afterwards: bool = False  # scored after training, on the model that selection chose for `follows`
    settings: Mapping[str, Any] = field(default_factory=dict)  # what sets it apart within its family
    summary: str = ""  # a sentence that tells a report's reader what it is
    labels: int = 0  # how many labelled samples of the held-out domain it has seen
    follows: str = ""  # with `afterwards`, the variant whose model it was scored on; empty for the algorithm's own

    @property
    def is_add_on(self) -> bool:
        return self.family in (Family.HOOK, Family.ADAPTER, Family.RUNS)

    @property
    def meaning(self) -> str:
        """Its summary or, without one, what its name or its family says."""
        if self.picks_from and not self.summary:
            return "Whichever of several variants did best on the validation data."
        name = self.name.rpartition("+")[2]  # as in sma+eoa
        return self.summary or _OUR_SUMMARIES.get((self.family, name)) or _OUR_SUMMARIES.get((self.family, ""), "")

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


def adapter_rows(name: str, cls: Any, target_labels: Sequence[int]) -> list[Variant]:
    """An adapter's variants: without labels, and with each number of them."""
    counts = [0] * (not cls.NEEDS_LABELS) + [*target_labels] * cls.TAKES_LABELS
    facts: dict[str, Any] = {"transductive": True, "shown": True}
    return [Variant(f"{name}@{count}" if count else name, Family.ADAPTER, labels=count, **facts) for count in counts]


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


def variants_of(record: Record, n_sources: int) -> tuple[Variant, ...]:
    """In the order of the tables. The first is the algorithm's own predict, whose name is empty."""
    names = tuple(record.get("variants") or ())
    info = json.dumps(record["variant_info"]) if "variant_info" in record else "[]"
    return _read(info, names, record.get("predict_variant", ""), n_sources)


@cache  # thousands of runs have the same variants
def _read(info: str, names: tuple[str, ...], own: str, n_sources: int) -> tuple[Variant, ...]:
    described = [Variant.from_stored(stored) for stored in json.loads(info)]
    known = {variant.name for variant in described}
    by_name = _from_names([name for name in names if name not in known], own, n_sources)
    merged = merge_variants([described, by_name])
    return merged.pop(""), *merged.values()


def _from_names(names: Sequence[str], own: str, n_sources: int) -> list[Variant]:
    """Version 1 had no descriptions, and a name said it all. A variant that is left undescribed is read likewise."""
    own_choice = _choice_in(own)
    shown = own_choice.in_other_scope().name if own_choice else "" if own else "pem-batch"
    names = sorted(names, key=_order)
    variants = [_by_name(name, name == shown) for name in names]
    for scope in SCOPES:
        if candidates := [name for name in names if (choice := _choice_in(name)) and choice.scope == scope]:
            variants.append(auto_variant(scope, candidates + [UNIFORM] * (UNIFORM in names), n_sources))
    variants.sort(key=lambda variant: _order(variant.name))
    return [replace(_by_name(own, True), name="", family="", shown=True, comparable=True), *variants]


def _by_name(name: str, shown: bool) -> Variant:
    if choice := _choice_in(name):
        return replace(choice.variant(shown), name=name)
    if _HEAD.fullmatch(name):
        return Variant(name, Family.HEAD, comparable=False)
    return Variant(name, Family.ENSEMBLE if name == UNIFORM else "")


def _choice_in(name: str) -> Choice | None:
    match = _CHOICE.fullmatch(name)
    return Choice(match[1], match[2], float(match[3] or math.inf)) if match else None


def _order(name: str) -> tuple[object, ...]:
    """By selector, scope and falling γ, then `uniform`, single heads and the rest. It settles the ties of `auto`."""
    if choice := _choice_in(name):
        group = 1 if choice.selector == AUTO else 0
        return (group, SELECTORS.rank(choice.selector), SCOPES.index(choice.scope), -choice.gamma)
    if head := _HEAD.fullmatch(name):
        return (3, int(head[1]))
    if name == UNIFORM:
        return (2,)
    return (4, name) if name else (-1,)
