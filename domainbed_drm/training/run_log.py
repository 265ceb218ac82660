"""What a run tells the person who watches it. Splits go by their roles, since `out` sounds like out-of-domain."""

from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean
from typing import Any

from tabulate import tabulate

from domainbed_drm.core.best_step import best_steps, source_validation
from domainbed_drm.core.metrics import ACCURACY
from domainbed_drm.core.spec.run_spec import RunSpec
from domainbed_drm.core.store.records import Record, accuracy_key
from domainbed_drm.core.variants import Variant, variants_of
from domainbed_drm.training.batches.splits import Split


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
    work = "fitted once" if spec.fits_once else f"{'up to ' * bool(spec.selection.patience)}{spec.steps:,} steps"
    return f"{spec.algorithm} on {spec.info.name}, {work}\n{table}"


def checkpoint_line(spec: RunSpec, record: Record, metrics: Iterable[str]) -> str:
    parts = ["fitted" if spec.fits_once else f"step {record['step']:>{len(str(spec.steps))}}/{spec.steps - 1}"]
    parts += [f"{name} {record[name]:.4f}" for name in metrics]
    for role, domains, part in [
        ("train", spec.sources, "in"),
        ("validation", spec.sources, "out"),
        ("test", spec.test_envs, "in"),
    ]:
        keys = [accuracy_key(domain, part) for domain in domains]
        if keys and all(key in record for key in keys):
            parts.append(f"{role} {fmean(record[key] for key in keys):.1%}")
    if (metric := spec.selection.metric) != ACCURACY:
        value = spec.selection.validation(record, "", metric, spec.sources)
        parts.append(f"validation {metric} {value:.4f}")
    return "  ".join(parts)


def conclusion(spec: RunSpec, records: Sequence[Record]) -> str:
    """The test accuracy at the step with the best source validation. Each variant selects for itself."""
    last = records[-1]
    own, *variants = variants_of(last, len(spec.sources))
    lines = ["The loss diverged."] if last.get("diverged") else []
    if not spec.test_envs:
        return "\n".join(lines)
    for variant in variants:
        if variant.shown and variant.name in last["variants"]:
            scores = {r["step"]: r["variants"][variant.name] for r in records if variant.name in r["variants"]}
            lines.append(f"With {_label(variant.name, variant)}: {_selected(spec, scores)}")
    named = f" ({_label(last['predict_variant'], own)})" if "predict_variant" in last else ""
    selected = _selected(spec, {record["step"]: record for record in records})
    return "\n".join([*lines, f"Test accuracy{named}, selected by training-domain validation: {selected}"])


def _label(name: str, variant: Variant) -> str:
    return f"{name}, transductive" if variant.transductive else name


def _selected(spec: RunSpec, by_step: Mapping[int, Mapping[str, Any]]) -> str:
    validation = [source_validation(scores, spec.sources) for scores in by_step.values()]
    step = list(by_step)[best_steps(validation)]
    tests = [f"{by_step[step][accuracy_key(t, 'in')]:.1%} on {spec.info.domains[t]}" for t in spec.test_envs]
    when = "" if spec.fits_once else f"step {step}, "
    return f"{', '.join(tests)} ({when}validation {max(validation):.1%})"
