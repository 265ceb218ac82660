"""Rows that are not runs: published figures and theory."""

import tomllib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from domainbed_drm.core.catalogue import CATALOGUE, OfficialMetric
from domainbed_drm.core.errors import InputError
from domainbed_drm.core.metrics import ACCURACY
from domainbed_drm.results.cells import Cell
from domainbed_drm.results.rows import PRINTED_NAMES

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
    train: Sequence[Cell] = ()

    @property
    def title(self) -> str:
        return f"{PRINTED_NAMES.get(self.algorithm, self.algorithm)} ({self.origin.partition(':')[0]})"


def refuse_quoting(quoted: bool, metric: str) -> None:
    if quoted and metric != ACCURACY:
        raise InputError(f"the published figures are accuracies, so none can be quoted beside {metric}")


def domainbed_rows(rule: str, dataset: str, domains: Sequence[str]) -> Iterator[GivenRow]:
    if _is_the_benchmark(dataset, domains):
        for algorithm, text in _published()["domainbed"][rule].get(dataset, {}).items():
            yield GivenRow(algorithm, "quoted: DomainBed 2020", DOMAINBED_NOTE, _cells(text))


def later_rows(rule: str, dataset: str, domains: Sequence[str]) -> Iterator[GivenRow]:
    if rule == "training_domain" and _is_the_benchmark(dataset, domains):
        for method, averages in _published()["later"].items():
            if dataset in averages:
                cells = [*(None for _ in domains), Cell(averages[dataset], None, None)]
                yield GivenRow(method, "quoted: its authors", LATER_NOTE, cells)


def paper_rows(dataset: str, domains: Sequence[str]) -> Iterator[GivenRow]:
    if _is_the_benchmark(dataset, domains):
        for algorithm, row in _published()["paper"].get(dataset, {}).items():
            yield GivenRow(algorithm, "quoted: DRM paper", PAPER_NOTE, _cells(row["test"]), _cells(row["train"]))


def theory_rows(dataset: str, domains: Sequence[str]) -> Iterator[GivenRow]:
    if dataset in ("ColoredMNIST", "ColoredDigits") and _is_the_benchmark(dataset, domains):
        for name, accuracy in _THEORY.items():
            cells = [Cell(accuracy, None, None)] * (len(domains) + 1)
            yield GivenRow(name, "theory", THEORY_NOTE, cells, cells)


def official_metric(dataset: str, domains: Sequence[str]) -> OfficialMetric | None:
    return CATALOGUE[dataset].official if _is_the_benchmark(dataset, domains) else None


def _is_the_benchmark(dataset: str, domains: Sequence[str]) -> bool:
    """A user's own folder may have a benchmark's name."""
    return dataset in CATALOGUE and CATALOGUE[dataset].domains == tuple(domains)


def _published() -> dict[str, dict[str, dict]]:
    return tomllib.loads(Path(__file__).with_name("published.toml").read_text(encoding="utf-8"))


def _cells(text: str) -> list[Cell]:
    pairs = (word.partition("±") for word in text.split())
    return [Cell(float(mean), float(error) if error else None, None) for mean, _, error in pairs]
