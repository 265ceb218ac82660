"""Where the fitted mixture works and where it fails, on ColoredMNIST's structure without its images."""

import textwrap
from collections import defaultdict
from itertools import product
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
import torch
from tabulate import tabulate

from domainbed_drm.algorithms.base import evaluating
from domainbed_drm.algorithms.drm.residual import DRM_Residual
from domainbed_drm.algorithms.erm import ERM
from domainbed_drm.datasets.base import Batch
from domainbed_drm.results.figures import plotting
from domainbed_drm.results.figures.plotting import Drawing

TRIALS, STEPS, BATCH_SIZE = 3, 300, 128
VALIDATION_SAMPLES, TEST_SAMPLES = 4000, 10_000
SOURCE_AGREEMENT = 0.8  # the mean of the two sources'
_COLUMNS = ("ERM", "pooled head", "mix", "mix-full", "R2")


class Case(NamedTuple):
    gap: float = 0.2  # between the sources' colour agreements
    agreement: float = 0.1  # the target's
    unlabelled: int = 4096
    class_share: float = 0.5  # of class 1 in the target
    shape_agreement: float = 0.75  # what the shape alone gives in the target, as it does in the sources


# A title, the axis, and its cases. All else is as in Case.
SWEEPS = [
    ("How much the sources differ", "gap", [Case(gap=gap) for gap in (0, 0.02, 0.05, 0.1, 0.2)]),
    ("How far out the target lies", "agreement", [Case(agreement=share) for share in (0.8, 0.7, 0.5, 0.3, 0.1, 0.0)]),
    ("How many unlabelled samples", "unlabelled", [Case(unlabelled=4**power) for power in range(1, 7)]),
    (
        "Class frequencies shift, and nothing else",
        "class_share",
        [Case(agreement=SOURCE_AGREEMENT, class_share=share) for share in (0.5, 0.6, 0.7, 0.8, 0.9, 1.0)],
    ),
    (
        "Class frequencies shift, and the colour too",
        "class_share",
        [Case(class_share=share) for share in (0.5, 0.6, 0.7, 0.8, 0.9, 1.0)],
    ),
    (
        "The shape's rule shifts, not the colour's",
        "shape_agreement",
        [Case(agreement=SOURCE_AGREEMENT, shape_agreement=share) for share in (0.75, 0.65, 0.55, 0.45, 0.35, 0.25)],
    ),
]
_NOTE = (
    f"Test accuracy (%) and R2, as means of {TRIALS} trials. The colour agreement is how often the colour gives the "
    f"label; the two sources' mean is {SOURCE_AGREEMENT}. Where a table doesn't say otherwise, the sources are "
    f"{Case().gap} apart, the target's agreement is {Case().agreement}, its classes are equally frequent, and the fit "
    f"sees {Case().unlabelled:,} samples apart from the scored ones."
)
_AXES = {
    "gap": "Gap between the sources' colour agreements",
    "agreement": "The target's colour agreement",
    "unlabelled": "Unlabelled samples",
    "class_share": "The target's share of class 1",
    "shape_agreement": "The target's shape agreement",
}


def sample(count: int, agreement: float, class_share: float = 0.5, shape_agreement: float = 0.75) -> Batch:
    """Two features, a shape and a colour. The sign of each agrees with the label as often as is asked."""
    y = (torch.rand(count) < class_share).long()
    sign = 2.0 * y - 1
    shape = NormalDist().inv_cdf(shape_agreement) * sign + torch.randn(count)
    colour = torch.where(torch.rand(count) < agreement, sign, -sign) + 0.1 * torch.randn(count)
    return torch.stack([shape, colour], dim=1), y


def train_models(gap: float) -> tuple[ERM, DRM_Residual]:
    agreements = (SOURCE_AGREEMENT + gap / 2, SOURCE_AGREEMENT - gap / 2)
    hparams = {"backbone": "mlp", "lr": 1e-3}
    erm, drm = ERM((2,), 2, 2, hparams), DRM_Residual((2,), 2, 2, hparams)
    for _ in range(STEPS):
        minibatches = [sample(BATCH_SIZE, agreement) for agreement in agreements]
        erm.update(minibatches)
        drm.update(minibatches)
    with evaluating(drm):
        validation = [sample(VALIDATION_SAMPLES, agreement)[0] for agreement in agreements]
        drm.observe_validation([[drm.head_logits(x).transpose(0, 1)] for x in validation])
    return erm.eval(), drm.eval()


@torch.no_grad()
def measure_case(case: Case, erm: ERM, drm: DRM_Residual) -> list[float]:
    """The accuracies and R², in the order of the columns. The fit sees other samples than those that are scored."""
    x, y = sample(TEST_SAMPLES, case.agreement, case.class_share, case.shape_agreement)
    unlabelled, _ = sample(case.unlabelled, case.agreement, case.class_share, case.shape_agreement)
    rule = drm.infer_split([drm.head_logits(unlabelled).transpose(0, 1)], None)
    heads = drm.head_logits(x)
    mixed = rule.variants(heads.transpose(0, 1))
    logits = [erm.predict(x), heads.mean(dim=0), mixed["mix"], mixed["mix-full"]]
    return [*(100 * (own.argmax(dim=1) == y).float().mean().item() for own in logits), rule.diagnostics["mix_r2"]]


def measure(seed: int) -> dict[Case, np.ndarray]:
    """Each case's columns, as the mean over trials."""
    torch.manual_seed(seed)
    cases = dict.fromkeys(case for _, _, own in SWEEPS for case in own)
    found: dict[Case, list[list[float]]] = defaultdict(list)
    for _, gap in product(range(TRIALS), dict.fromkeys(case.gap for case in cases)):
        models = train_models(gap)
        for case in cases:
            if case.gap == gap:
                found[case].append(measure_case(case, *models))
    return {case: np.mean(trials, axis=0) for case, trials in found.items()}


def run(seed: int) -> tuple[str, Drawing]:
    found = measure(seed)
    figure, axes = plotting.panels(2, len(SWEEPS), size=(3.3, 2.5), sharey="row")
    blocks = []
    for (above, below), (title, axis, cases) in zip(axes.T, SWEEPS, strict=True):
        places, values = [getattr(case, axis) for case in cases], np.array([found[case] for case in cases])
        rows = [[f"{place:g}", *row] for place, row in zip(places, values, strict=True)]
        blocks.append(f"{title}\n" + tabulate(rows, [_AXES[axis], *_COLUMNS], floatfmt=["g", *[".1f"] * 4, ".2f"]))
        for index, name in enumerate(_COLUMNS[:-1]):
            above.plot(places, values[:, index], label=name, **plotting.line_style(index))
        below.plot(places, values[:, -1], "o-", color="black", markersize=4)
        above.set_title(title, fontsize=10)
        below.set(xlabel=plotting.plain(_AXES[axis], 30), ylim=(-0.03, 1.03))
        for panel in (above, below):
            panel.set_xscale("log" if axis == "unlabelled" else "linear")
    axes[0, 0].set_ylabel("Test accuracy (%)")
    axes[1, 0].set_ylabel("R²")
    plotting.add_legend(figure)
    blocks.append(textwrap.fill(_NOTE, 110))
    return "\n\n".join(blocks), Drawing("mixture", "Where the fitted mixture works, and where it fails.", figure)
