"""Rows that are not runs: published figures and theory."""

import tomllib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from domainbed_drm.core.catalogue import CATALOGUE, OfficialMetric
from domainbed_drm.core.errors import InputError
from domainbed_drm.core.metrics import ACCURACY
from domainbed_drm.results.selection.cells import Cell, mean_of_cells
from domainbed_drm.results.selection.experiments import Experiment

DOMAINBED_NOTE = (
    "(quoted): published by DomainBed (Gulrajani and Lopez-Paz, 2020), not run here. Its setting: 20 draws, 3 trials, "
    "5,001 steps, the CNN for MNIST and a fine-tuned ResNet-50 with frozen BatchNorm for the rest."
)
PAPER_NOTE = (
    "(quoted): Table 1 of the DRM paper (Zhang et al., arXiv 2208.08661), not run here. Its setting: the CNN. "
    "It names no selection rule, but its ERM and IRM figures are DomainBed's under the oracle. "
    "Its DRM figures need the batch scope."
)
LATER_NOTE = (
    "(quoted) averages alone: from the authors' repositories (SWAD, Cha et al., 2021; MIRO, Cha et al., 2022; SMA and "
    "EoA, Arpit et al., 2022; DiWA with 60 runs, Ramé et al., 2022), not run here. They use a fine-tuned ResNet-50, "
    "and narrower searches than DomainBed's."
)
THEORY_NOTE = "(theory): not runs. A quarter of the labels are flipped, so a digit's shape alone gives 75%."
_THEORY = {"Random guess": 50.0, "Optimal invariant model": 75.0}


@dataclass(frozen=True)
class GivenRow:
    algorithm: str
    origin: str  # stands as the setting in CSV and JSON
    note: str
    test: Sequence[Cell | None]  # for each domain, then Avg; None where it wasn't published
    train: Sequence[Cell | None] = ()

    @property
    def title(self) -> str:
        return f"{self.algorithm} ({self.origin.partition(':')[0]})"

    def on(self, targets: Sequence[int]) -> "GivenRow":
        """With only these held-out domains, and their average."""

        def narrowed(cells: Sequence[Cell | None]) -> Sequence[Cell | None]:
            if len(targets) >= len(cells) - 1:
                return cells
            own = [cells[target] for target in targets]
            average = mean_of_cells(own)
            return [*own, average and replace(average, n_trials=None)]

        return replace(self, test=narrowed(self.test), train=narrowed(self.train))


def refuse_quoting(quoted: bool, metric: str) -> None:
    if quoted and metric != ACCURACY:
        raise InputError(f"the published figures are accuracies, so none can be quoted beside {metric}")


def benchmark_rows(rule: str, like: Experiment) -> list[GivenRow]:
    """DomainBed's, and the averages of later methods."""
    texts = _published()["domainbed"][rule].get(like.dataset, {})
    rows = [GivenRow(name, "quoted: DomainBed 2020", DOMAINBED_NOTE, _cells(text)) for name, text in texts.items()]
    for method, averages in _published()["later"].items():
        if rule == "training_domain" and like.dataset in averages:
            cells = [*(None for _ in like.domains), Cell(averages[like.dataset], None, None)]
            rows.append(GivenRow(method, "quoted: its authors", LATER_NOTE, cells))
    return _beside(like, rows)


def paper_rows(like: Experiment) -> list[GivenRow]:
    texts = _published()["paper"].get(like.dataset, {})
    rows = [
        GivenRow(name, "quoted: DRM paper", PAPER_NOTE, _cells(own["test"]), _cells(own["train"]))
        for name, own in texts.items()
    ]
    return _beside(like, rows)


def theory_rows(like: Experiment) -> list[GivenRow]:
    if like.dataset not in ("ColoredMNIST", "ColoredDigits"):
        return []
    cells = {name: [Cell(accuracy, None, None)] * (len(like.domains) + 1) for name, accuracy in _THEORY.items()}
    return _beside(like, [GivenRow(name, "theory", THEORY_NOTE, own, own) for name, own in cells.items()])


def official_metric(like: Experiment) -> OfficialMetric | None:
    applies = _is_the_benchmark(like) and like.yardstick.shown.name == ACCURACY and not like.is_partial
    return CATALOGUE[like.dataset].official if applies else None


def _beside(like: Experiment, rows: Sequence[GivenRow]) -> list[GivenRow]:
    """With the experiment's columns."""
    narrowed = [row.on(like.targets) for row in rows] if _is_the_benchmark(like) else []
    return [row for row in narrowed if any(row.test)]


def _is_the_benchmark(like: Experiment) -> bool:
    """A user's own folder may have a benchmark's name."""
    return like.dataset in CATALOGUE and CATALOGUE[like.dataset].domains == like.domains


@cache
def _published() -> dict[str, dict[str, dict]]:
    return tomllib.loads(Path(__file__).with_name("published.toml").read_text(encoding="utf-8"))


def _cells(text: str) -> list[Cell]:
    pairs = (word.partition("±") for word in text.split())
    return [Cell(float(mean), float(error) if error else None, None) for mean, _, error in pairs]
