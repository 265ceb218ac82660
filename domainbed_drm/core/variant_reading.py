"""Reads what a record's variants are.

Version 1 had no descriptions, and a name said it all: `RULE-sample` or `RULE-batch`, with `-gGAMMA` for soft weights,
`uniform`, or `headN`. A variant that a later record leaves undescribed is read in the same way.
"""

import json
import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cache

from domainbed_drm.core.records import Record
from domainbed_drm.core.registry import SELECTORS
from domainbed_drm.core.variants import AUTO, SCOPES, UNIFORM, Choice, Family, Variant, auto_variant, merge_variants

_CHOICE = re.compile(r"(\w+)-(sample|batch)(?:-g(\d+(?:\.\d+)?(?:e[+-]\d+)?))?")


def variants_of(record: Record, n_sources: int) -> tuple[Variant, ...]:
    """In the order of the tables. The first is the algorithm's own predict, whose name is empty."""
    names = tuple(record.get("variants") or ())
    info = json.dumps(record["variant_info"]) if "variant_info" in record else "[]"
    return _read(info, names, record.get("predict_variant", ""), n_sources)


@cache  # thousands of runs have the same variants
def _read(info: str, names: tuple[str, ...], own: str, n_sources: int) -> tuple[Variant, ...]:
    described = [Variant.from_stored(stored) for stored in json.loads(info)]
    known = {variant.name for variant in described}
    by_name = _version_1([name for name in names if name not in known], own, n_sources)
    merged = merge_variants([described, by_name])
    return merged.pop(""), *merged.values()


def _version_1(names: Sequence[str], own: str, n_sources: int) -> list[Variant]:
    shown = other_scope(own) if own else "pem-batch"
    variants = [_by_name(name, name == shown) for name in names]
    for scope in SCOPES:
        if candidates := auto_candidates(names, scope):
            variants.append(auto_variant(scope, candidates, n_sources))
    variants.sort(key=lambda variant: variant_order(variant.name))
    return [replace(_by_name(own, True), name="", family="", shown=True, comparable=True), *variants]


def _by_name(name: str, shown: bool) -> Variant:
    if choice := parse_choice(name):
        return replace(choice.variant(shown), name=name)
    if is_single_head(name):
        return Variant(name, Family.HEAD, comparable=False)
    return Variant(name, Family.ENSEMBLE if name == UNIFORM else "")


def parse_choice(variant: str) -> Choice | None:
    match = _CHOICE.fullmatch(variant)
    return Choice(match[1], match[2], float(match[3] or math.inf)) if match else None


def is_transductive(variant: str) -> bool:
    return _by_name(variant, False).transductive


def is_single_head(variant: str) -> bool:
    return re.fullmatch(r"head\d+", variant) is not None


def variant_order(variant: str) -> tuple[object, ...]:
    """Sorts by selector, scope and falling γ, then `uniform`, single heads and the rest."""
    if choice := parse_choice(variant):
        group = 1 if choice.selector == AUTO else 0
        return (group, SELECTORS.rank(choice.selector), SCOPES.index(choice.scope), -choice.gamma)
    if is_single_head(variant):
        return (3, int(variant.removeprefix("head")))
    if variant == UNIFORM:
        return (2,)
    return (4, variant) if variant else (-1,)


def auto_candidates(variants: Iterable[str], scope: str) -> list[str]:
    """What `auto-SCOPE` chooses among, in the order that settles ties."""
    ordered = sorted(variants, key=variant_order)
    scoped = [name for name in ordered if (choice := parse_choice(name)) and choice.scope == scope]
    return [*scoped, UNIFORM] if scoped and UNIFORM in ordered else scoped


def other_scope(variant: str) -> str:
    choice = parse_choice(variant)
    return choice.in_other_scope().name if choice else ""
