"""Figures of accuracy: over steps, against γ, and against the number of draws."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from domainbed_drm.plotting import line_style, panels, plain
from domainbed_drm.results.cells import Cell, row_of
from domainbed_drm.results.experiments import Experiment
from domainbed_drm.results.loading import IN, OUT, RunScores
from domainbed_drm.results.rows import TRANSDUCTIVE_MARK, Row, name_of, rows_of
from domainbed_drm.variants import AUTO, SCOPES, Choice, other_scope, parse_choice

AVERAGE_ACCURACY = "Mean test accuracy (%)"
_MOST_POINTS = 20
# Each gives a run's values by step, for one variant.
_CURVES: dict[str, Callable[[RunScores, int], np.ndarray]] = {
    "Training loss": lambda run, variant: run.details.losses if variant == 0 else np.full(len(run.steps), np.nan),
    "Source validation (%)": lambda run, variant: 100 * run.accuracies[variant, :, :, OUT][:, run.sources].mean(axis=1),
    "Test accuracy (%)": lambda run, variant: 100 * run.accuracies[variant, :, run.test_envs[0], IN],
}


def curves(group: Sequence[Experiment]) -> Figure | None:
    """A column for each held-out domain. No selection rule enters."""
    group = [e for e in group if any(len(run.test_envs) == 1 for run in e.runs.values())]
    if not group:
        return None
    domains = group[0].domains
    figure, axes = panels(len(_CURVES), len(domains), size=(3.8, 2.5), sharex=True, sharey="row")
    lines = [(e, variant) for e in group for variant in dict.fromkeys(["", other_scope(e.predict_variant)])]
    for experiment, variant in lines:
        runs = [run for run in experiment.runs.values() if len(run.test_envs) == 1 and variant in run.variants]
        first = min((run.draw for run in runs), default=0)
        for target, column in enumerate(axes.T):
            own = [run for run in runs if run.test_envs == (target,) and run.draw == first]
            for panel, read in zip(column, _CURVES.values(), strict=True):
                steps, means = _mean_by_step([(run.steps, read(run, run.variants.index(variant))) for run in own])
                style = _style(group.index(experiment), variant) | {"markevery": max(1, len(steps) // 5)}
                panel.plot(steps, means, label=plain(Row(experiment, variant, []).title), **style)
    for column, domain in zip(axes.T, domains, strict=True):
        column[0].set_title(plain(f"{domain} held out"))
        column[-1].set_xlabel("Step")
    for panel, label in zip(axes[:, 0], _CURVES, strict=True):
        panel.set_ylabel(label)
    return figure


def _style(index: int, variant: str) -> dict[str, Any]:
    """An algorithm has one colour and marker. Its line for the other scope is dotted, with hollow markers."""
    return line_style(index) | ({"linestyle": ":", "markerfacecolor": "white"} if variant else {"linestyle": "-"})


def _mean_by_step(runs: Sequence[tuple[np.ndarray, np.ndarray]]) -> tuple[list[int], list[float]]:
    """At the steps where every run has a value: under `--eval selected`, most lack a test accuracy."""
    found: dict[int, list[float]] = defaultdict(list)
    for steps, values in runs:
        for step, value in zip(steps.tolist(), values.tolist(), strict=True):
            found[step] += [value] * math.isfinite(value)
    whole = sorted(step for step, values in found.items() if len(values) == len(runs))
    return whole, [float(np.mean(found[step])) for step in whole]


def against_gamma(rows: Sequence[Row], rule: str) -> Figure | None:
    averages: dict[Experiment, dict[str, Cell]] = defaultdict(dict)
    for row in rows:
        if row.variant and (average := row_of(row.by_domain)[-1]):
            averages[row.experiment][row.variant] = average
    choices = [c for of in averages.values() for name in of if (c := parse_choice(name)) and c.selector != AUTO]
    if not choices:
        return None
    selectors, gammas = list(dict.fromkeys(c.selector for c in choices)), sorted({0, *(c.gamma for c in choices)})
    figure, axes = panels(len(SCOPES), len(averages), size=(3.4, 2.7), sharex=True, sharey=True)
    for column, (experiment, cells) in zip(axes.T, averages.items(), strict=True):
        for panel, scope in zip(column, SCOPES, strict=True):
            for index, selector in enumerate(selectors):
                points = [cells.get(Choice(selector, scope, gamma).name) for gamma in gammas]
                places = np.arange(len(gammas)) + 0.05 * (index - (len(selectors) - 1) / 2)  # so that bars don't hide
                means, errors = _means_and_errors(points)
                panel.errorbar(places, means, errors, label=plain(selector), elinewidth=0.8, **line_style(index))
            mark = f" {TRANSDUCTIVE_MARK}" * (scope == "batch")
            panel.set_title(plain(f"{name_of(experiment)}, by {scope}{mark}"))
        names = {0: "0\nuniform", math.inf: "∞\none head"}
        column[-1].set_xticks(range(len(gammas)), [names.get(gamma, f"{gamma:g}") for gamma in gammas])
        column[-1].set_xlabel("γ (bars: standard error)")
    for panel in axes[:, 0]:
        panel.set_ylabel(AVERAGE_ACCURACY)
    return figure


def against_draws(rows: Sequence[Row], rule: str) -> Figure | None:
    """What the table would have shown after the first n draws."""
    rows = [row for row in rows if row.is_headline and all(row.by_domain)]
    if not rows:
        return None
    figure, axes = panels(1, 1, size=(8.0, 3.6 + 0.1 * len(rows)))
    panel = axes[0, 0]
    experiments = list(dict.fromkeys(row.experiment for row in rows))
    for row in rows:
        total = len(row.experiment.draws)
        counts = sorted(set(np.linspace(1, total, min(total, _MOST_POINTS)).round().astype(int).tolist()))
        means, _ = _means_and_errors([average_after(row, rule, count) for count in counts])
        panel.plot(counts, means, label=plain(row.title), **_style(experiments.index(row.experiment), row.variant))
    panel.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    panel.set(xlabel="Draws of hyperparameters", ylabel=AVERAGE_ACCURACY)
    return figure


def average_after(row: Row, rule: str, n_draws: int) -> Cell | None:
    experiment = row.experiment
    draws = set(experiment.draws[:n_draws])
    fewer = replace(experiment, begun={slot for slot in experiment.begun if slot[2] in draws})
    return next((row_of(r.by_domain)[-1] for r in rows_of(fewer, rule) if r.variant == row.variant), None)


def _means_and_errors(cells: Sequence[Cell | None]) -> tuple[list[float], list[float]]:
    return [cell.mean if cell else math.nan for cell in cells], [(cell and cell.stderr) or 0.0 for cell in cells]
