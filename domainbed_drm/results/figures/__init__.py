"""The figures of `--figures`, from records alone."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from domainbed_drm.core.errors import counted, log, note
from domainbed_drm.core.store.files import make_folder
from domainbed_drm.results.figures import accuracy, grid, heads
from domainbed_drm.results.figures.plotting import Drawing, add_legend, save_figure, set_title
from domainbed_drm.results.selection.experiments import Experiment, by_dataset
from domainbed_drm.results.selection.rows import TRANSDUCTIVE_MARK, all_rows, dataset_title
from domainbed_drm.results.selection.rules import HEADINGS

# Each takes a dataset's rows under one rule, and gives None where their records have nothing to show.
_BY_RULE = [
    ("fig3a_head_entropy", "Entropy of each head on each domain", heads.head_entropy),
    ("fig3b_entropy", "Entropy of the predictions on source and held-out domains", heads.source_and_test_entropy),
    ("fig3c_entropy_matrix", "Mean entropy on each source domain under each head", heads.entropy_matrix),
    ("head_choice", "Which head each held-out domain chooses", heads.head_choice),
    ("mixture", "Which sources explain each held-out domain", heads.source_weights),
    ("gamma", "Test accuracy against γ", accuracy.against_gamma),
    ("draws", "Selected test accuracy against the number of draws", accuracy.against_draws),
]


def draw_figures(experiments: Sequence[Experiment], rules: Sequence[str]) -> Iterator[Drawing]:
    stems: set[str] = set()
    for group in by_dataset(experiments):
        dataset = group[0].dataset
        stem = _unused_stem(dataset, stems)
        title = "Loss and accuracy over steps: first draw, mean of trials ± standard error"
        found = [(f"{stem}_curves", [title], accuracy.curves(group))]
        for rule in rules:
            rows = [row for row in all_rows(group, rule) if any(row.by_domain)]
            selection = f"Selection: {HEADINGS[rule]}" + ", which uses held-out labels" * (rule == "oracle")
            selection += f", by {group[0].yardstick.select_by.name}" * (not group[0].yardstick.is_usual)
            found += [(f"{stem}_{name}_{rule}", [title, selection], draw(rows, rule)) for name, title, draw in _BY_RULE]
            hparams: set[str] = set()
            for hparam, drawn in grid.against_hparams(rows):
                name = f"{stem}_grid_{_unused_stem(hparam, hparams)}_{rule}"
                found.append(
                    (name, ["Mean accuracy ± standard error by a grid's value", f"Grid: {hparam}", selection], drawn)
                )
        for name, (title, *more), figure in found:
            if figure is None:
                continue
            title = title.replace("accuracy", group[0].yardstick.shown.name)
            if figure.has_transductive:
                more.append(f"{TRANSDUCTIVE_MARK} transductive")
            lines = [f"{dataset_title(group)}: {title}", *["; ".join(more)] * bool(more)]
            set_title(figure, *lines)
            add_legend(figure)
            yield Drawing(name, ". ".join(lines) + ".", figure)
        if not any(figure for *_, figure in found):
            log.warning("there are no figures of %s: they need finished runs that hold out one domain", dataset)


def _unused_stem(name: str, taken: set[str]) -> str:
    stem = re.sub(r"[^\w+-]+", "_", name).strip("_-")[:50] or "dataset"
    while stem.casefold() in taken:
        stem += "_"
    taken.add(stem.casefold())
    return stem


def save_figures(drawings: Sequence[Drawing], folder: Path) -> None:
    make_folder(folder, "--figures folder")
    for drawing in drawings:
        save_figure(drawing, folder)
    note("wrote %s to %s, as PNG and PDF", counted(len(drawings), "figure"), folder)
