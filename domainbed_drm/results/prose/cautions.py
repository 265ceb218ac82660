"""What keeps a table's numbers from meaning what they seem to. Every format says it, and so does Python."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from statistics import fmean, stdev

from domainbed_drm.core.errors import abridged, counted
from domainbed_drm.results.prose.gaps import skipped_tests
from domainbed_drm.results.prose.notes import Note
from domainbed_drm.results.selection.experiments import Experiment
from domainbed_drm.results.selection.rows import Row, name_of
from domainbed_drm.results.selection.rules import Selected

ORACLE_NOTE = "The oracle selects with labels of the held-out domain, so it is not a domain-generalization result."
DIVERGED_NOTE = "A run whose loss diverged was selected."
_FOR_UNEVEN_CLASSES = "auroc"


def cautions(experiments: Sequence[Experiment], rows: Sequence[Row] = (), rule: str = "") -> list[str]:
    """Of one dataset, and of the models that the rule has selected for these rows."""
    return _copies(experiments) + no_better_than_a_constant(rows, rule) + _caveats(rows, rule)


def _copies(experiments: Sequence[Experiment]) -> list[str]:
    leaking = [experiment for experiment in experiments if experiment.copies]
    if not leaking:
        return []
    whose = f" for {abridged(list(map(name_of, leaking)))}" * (len(leaking) < len(experiments))
    count = max(experiment.copies for experiment in leaking)
    harm = (
        'so training saw held-out samples and the scores are too good. The dataset option duplicates = "drop" removes '
        "them."
    )
    dataset = leaking[0].dataset
    text = f"Copies kept: {dataset} has {counted(count, 'sample')} in more than one domain{whose}, {harm}"
    return [Note.of(text, f"Copies kept: {{}} have samples in more than one domain, {harm}", dataset)]


def _caveats(rows: Sequence[Row], rule: str) -> list[str]:
    notes: list[str] = []
    for row in rows:
        for caveat, count in Counter(model.caveat for model in row.models if model.caveat).items():
            start, dataset = f"{row.name} {str(caveat).rstrip('.')}: on", row.experiment.dataset
            text = f"{start} {dataset}, in {count} of {counted(len(row.models), 'selected model')} under {rule}."
            kind = f"{start} {{}}, in that many selected models under {rule}."
            notes.append(Note.of(text, kind, f"{dataset} ({count} of {len(row.models)})"))
    return notes


def _place(model: Selected) -> object:
    return model.run.test_envs, model.target, model.run.trial


def no_better_than_a_constant(rows: Sequence[Row], rule: str) -> list[str]:
    rows = [row for row in rows if row.models]
    # A run that recorded none has the splits of one that did.
    constants = {_place(model): score for row in rows for model in row.models if (score := model.constant) is not None}
    if not constants or any(_may_beat(row, constants) for row in rows):
        return []
    dataset, yardstick = rows[0].experiment.dataset, rows[0].experiment.yardstick
    average = f"{100 * fmean(constants.values()):.{yardstick.decimals}f}"
    verdict = f"beats a constant prediction under {rule}: always giving the sources' class frequencies has"
    text = f"No row on {dataset} {verdict} an average {yardstick.shown.name} of {average}."
    kind, hint = f"No row on {{}} {verdict} that average {yardstick.shown.name}.", ""
    flags = f"--metric {_FOR_UNEVEN_CLASSES}"
    can_reselect = not any(r.experiment.cut_short or any(skipped_tests(m.run) for m in r.models) for r in rows)
    if can_reselect:
        flags += f" --select_by {_FOR_UNEVEN_CLASSES}"
    if {yardstick.shown.name, *[yardstick.select_by.name] * can_reselect} != {_FOR_UNEVEN_CLASSES}:
        hint = f" Where a class is rare, {flags} shows better what was learnt."
    return [Note.of(text + hint, kind + hint, f"{dataset} ({average})")]


def _may_beat(row: Row, constants: Mapping[object, float]) -> bool:
    """By more than its standard error, and by a point or, if that is less, a tenth of what there is to gain."""
    metric = row.experiment.yardstick.shown
    sign = 1 if metric.higher_is_better else -1
    by_trial: dict[int, list[float]] = {}
    scores = []
    for model in row.models:
        constant = constants.get(_place(model)) if model.constant is None else model.constant
        if constant is not None:
            by_trial.setdefault(model.run.trial, []).append(sign * (model.test - constant))
            scores.append(constant)
    if not scores:
        return True
    gains = list(map(fmean, by_trial.values()))
    room = 1 - fmean(scores) if metric.higher_is_better else abs(fmean(scores))
    point = 0.01 if metric.is_fraction else 0.0001  # tables multiply every value by 100
    noise = stdev(gains) / math.sqrt(len(gains)) if len(gains) > 1 else 0
    return fmean(gains) > max(noise, min(point, room / 10))
