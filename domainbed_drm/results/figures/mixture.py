"""The figure of `--table mixture`."""

from collections.abc import Sequence
from itertools import product

import numpy as np

from domainbed_drm.results.mixtures import fitted_mixture, mixture_rows
from domainbed_drm.results.plotting import Plot, heatmap, panels, plain
from domainbed_drm.results.rows import Row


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
