"""What each algorithm costs: parameters, step time and inference time."""

from collections.abc import Callable, Sequence
from statistics import median

import numpy as np

from domainbed_drm.results.prose.settings import setting_notes
from domainbed_drm.results.reading.details import Details
from domainbed_drm.results.selection.differences import baseline_of, shared_differences
from domainbed_drm.results.selection.experiments import Experiment, Slot, by_dataset
from domainbed_drm.results.selection.request import Request
from domainbed_drm.results.selection.rows import Row, dataset_title, name_of
from domainbed_drm.results.tables.base import Shown, TableSet, setting_text

_NOTES = [
    "Medians over the runs of the first draw that hold out one domain. A ratio is the median over all pairs of runs "
    "with equal draw, trial and held-out domain, and so with equal batch size.",
    "Times are wall-clock times, as the runs recorded them. Compare them only if one kind of machine ran them all.",
    "Inference is predict on 64 samples, for each sample. Parameters include those of trained selectors.",
]


def _step_time(details: Details) -> float | None:
    times = details.step_times[1:] if len(details.step_times) > 1 else details.step_times  # the first step warms up
    return None if np.isnan(times).all() else float(np.nanmedian(times))


# The column in CSV and JSON, where times are in seconds; the heading; how a value is read and shown.
_COSTS: list[tuple[str, str, Callable[[Details], float | None], Callable[[float], str]]] = [
    ("n_parameters", "Parameters", lambda details: details.last.get("n_parameters"), lambda count: f"{count:,.0f}"),
    ("step_time", "Step (ms)", _step_time, lambda seconds: _rounded(1e3 * seconds)),
    ("inference_time", "Inference (ms)", lambda d: d.last.get("inference_time"), lambda s: _rounded(1e3 * s)),
]


def complexity(experiments: Sequence[Experiment], request: Request) -> TableSet:
    costs = [name + suffix for name, *_ in _COSTS for suffix in ("", "_ratio")]
    built = TableSet(request=request, columns=("dataset", "algorithm", "setting", *costs))
    headers = ["Algorithm", *(text for _, heading, *_ in _COSTS for text in (heading, f"× {request.baseline_name}"))]
    for group in by_dataset(experiments):
        shown: list[Shown] = []
        for experiment in group:
            baseline = baseline_of(experiment, group, request.baseline)
            if baseline and baseline.algorithm != experiment.algorithm and shared_differences(experiment, baseline):
                baseline = None  # another backbone or batch size would make the ratios meaningless
            line: dict[str, object] = {"dataset": experiment.dataset, "algorithm": experiment.algorithm}
            shown.append(Shown(Row(experiment, ""), [], name_of(experiment)))
            for name, _, read, show in _COSTS:
                value, ratio = _cost(_by_run(experiment, read), _by_run(baseline, read) if baseline else {})
                line |= {name: value, f"{name}_ratio": ratio}
                shown[-1].entries.append(None if value is None else show(value))
                shown[-1].entries.append(None if ratio is None else f"{ratio:.2f}")
            built.lines.append(line | {"setting": setting_text(experiment)})
        lacking = f"X: not recorded (DomainBed records only step times), or no run of {request.baseline_name} matches."
        notes = _NOTES + [lacking] * any(None in row.entries for row in shown)
        built.notes += notes
        table = built.add_bare_table(f"Dataset: {dataset_title(group)}, cost", headers, shown, ranked=False)
        table.notes = built.caution(group) + notes + setting_notes(group)
    return built


def _by_run(experiment: Experiment, read: Callable[[Details], float | None]) -> dict[Slot, float]:
    values = {slot: read(run.details) for slot, run in experiment.runs.items() if len(run.test_envs) == 1}
    return {slot: value for slot, value in values.items() if isinstance(value, int | float)}


def _cost(ours: dict[Slot, float], baseline: dict[Slot, float]) -> tuple[float | None, float | None]:
    if not ours:
        return None, None
    first = min(draw for _, _, draw in ours)
    ratios = [value / baseline[slot] for slot, value in ours.items() if baseline.get(slot)]
    return median(value for (_, _, draw), value in ours.items() if draw == first), median(ratios) if ratios else None


def _rounded(value: float) -> str:
    return np.format_float_positional(value, precision=3, fractional=False, trim="-")
