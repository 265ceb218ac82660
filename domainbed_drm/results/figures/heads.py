"""Figures of the diagnostics: the paper's Figure 3, and how the heads are weighed. All show the selected models."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import product
from statistics import fmean

import numpy as np

from domainbed_drm.results.figures.plotting import Plot, grouped_bars, heatmap, panels, plain
from domainbed_drm.results.reading.run_scores import IN, OUT
from domainbed_drm.results.selection.mixtures import fitted_mixture, mixture_rows
from domainbed_drm.results.selection.rows import Row, name_of
from domainbed_drm.results.selection.rules import Selected

ENTROPY = "Mean entropy (nats)"


def head_entropy(rows: Sequence[Row], rule: str) -> Plot | None:
    """Figure 3 (a). The last domain is held out, as −90% is in the paper."""
    if not (rows := _with_heads(rows)):
        return None
    figure, axes = panels(1, len(rows), sharey=True)
    heads = _head_names(rows)
    target = max(model.target for row in rows for model in row.models)
    shown = [head for head in range(len(heads)) if head != target]
    for panel, row in zip(axes.flat, rows, strict=True):
        domains = [name + " (held out)" * (index == target) for index, name in enumerate(row.experiment.domains)]
        values = by_domain_and_head(row, row.on(target).values(), "entropy", len(heads))
        grouped_bars(panel, domains, [f"Head of {heads[head]}" for head in shown], values.T[shown])
        panel.set(title=plain(_name(row)), xlabel="Domain of the samples")
    axes[0, 0].set_ylabel(ENTROPY)
    return figure


def source_and_test_entropy(rows: Sequence[Row], rule: str) -> Plot | None:
    """Figure 3 (b), over all choices of the held-out domain."""
    rows = [r for r in rows if not r.variant and all(r.by_domain) and not np.isnan(prediction_entropy(r)).any()]
    if not rows:
        return None
    figure, axes = panels(1, 1, size=(1.25 * len(rows), 3.2))
    figure.has_transductive = any(row.is_transductive for row in rows)
    values = np.array([prediction_entropy(row) for row in rows]).T
    grouped_bars(axes[0, 0], [row.title for row in rows], ["Source domains", "Held-out domain"], values)
    for bars in axes[0, 0].containers:
        axes[0, 0].bar_label(bars, fmt="%.2f", fontsize=9)
    axes[0, 0].set(xlabel="Algorithm", ylabel=ENTROPY)
    return figure


def entropy_matrix(rows: Sequence[Row], rule: str) -> Plot | None:
    """Figure 3 (c), over the selected models that trained on both the row's domain and the column's.

    With held-out domains in it, whose entropy is higher, a domain's own head would look surer than it is.
    """
    if not (rows := _with_heads(rows)):
        return None
    heads = _head_names(rows)
    matrices = [by_domain_and_head(row, row.models, "entropy", len(heads), sources_only=True) for row in rows]
    return _heatmaps(rows, list(map(_name, rows)), matrices, "Domain of the samples", ENTROPY)


def head_choice(rows: Sequence[Row], rule: str) -> Plot | None:
    """Under the selector and scope of the algorithm's own `predict`."""
    if not (rows := _with_heads(rows)):
        return None
    n_heads, targets = len(_head_names(rows)), range(len(rows[0].experiment.domains))
    matrices = [
        np.array([by_domain_and_head(row, row.on(t).values(), "chosen", n_heads)[t] for t in targets]) for row in rows
    ]
    titles = [row.title for row in rows]
    if figure := _heatmaps(rows, titles, matrices, "Held-out domain", "Share of its samples", vmin=0, vmax=1):
        figure.has_transductive = any(row.is_transductive for row in rows)
    return figure


def source_weights(rows: Sequence[Row], rule: str) -> Plot | None:
    """A panel for each algorithm's recommended mixture. Trials can disagree even on a sign, so errors are shown."""
    rows = [row for row in mixture_rows(rows) if row.described.recommended]
    if not rows:
        return None
    domains = rows[0].experiment.domains
    weights = np.full((len(rows), len(domains), len(domains)), np.nan)
    errors = weights.copy()
    labels = [list(domains) for _ in rows]
    for (index, row), target in product(enumerate(rows), range(len(domains))):
        if fitted := fitted_mixture(row, target):
            weights[index, target] = [cell.mean if cell else np.nan for cell in fitted.weights]
            if fitted.r2.n_trials != 1:
                errors[index, target] = [cell.stderr if cell else np.nan for cell in fitted.weights]
            labels[index][target] += f" (R²={fitted.r2.mean:.2f})"
    if np.isnan(weights).all():
        return None
    figure, axes = panels(1, len(rows), size=(max(4.2, 0.9 * len(domains)), max(2.8, 0.55 * len(domains))))
    figure.has_transductive = True
    for panel, row, names, matrix, own_errors in zip(axes.flat, rows, labels, weights, errors, strict=True):
        image = heatmap(panel, names, domains, matrix, vmin=np.nanmin(weights), vmax=np.nanmax(weights))
        for text, error in zip(panel.texts, own_errors.flat, strict=True):
            if not np.isnan(error):
                text.set_text(f"{text.get_text()}\n± {error:.2f}")
        panel.set(title=plain(row.title), xlabel="Source domain")
    axes[0, 0].set_ylabel("Held-out domain")
    figure.colorbar(image, ax=axes, label="Weight")
    return figure


def prediction_entropy(row: Row) -> tuple[float, float]:
    """On the sources, and on the held-out domain."""
    pairs = [
        (fmean(_diagnostic(s, "entropy", domain) for domain in s.run.sources), _diagnostic(s, "entropy", s.target))
        for s in row.models
    ]
    return fmean(source for source, _ in pairs), fmean(test for _, test in pairs)


def by_domain_and_head(
    row: Row, models: Iterable[Selected], what: str, n_heads: int, sources_only: bool = False
) -> np.ndarray:
    """Means, with a head in the column of its own domain, and any further head after those. NaN where there is none."""
    n_domains = len(row.experiment.domains)
    found = defaultdict(list)
    for model in models:
        for head, column in enumerate([*model.run.sources, *range(n_domains, n_heads)]):
            for domain in model.run.sources if sources_only else range(n_domains):
                found[domain, column].append(_diagnostic(model, f"head{head}_{what}", domain))
    means = np.full((n_domains, n_heads), np.nan)
    for place, values in found.items():
        means[place] = fmean(values)
    return means


def _diagnostic(model: Selected, name: str, domain: int) -> float:
    """On data that the model never trained on, and that every `--eval` scores at a selected step."""
    values = model.run.details.diagnostics.get(name)
    return np.nan if values is None else values[model.step, domain, IN if domain in model.run.test_envs else OUT]


def _name(row: Row) -> str:
    """The heads are the same under every selector."""
    return row.new_name or name_of(row.experiment)


def _with_heads(rows: Sequence[Row]) -> list[Row]:
    return [row for row in rows if not row.variant and "head0_entropy" in row.models[0].run.details.diagnostics]


def _head_names(rows: Sequence[Row]) -> list[str]:
    runs = [row.models[0].run for row in rows]
    has_pooled = any(f"head{len(run.sources)}_entropy" in run.details.diagnostics for run in runs)
    return [*runs[0].domains, *["all sources"] * has_pooled]


def _heatmaps(
    rows: Sequence[Row], titles: Sequence[str], matrices: Sequence[np.ndarray], side: str, scale: str, **limits: float
) -> Plot | None:
    values = np.array(matrices)
    if np.isnan(values).all():
        return None
    heads, domains = _head_names(rows), rows[0].experiment.domains
    figure, axes = panels(1, len(rows), size=(max(3.4, 0.75 * len(heads)), max(2.8, 0.5 * len(domains))))
    limits = limits or {"vmin": np.nanmin(values), "vmax": np.nanmax(values)}
    for panel, title, matrix in zip(axes.flat, titles, matrices, strict=True):
        width = len(domains) if np.isnan(matrix[:, len(domains) :]).all() else len(heads)
        image = heatmap(panel, domains, heads[:width], matrix[:, :width], **limits)
        panel.set(title=plain(title), xlabel="Head, by the domain it trained on")
    axes[0, 0].set_ylabel(side)
    figure.colorbar(image, ax=axes, label=scale)
    return figure
