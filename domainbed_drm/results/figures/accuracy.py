"""Figures of accuracy: over steps, against γ, and against the number of draws."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from domainbed_drm.core.variants import SCOPES, Choice, Family
from domainbed_drm.results.figures.plotting import Plot, line_style, panels, plain
from domainbed_drm.results.reading.run_scores import IN, OUT, RunScores
from domainbed_drm.results.selection.cells import Cell, row_of
from domainbed_drm.results.selection.experiments import Experiment
from domainbed_drm.results.selection.rows import TRANSDUCTIVE_MARK, Row, name_of, rows_of

MEAN_ACCURACY = "Mean test accuracy (%)"
_MOST_POINTS = 20
_DASHES = ("-", ":", "--", "-.", (0, (5, 1, 1, 1, 1, 1)), (0, (1, 3)))
# Each gives a run's values by step, for one variant.
_CURVES: dict[str, Callable[[RunScores, int], np.ndarray]] = {
    "Training loss": lambda run, variant: run.details.losses if variant == 0 else np.full(len(run.steps), np.nan),
    "Source validation (%)": lambda run, variant: 100 * run.on_sources(variant, OUT),
    "Test accuracy (%)": lambda run, variant: 100 * run.scores[variant, :, run.test_envs[0], IN],
}


def curves(group: Sequence[Experiment]) -> Plot | None:
    """A column for each held-out domain. No selection rule enters."""
    group = [e for e in group if any(len(run.test_envs) == 1 for run in e.runs.values())]
    if not group:
        return None
    domains = group[0].target_names
    figure, axes = panels(len(_CURVES), len(domains), size=(3.8, 2.5), sharex=True, sharey="row")
    rows = [Row(experiment, variant) for experiment in group for variant in experiment.variants]
    rows = [row for row in rows if row.is_headline and not row.described.afterwards]
    figure.has_transductive = any(row.is_transductive for row in rows)
    for row in rows:
        experiment, variant = row.experiment, row.variant
        runs = [run for run in experiment.runs.values() if len(run.test_envs) == 1 and variant in run.variants]
        first = min((run.draw for run in runs), default=0)
        for target, column in zip(experiment.targets, axes.T, strict=True):
            own = [run for run in runs if run.test_envs == (target,) and run.draw == first]
            for panel, read in zip(column, _CURVES.values(), strict=True):
                steps, means, errors = _by_step([(run.steps, read(run, run.variants.index(variant))) for run in own])
                style = _style(row, rows) | {"markevery": max(1, len(steps) // 5)}
                _plot_with_band(panel, steps, means, errors, label=plain(row.title), **style)
    for column, domain in zip(axes.T, domains, strict=True):
        column[0].set_title(plain(f"{domain} held out"))
        column[-1].set_xlabel("Step")
    for panel, label in zip(axes[:, 0], _CURVES, strict=True):
        panel.set_ylabel(worded(label, rows))
    return figure


def worded(label: str, rows: Sequence[Row]) -> str:
    """For the metric that the rows show."""
    metric = rows[0].experiment.yardstick.shown
    return plain(label.replace("accuracy", metric.name).replace(" (%)", " (%)" * metric.is_fraction))


def _style(row: Row, rows: Sequence[Row]) -> dict[str, Any]:
    """An algorithm has one colour and marker. Its further variants differ in their dashes, and have hollow markers."""
    experiments = list(dict.fromkeys(other.experiment for other in rows))
    position = [other.variant for other in rows if other.experiment is row.experiment].index(row.variant)
    style = line_style(experiments.index(row.experiment)) | {"linestyle": _DASHES[position % len(_DASHES)]}
    return style | {"markerfacecolor": "white"} if row.variant else style


def _plot_with_band(
    panel: Axes, x: Sequence[int], means: Sequence[float], errors: Sequence[float], **style: Any
) -> None:
    panel.plot(x, means, **style)
    if any(errors):
        low, high = np.subtract(means, errors), np.add(means, errors)
        width = 6 if len(x) == 1 else 0  # around one point, only its edge can show
        panel.fill_between(x, low, high, color=style["color"], alpha=0.15, linewidth=width)


def _by_step(runs: Sequence[tuple[np.ndarray, np.ndarray]]) -> tuple[list[int], list[float], list[float]]:
    """The steps, and the means and standard errors there, as the tables compute them.

    Only at the steps where every run has a value: under `--eval selected`, most lack a test accuracy.
    """
    found: dict[int, list[float]] = defaultdict(list)
    for steps, values in runs:
        for step, value in zip(steps.tolist(), values.tolist(), strict=True):
            found[step] += [value / 100] * math.isfinite(value)
    whole = sorted(step for step, values in found.items() if len(values) == len(runs))
    return whole, *means_and_errors([Cell.of(found[step], diverged=False) for step in whole])


def against_gamma(rows: Sequence[Row], rule: str) -> Plot | None:
    weighed: dict[Experiment, dict[Choice, Cell]] = defaultdict(dict)
    uniform: dict[Experiment, Cell] = {}
    for row in rows:
        variant, average = row.described, row_of(row.by_domain)[-1]
        if average and variant.family == Family.SELECTOR:
            settings = variant.settings
            weighed[row.experiment][Choice(settings["selector"], settings["scope"], float(settings["gamma"]))] = average
        elif average and variant.family == Family.ENSEMBLE:
            uniform[row.experiment] = average
    if not weighed:
        return None
    choices = list(chain.from_iterable(weighed.values()))
    selectors = list(dict.fromkeys(choice.selector for choice in choices))
    gammas = sorted({choice.gamma for choice in choices})
    figure, axes = panels(len(SCOPES), len(weighed), size=(3.4, 2.7), sharex=True, sharey=True)
    figure.has_transductive = True
    for column, (experiment, cells) in zip(axes.T, weighed.items(), strict=True):
        for panel, scope in zip(column, SCOPES, strict=True):
            for index, selector in enumerate(selectors):
                points = [uniform.get(experiment), *(cells.get(Choice(selector, scope, gamma)) for gamma in gammas)]
                places = np.arange(len(points)) + 0.05 * (index - (len(selectors) - 1) / 2)  # so that bars don't hide
                means, errors = means_and_errors(points)
                panel.errorbar(places, means, errors, label=plain(selector), elinewidth=0.8, **line_style(index))
            mark = f" {TRANSDUCTIVE_MARK}" if scope == "batch" else ""
            panel.set_title(plain(f"{name_of(experiment)}, by {scope}{mark}"))
        names = ["0\nuniform", *("∞\none head" if gamma == math.inf else f"{gamma:g}" for gamma in gammas)]
        column[-1].set_xticks(range(len(names)), names)
        column[-1].set_xlabel("γ (bars: standard error)")
    for panel in axes[:, 0]:
        panel.set_ylabel(worded(MEAN_ACCURACY, rows))
    return figure


def against_draws(rows: Sequence[Row], rule: str) -> Plot | None:
    """What the table would have shown after the first n draws."""
    rows = [row for row in rows if row.is_headline and all(row.by_domain) and not row.described.afterwards]
    # Under halving, a shorter search would have kept other draws.
    if not rows or any(row.variant in row.experiment.cut_short for row in rows):
        return None
    figure, axes = panels(1, 1, size=(8.0, 3.6 + 0.1 * len(rows)))
    panel = axes[0, 0]
    figure.has_transductive = any(row.is_transductive for row in rows)
    for row in rows:
        total = len(row.experiment.draws)
        counts = sorted(set(np.linspace(1, total, min(total, _MOST_POINTS)).round().astype(int).tolist()))
        means, errors = means_and_errors([_average_after(row, rule, count) for count in counts])
        _plot_with_band(panel, counts, means, errors, label=plain(row.title), **_style(row, rows))
    panel.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    panel.set(xlabel="Draws of hyperparameters (bands: standard error)", ylabel=worded(MEAN_ACCURACY, rows))
    return figure


def _average_after(row: Row, rule: str, n_draws: int) -> Cell | None:
    experiment = row.experiment
    draws = set(experiment.draws[:n_draws])
    fewer = replace(experiment, runs={slot: run for slot, run in experiment.runs.items() if slot[2] in draws})
    return next((row_of(r.by_domain)[-1] for r in rows_of(fewer, rule) if r.variant == row.variant), None)


def means_and_errors(cells: Sequence[Cell | None]) -> tuple[list[float], list[float]]:
    return [cell.mean if cell else math.nan for cell in cells], [(cell and cell.stderr) or 0.0 for cell in cells]
