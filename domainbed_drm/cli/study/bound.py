"""The paper's Proposition 1 and Eq. (3): bounds on the target error, beside that error."""

from typing import NamedTuple

import numpy as np
import torch
from tabulate import tabulate

from domainbed_drm.cli.study.plane import SOURCES, TARGETS, even_grid, train_models
from domainbed_drm.results.figures import plotting
from domainbed_drm.results.figures.plotting import Drawing

WEIGHTS = (0.0, 0.25, 0.5, 0.75, 1.0)  # α of the first source
_PARTS = ("Target error", "Fit term", "Shift term", "Bound")


class Terms(NamedTuple):
    error: float
    fit: float  # how far the hypotheses are from the sources' labels, weighted by the density ratio
    shift: float  # how far the sources' labels are from the target's

    @property
    def bound(self) -> float:
        return self.fit + self.shift


def bound_terms(
    alpha: np.ndarray,
    hypotheses: np.ndarray,
    source_masses: np.ndarray,
    source_labels: np.ndarray,
    target_masses: np.ndarray,
    target_labels: np.ndarray,
) -> Terms:
    """For distributions on a finite set of points. The sources' arrays are (sources, points).

    One hypothesis, as (points,), gives Proposition 1. One for each source gives Eq. (3), whose error is that of
    choosing head k with probability α_k.
    """
    if ((source_masses == 0) & (target_masses > 0)).any():
        raise ValueError("the bounds need every source to have mass wherever the target has")
    ratios = np.divide(target_masses, source_masses, out=np.zeros_like(source_masses), where=source_masses > 0)
    hypotheses = np.broadcast_to(hypotheses, source_labels.shape)
    error = np.abs(hypotheses - target_labels) @ target_masses
    fit = (source_masses * ratios * np.abs(hypotheses - source_labels)).sum(axis=1)
    shift = np.abs(source_labels - target_labels) @ target_masses
    return Terms(*(float(alpha @ term) for term in (error, fit, shift)))


def measure(seed: int) -> dict[tuple[str, str], list[Terms]]:
    """By bound and target, for each of WEIGHTS. By quadrature: sampled, the density ratio's variance is too large."""
    invariant, drm = train_models(seed)
    grid = even_grid(9, 0.05)
    hypotheses = {
        "Proposition 1, invariant classifier": torch.cat([invariant.predict(x) for x in grid.split(8192)]).argmax(-1),
        "Eq. (3), DRM's heads": drm.head_logits(grid).argmax(-1),
    }
    masses = np.stack([source.masses(grid).numpy() for source in SOURCES])
    labels = np.stack([source.label(grid).numpy() for source in SOURCES])
    found = {}
    for name, classes in hypotheses.items():
        for target in TARGETS:
            arrays = classes.numpy(), masses, labels, target.masses(grid).numpy(), target.label(grid).numpy()
            found[name, target.name] = [bound_terms(np.array([weight, 1 - weight]), *arrays) for weight in WEIGHTS]
    return found


def run(seed: int) -> tuple[str, Drawing]:
    found = measure(seed)
    figure, axes = plotting.panels(2, len(TARGETS), size=(4.6, 2.9), sharex=True, sharey=True)
    weight_name = f"α of {SOURCES[0].name}"
    blocks = []
    for panel, ((name, target), terms) in zip(axes.flat, found.items(), strict=True):
        values = np.array([(*term, term.bound) for term in terms])
        table = tabulate(np.column_stack([WEIGHTS, values]), [weight_name, *_PARTS], floatfmt=[".2f"] + [".3f"] * 4)
        blocks.append(f"{name}; target: {target}\n{table}")
        for index, part in enumerate(_PARTS):  # they often coincide, so each is drawn smaller than the last
            panel.plot(
                WEIGHTS, values[:, index], label=part, **plotting.line_style(index) | {"markersize": 11 - 2 * index}
            )
        panel.set_title(f"{name}\nTarget: {target}", fontsize=11)
    for panel in axes[-1]:
        panel.set_xlabel(f"{weight_name} ({SOURCES[1].name} has the rest)")
    for panel in axes[:, 0]:
        panel.set_ylabel("Error rate")
    plotting.add_legend(figure)
    blocks.append(
        "Fit: the sum of α_k E_k[P_T / P_k |h - f_k|]. Shift: the sum of α_k E_T|f_k - f_T|. The bound is their sum.\n"
        "In Eq. (3), h is head k in term k, and the error is that of choosing head k with probability α_k."
    )
    return "\n\n".join(blocks), Drawing("bound", "The target error and its two bounds.", figure)
