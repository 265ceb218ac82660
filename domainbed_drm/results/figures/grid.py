"""The result against each hyperparameter in which an algorithm's rows differ, as those of a `[grid]` do."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from domainbed_drm.core.spec.identity import (
    Setting,
    canonical,
    describe_setting,
    differing_keys,
    hparam_key,
    hparam_name,
)
from domainbed_drm.results.figures.accuracy import MEAN_ACCURACY, means_and_errors, worded
from domainbed_drm.results.figures.plotting import Plot, line_style, panels, plain
from domainbed_drm.results.selection.cells import on_test, on_validation, row_of
from domainbed_drm.results.selection.experiments import CORRECTIONS, Experiment
from domainbed_drm.results.selection.rows import Row

_PANELS = {"Source validation (%)": on_validation, MEAN_ACCURACY: on_test}
# Whether a correction touches a run follows from these, so it doesn't set their values apart.
_BRING_CORRECTIONS = ("backbone", "data_augmentation", "freeze_backbone", "freeze_bn")


@dataclass
class _Line:
    """Rows that differ only in the hyperparameter."""

    setting: Setting
    rows: dict[str, Row] = field(default_factory=dict)  # by its value, as JSON

    @property
    def first(self) -> Row:
        return next(iter(self.rows.values()))


def against_hparams(rows: Sequence[Row]) -> Iterator[tuple[str, Plot]]:
    rows = [row for row in rows if row.is_headline and all(row.by_domain) and not row.described.afterwards]
    names = {name for row in rows for key in row.experiment.setting if (name := hparam_name(key))}
    for name in sorted(names):
        if lines := _lines_along(name, rows):
            yield name, _figure(name, lines, rows)


def _lines_along(name: str, rows: Sequence[Row]) -> list[_Line]:
    key = hparam_key(name)
    left_out = (key, CORRECTIONS) if name in _BRING_CORRECTIONS else (key,)
    lines: dict[object, _Line] = {}
    # A value that was fixed comes before an equal one that a search began with.
    for row in sorted(rows, key=lambda row: key not in row.experiment.setting):
        setting = {other: value for other, value in row.experiment.setting.items() if other not in left_out}
        identity = row.experiment.algorithm, row.variant, json.dumps(setting, sort_keys=True)
        if value := _value_of(name, row.experiment):
            lines.setdefault(identity, _Line(setting)).rows.setdefault(value, row)
    return [line for line in lines.values() if len(line.rows) > 1]


def _value_of(name: str, experiment: Experiment) -> str:
    """As JSON, and empty if its runs have none, or several. A setting leaves out a value that is the default."""
    used = {json.dumps(canonical(run.hparams.get(name))) for run in experiment.runs.values()}
    if len(used) > 1:
        return ""
    if hparam_key(name) in experiment.setting:
        return json.dumps(experiment.setting[hparam_key(name)])
    return used.pop() if name in experiment.hparam_names else ""


def _figure(name: str, lines: Sequence[_Line], rows: Sequence[Row]) -> Plot:
    """A row that is on no line, such as that of an algorithm without the hyperparameter, is drawn as a level."""
    on_lines = [row for line in lines for row in line.rows.values()]
    levels = [row for row in rows if not any(row is other for other in on_lines)]
    values = sorted({value for line in lines for value in line.rows}, key=_in_order)
    figure, axes = panels(1, len(_PANELS), size=(4.8, 3.2 + 0.1 * (len(lines) + len(levels))))
    figure.has_transductive = any(row.is_transductive for row in rows)
    for panel, (label, measure) in zip(axes[0], _PANELS.items(), strict=True):
        places = dict(zip(values, _lay_out(panel, list(map(json.loads, values))), strict=True))
        are_numbers = all(_is_number(json.loads(value)) for value in values)
        for index, (line, title) in enumerate(zip(lines, _titles(lines), strict=True)):
            own = [value for value in values if value in line.rows]
            means, errors = means_and_errors([row_of(line.rows[value].by_domain, measure)[-1] for value in own])
            style, x = line_style(index), np.array([places[value] for value in own], dtype=float)
            if not are_numbers:  # nothing lies between two names
                style["linestyle"] = "none"
                x += 0.4 * ((index + 0.5) / len(lines) - 0.5)
            panel.errorbar(x, means, errors, label=plain(title, 60), elinewidth=0.8, capsize=2, **style)
        for index, row in enumerate(levels, len(lines)):
            (mean,), (error,) = means_and_errors([row_of(row.by_domain, measure)[-1]])
            if np.isfinite(mean):
                style = line_style(index) | {"marker": "", "linewidth": 1.0}
                panel.axhline(mean, label=plain(row.title, 60), **style)
                panel.axhspan(mean - error, mean + error, color=style["color"], alpha=0.12, linewidth=0)
        scale = "" if panel.get_xscale() == "linear" else " (log axis)"
        panel.set(xlabel=plain(name + scale), ylabel=worded(label, rows))
    return figure


def _titles(lines: Sequence[_Line]) -> Iterator[str]:
    """As the tables name the rows, with the settings in which an algorithm's lines differ."""
    siblings = defaultdict(list)
    for line in lines:
        siblings[line.first.experiment.algorithm].append(line.setting)
    for line in lines:
        experiment = line.first.experiment
        keys = differing_keys(siblings[experiment.algorithm])
        unset = {key: _value_of(hparam_name(key) or "", experiment) for key in keys if key not in line.setting}
        label = describe_setting(line.setting | {key: json.loads(own) for key, own in unset.items() if own}, keys)
        yield Row(replace(experiment, label=label, new_names={}), line.first.variant).title


def _lay_out(panel: Axes, values: Sequence[Any]) -> Sequence[float]:
    """Gives the axis a tick for each value, and returns their places."""
    if all(map(_is_number, values)):
        places, names = values, [f"{value:g}" for value in values]
        positive = [value for value in values if value > 0]
        if values[0] >= 0 and len(positive) > 1 and _suits_log(positive, with_zero=values[0] == 0):
            if values[0] > 0:
                panel.set_xscale("log")
            else:
                panel.set_xscale("symlog", linthresh=positive[0])
    else:
        places = range(len(values))
        names = [plain(value if isinstance(value, str) else json.dumps(value), 24) or '""' for value in values]
        panel.set_xlim(-0.5, len(values) - 0.5)
    is_crowded = len(names) * max(map(len, names)) > 40
    slant: dict[str, Any] = {"rotation": 30, "ha": "right", "rotation_mode": "anchor"} if is_crowded else {}
    panel.set_xticks(places, names, **slant)
    panel.set_xticks([], minor=True)
    return places


def _suits_log(positive: Sequence[float], with_zero: bool) -> bool:
    """Whether the two nearest values would be clearly further apart on a log axis, where 0 takes a decade."""
    linear, logs = np.array([0] * with_zero + [*positive], dtype=float), np.log10(np.array(positive, dtype=float))
    logs = np.array([logs[0] - 1] * with_zero + [*logs])
    return bool(np.diff(logs).min() / np.ptp(logs) > 1.3 * np.diff(linear).min() / np.ptp(linear))


def _is_number(value: object) -> bool:
    return type(value) in (int, float)


def _in_order(text: str) -> tuple[bool, Any]:
    """Numbers by size, and then the rest."""
    value = json.loads(text)
    return (False, value) if _is_number(value) else (True, text)
