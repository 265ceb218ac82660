"""Which of its models `fit` keeps, and what it says of it."""

import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tabulate import tabulate

from domainbed_drm.core.best_step import best_steps, over_sources
from domainbed_drm.core.errors import InputError, counted
from domainbed_drm.core.registry import METRICS
from domainbed_drm.core.run_folder import RunFolder
from domainbed_drm.core.spec.run_spec import RunSpec
from domainbed_drm.core.store.records import Record, read_records, split_key
from domainbed_drm.core.variants import Family, variants_of

_SHOWN = ("nll", "accuracy", "balanced_accuracy", "auroc", "auprc")
_DEVIATION_OF_A_GAIN = 0.25  # for one sample, between two models that disagree on one in 16
_NEED_UNSEEN_DATA = ("temperature", "separation")  # of the summary that target_head keeps of the sources


class NoModel(InputError):
    """The runs have finished, and none has a model to keep."""


class Kept(NamedTuple):
    spec: RunSpec
    variant: str  # whose validation chose it
    is_hooks: bool
    record: Record
    last: Record
    merit: float

    @property
    def file(self) -> Path:
        return Path(self.spec.output_dir, f"model_best+{self.variant}.pkl" if self.variant else "model_best.pkl")


def best_of(runs: Sequence[RunSpec], n_validation: int) -> Kept:
    """Of these finished runs' models, the one that validates best. The first run is the simplest."""
    found = [kept for run in runs for kept in _candidates(run) if kept.file.exists()]
    # On few rows a network often leads by chance, so it must lead by about a standard error.
    handicap = _DEVIATION_OF_A_GAIN / math.sqrt(n_validation)
    best = found[int(best_steps([kept.merit - handicap * (kept.spec is not runs[0]) for kept in found]))]
    if math.isnan(best.merit) and best.last["diverged"]:
        raise NoModel("the loss diverged at once, so there is no model to keep; try a lower lr in --hparams")
    if math.isnan(best.merit):
        raise NoModel(f"{best.spec.selection.metric} is undefined on each domain's validation data; see --select_by")
    return best


def retrained(kept: Kept, run: RunSpec) -> Kept:
    """The same variant's model in the run on all samples."""
    again = next(own for own in _candidates(run) if own.variant == kept.variant)
    if math.isnan(again.merit):
        raise NoModel("the loss diverged on all samples; try a lower lr in --hparams, or leave out --refit")
    return again


def with_validation_of(first: Mapping[str, Any], refitted: Mapping[str, Any]) -> dict[str, Any]:
    """Both are model files' contents. The second has trained on the validation samples, which would flatter it."""
    saved = {**refitted, **{key: first[key] for key in first.keys() & {"calibration", "mixed_calibration"}}}
    if "source_summary" in saved:
        saved["source_summary"] |= {name: first["source_summary"][name] for name in _NEED_UNSEEN_DATA}
    return saved


def _candidates(spec: RunSpec) -> Iterator[Kept]:
    """Each at its best step. A hook's model competes with the algorithm's own prediction."""
    records = list(read_records(RunFolder(Path(spec.output_dir)).results))
    variants = variants_of(records[-1], len(spec.sources))
    of_hooks = [variant.name for variant in variants if variant.family == Family.HOOK]
    recommended = [variant.name for variant in variants if variant.recommended]
    for name in [*of_hooks, ""] if of_hooks else recommended or [""]:
        scored = [record for record in records if not name or name in record["variants"]]
        merits = [spec.selection.merit(record, record["step"], name, spec.sources) for record in scored]
        best = int(best_steps(merits))
        yield Kept(spec, name, name in of_hooks, scored[best], records[-1], merits[best])


def beats_constant(kept: Kept) -> bool:
    selection = kept.spec.selection
    return kept.merit > selection.as_merit(_of_constant(kept.spec, kept.last, selection.metric))


def summary(kept: Kept, saved: Mapping[str, Any], *, is_refitted: bool) -> str:
    spec, last = kept.spec, kept.last
    metrics = list(dict.fromkeys([spec.selection.metric, *_SHOWN]))

    def of_model(variant: str) -> list[float]:
        return [spec.selection.validation(kept.record, variant, name, spec.sources) for name in metrics]

    rows = {"the model": of_model(kept.variant if kept.is_hooks else "")}
    if kept.variant and not kept.is_hooks:
        rows[f"the model, adapted by {kept.variant}"] = of_model(kept.variant)
    rows["a constant prediction"] = [_of_constant(spec, last, name) for name in metrics]
    cells = [[label, *map(_text, metrics, values)] for label, values in rows.items()]
    lines = [_origin(kept), tabulate(cells, ["On validation data", *metrics], disable_numparse=True)]
    lines.append("These are from the training domains. Only a sweep, or advise, can say how it does on a new one.")
    if "calibration" in saved:
        lines.append("The probabilities were then calibrated on the validation data.")
    if "class_weights" in saved:
        lines.append("They follow the classes' real frequencies, while the predicted class stays a balanced choice.")
    if is_refitted:
        lines.append("The model was trained again on all samples, and keeps that calibration.")
    return "\n".join(lines)


def _origin(kept: Kept) -> str:
    spec, last = kept.spec, kept.last
    if spec.fits_once:
        return f"Fitted {spec.algorithm} once."
    model = "the linear model" if last["hparams"].get("linear_encoder") else "the network"
    model += f" with {kept.variant}" * kept.is_hooks
    ending = f"Training ended after {counted(last['step'] + 1, 'step')}"
    if last["step"] + 1 < spec.steps:
        ending += ", since nothing improved any more"
    return f"Kept step {kept.record['step']:,} of {model}, which has the best {spec.selection.metric}. {ending}."


def _of_constant(spec: RunSpec, last: Record, metric: str) -> float:
    values = [last["constant"][split_key(domain, "out")][metric] for domain in spec.sources]
    return over_sources(metric, values, spec.selection.weights)


def _text(metric: str, value: float) -> str:
    if math.isnan(value):
        return "undefined"
    return f"{value:.1%}" if METRICS[metric].IS_FRACTION else f"{value:.3f}"
