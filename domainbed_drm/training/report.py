"""What a run tells the person who watches it. Splits go by their roles, since `out` sounds like out-of-domain."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

import numpy as np
from tabulate import tabulate

from domainbed_drm.records import Record, accuracy_key
from domainbed_drm.spec import RunSpec
from domainbed_drm.training.splits import Split
from domainbed_drm.variants import is_transductive, other_scope


def source_validation(accuracies: dict[str, Any], sources: Sequence[int]) -> float:
    """Summed as the collector does, so that both find the same best step."""
    return float(np.mean([accuracies[accuracy_key(domain, "out")] for domain in sources]))


def domains_table(spec: RunSpec, splits: Sequence[Split]) -> str:
    roles = {
        False: {"in": "train", "out": "validation"},
        True: {"in": "test", "out": "oracle's validation", "uda": "unlabelled"},
    }
    rows = []
    for domain, name in enumerate(spec.info.domains):
        held_out = domain in spec.test_envs
        sizes = [f"{len(s):,} {roles[held_out][s.part]} ({s.part})" for s in splits if s.domain == domain]
        rows.append([f"env{domain}", name, "held out" if held_out else "source", ", ".join(sizes)])
    table = tabulate(rows, ["", "domain", "role", "samples"], disable_numparse=True)
    return f"{spec.algorithm} on {spec.info.name}, {spec.steps:,} steps\n{table}"


def checkpoint_line(spec: RunSpec, record: Record, step: int, metrics: Sequence[str]) -> str:
    parts = [f"step {step:>{len(str(spec.steps))}}/{spec.steps - 1}"]
    parts += [f"{name} {record[name]:.4f}" for name in metrics]
    for role, domains, part in [
        ("train", spec.sources, "in"),
        ("validation", spec.sources, "out"),
        ("test", spec.test_envs, "in"),
    ]:
        keys = [accuracy_key(domain, part) for domain in domains]
        if all(key in record for key in keys):
            parts.append(f"{role} {fmean(record[key] for key in keys):.1%}")
    return "  ".join(parts)


def conclusion(spec: RunSpec, records: Sequence[Record]) -> str:
    """The test accuracy at the step with the best source validation. Each variant selects for itself."""

    def selected(variant: str) -> str:
        scores = [(r["step"], r.get("variants", {}).get(variant) if variant else r) for r in records]
        step, best = max((pair for pair in scores if pair[1]), key=lambda p: source_validation(p[1], spec.sources))
        tests = ", ".join(f"{best[accuracy_key(t, 'in')]:.1%} on {spec.info.domains[t]}" for t in spec.test_envs)
        return f"{tests} (step {step}, validation {source_validation(best, spec.sources):.1%})"

    def label(variant: str) -> str:
        return f"{variant}, transductive" if is_transductive(variant) else variant

    own = records[-1].get("predict_variant", "")
    lines = ["The loss diverged."] if records[-1].get("diverged") else []
    if other_scope(own) in records[-1].get("variants", {}):
        lines.append(f"With {label(other_scope(own))}: {selected(other_scope(own))}")
    named = f" ({label(own)})" if own else ""
    return "\n".join([*lines, f"Test accuracy{named}, selected by training-domain validation: {selected('')}"])
