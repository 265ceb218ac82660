"""The paper's Figure 1: an invariant representation fails where the labelling functions differ."""

import math

import torch
from matplotlib.axes import Axes
from tabulate import tabulate
from torch import Tensor

from domainbed_drm.cli.study.plane import (
    SOURCES,
    TARGETS,
    Domain,
    InvariantClassifier,
    LinearDRM,
    even_grid,
    invariant_map,
    train_models,
)
from domainbed_drm.core.variants import Choice
from domainbed_drm.results.figures import plotting
from domainbed_drm.results.figures.plotting import Drawing

DOMAINS = (*SOURCES, *TARGETS)
TEST_SAMPLES, DRAWN_SAMPLES = 20_000, 200
INVARIANT, DRAWN_SELECTOR = "Invariant representation", "l2sm"
_COLOURS = {"red": plotting.RED, "blue": plotting.BLUE, "orange": plotting.ORANGE, "green": plotting.GREEN}


def errors(invariant: InvariantClassifier, drm: LinearDRM) -> dict[str, list[float]]:
    """Each model's error on fresh samples of each domain. DRM's selectors choose by sample."""
    found: dict[str, list[float]] = {}
    for domain in DOMAINS:
        x = domain.sample(TEST_SAMPLES)
        variants = drm.infer(x).variants
        logits = {INVARIANT: invariant.predict(x)}
        logits |= {f"DRM ({name})": variants[Choice(name, "sample").name] for name in drm.selectors.named()}
        for name, values in logits.items():
            found.setdefault(name, []).append((values.argmax(dim=1) != domain.label(x)).float().mean().item())
    return found


def run(seed: int) -> tuple[str, Drawing]:
    invariant, drm = train_models(seed)
    rows = [[name, *(100 * error for error in values)] for name, values in errors(invariant, drm).items()]
    headers = ["Error (%)", *(f"{d.name} ({'source' if d in SOURCES else 'target'})" for d in DOMAINS)]
    note = (
        "After the invariant map, the left and right domains give opposite labels to the same points, so any\n"
        "classifier's errors on the two sum to about 100%. DRM needs a selector that sees where a sample lies."
    )
    return f"{tabulate(rows, headers, floatfmt='.1f')}\n\n{note}", _draw(drm)


def _draw(drm: LinearDRM) -> Drawing:
    figure, axes = plotting.panels(1, 3, size=(4.0, 3.8), sharex=True, sharey=True)
    original, mapped, decided = axes.flat
    grid = even_grid(7, 0.05)
    side = math.isqrt(len(grid))
    classes = drm.infer(grid).variants[Choice(DRAWN_SELECTOR, "sample").name].argmax(dim=1)
    x1, x2, regions = (values.reshape(side, side).numpy() for values in (*grid.T, classes))
    decided.contourf(x1, x2, regions, levels=[0.5, 1.5], colors=["#e4e4e4"])
    decided.contour(x1, x2, regions, levels=[0.5], colors="black", linewidths=1)
    for domain in DOMAINS:
        x, colour = domain.sample(DRAWN_SAMPLES), _COLOURS[domain.name]
        _scatter(mapped, invariant_map(x), domain.label(x), colour if domain in SOURCES else "#777777")
        for panel in (original, decided):
            _scatter(panel, x, domain.label(x), colour)
            _name(panel, domain)
    for marker, label in (("o", "Label 0"), ("x", "Label 1")):
        original.plot([], [], marker, color="black", fillstyle="none", label=label)
    decided.fill([], [], color="#e4e4e4", label="DRM predicts 1")
    titles = ["(a) Four domains", "(b) After the invariant map; targets in grey", f"(c) DRM with {DRAWN_SELECTOR}"]
    for panel, title in zip(axes.flat, titles, strict=True):
        panel.set(title=title, xlabel="$x_1$", xlim=(-7, 7), ylim=(-7, 7), aspect="equal")
    original.set_ylabel("$x_2$")
    plotting.add_legend(figure)
    return Drawing("counterexample", "The counterexample of the paper's Figure 1.", figure)


def _scatter(panel: Axes, x: Tensor, labels: Tensor, colour: str) -> None:
    for label, marker in enumerate("ox"):
        panel.plot(*torch.unbind(x[labels == label], 1), marker, color=colour, fillstyle="none", markersize=3.5)


def _name(panel: Axes, domain: Domain) -> None:
    text = f"{domain.name}, {'source' if domain in SOURCES else 'target'}"
    box = {"facecolor": "white", "edgecolor": "none", "pad": 1}
    panel.text(domain.mean[0], math.copysign(6.4, domain.mean[1]), text, ha="center", va="center", bbox=box)
