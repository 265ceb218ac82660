"""What the names in a table's rows mean, for a reader of the report who has never seen the manual."""

import re
from collections.abc import Sequence

from domainbed_drm.core.registry import ADAPTERS, ALGORITHMS, HOOKS, SELECTORS, Registry
from domainbed_drm.core.summaries import built_in_summary
from domainbed_drm.core.variants import Family, Variant
from domainbed_drm.results.selection.experiments import Experiment
from domainbed_drm.results.selection.rows import Row

_MADE_BY: dict[str, Registry] = {Family.HOOK: HOOKS, Family.ADAPTER: ADAPTERS}


def meanings_in(rows: Sequence[Row], with_algorithms: bool = False) -> dict[str, str]:
    """By name, of their variants and perhaps of their algorithms."""
    meanings = {}
    for experiment in (row.experiment for row in rows if with_algorithms):
        meanings[experiment.new_name or experiment.algorithm] = _summary(experiment, ALGORITHMS, experiment.algorithm)
    for row in rows:
        variant = row.experiment.described.get(row.predicts_as, row.described)
        meanings[row.predicts_as] = _meaning(variant, row.experiment)
    return {name: meaning for name, meaning in meanings.items() if name and meaning}


def _meaning(variant: Variant, experiment: Experiment) -> str:
    if variant.family in _MADE_BY:
        name = re.split(r"[^\w.-]", variant.name)[0]  # without its version or its settings
        return _summary(experiment, _MADE_BY[variant.family], name) or variant.meaning
    if variant.family != Family.SELECTOR or variant.summary:
        return variant.meaning
    who = "Each group of test inputs" if variant.is_by_group else "Each input"
    verb = "uses" if variant.settings["gamma"] == "inf" else "gives most weight to"
    selector = variant.settings["selector"]
    score = _summary(experiment, SELECTORS, selector)
    return f"{who} {verb} the head that has the lowest {selector} score" + (f": {score}" if score else ".")


def _summary(experiment: Experiment, registry: Registry, name: str) -> str:
    return experiment.summaries.get(f"{registry.kind}:{name}") or built_in_summary(registry, name)
