"""What all figures share: a style that suits colour-blind readers, users' text kept as text, and the files."""

import io
import textwrap
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.text import Text

from domainbed_drm.core.store.files import atomic_writer
from domainbed_drm.results.figures.fonts import family_of, fonts_for
from domainbed_drm.results.rendering.escaping import one_line

# Okabe and Ito's palette. Lines also differ in marker and dash, so that no figure rests on colour alone.
BLUE, ORANGE, GREEN, RED = "#0072B2", "#E69F00", "#009E73", "#D55E00"
COLOURS = (BLUE, ORANGE, GREEN, RED, "#CC79A7", "#56B4E9", "#000000", "#999999")
_MARKERS = "osD^vPX<>*h"
_DASHES = ("-", "--", "-.")
_HATCHES = ("", "//", "..", "xx", "\\\\")


class Plot(Figure):
    has_transductive = False  # whether a label bears the mark, which the title then explains


@dataclass
class Drawing:
    name: str  # of its files
    caption: str
    figure: Figure
    _images: dict[str, bytes] = field(default_factory=dict)

    def image(self, format: str) -> bytes:
        if format not in self._images:
            buffer = io.BytesIO()
            for text in self.figure.findobj(Text):
                if not text.get_text().isascii() and len(files := fonts_for(text.get_text())) > 1:
                    text.set_fontfamily(list(map(family_of, files)))
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Glyph .* missing from")  # fonts_for has said so, once
                undated = {"CreationDate": None} if format == "pdf" else None
                self.figure.savefig(buffer, format=format, dpi=130, metadata=undated, bbox_inches="tight")
            self._images[format] = buffer.getvalue()
        return self._images[format]


def save_figure(drawing: Drawing, folder: Path) -> None:
    for format in ("png", "pdf"):
        with atomic_writer(folder / f"{drawing.name}.{format}", durable=False) as file:
            file.write(drawing.image(format))


def plain(text: str, width: int = 40) -> str:
    """Wrapped, with no mathematics, and with no leading underscore, which would hide a legend's entry."""
    printable = one_line(text).encode(errors="backslashreplace").decode()
    return " " * text.startswith("_") + textwrap.fill(printable, width, break_on_hyphens=False).replace("$", r"\$")


def panels(rows: int, columns: int, size: tuple[float, float] = (3.8, 3.0), **sharing: Any) -> tuple[Plot, Any]:
    """A figure, and its axes by row and column. `size` is a panel's, in inches."""
    figure = Plot(figsize=(max(6.5, columns * size[0] + 0.6), rows * size[1] + 1.0), layout="constrained")
    axes = figure.subplots(rows, columns, squeeze=False, **sharing)
    for panel in axes.flat:
        panel.spines[["top", "right"]].set_visible(False)
    return figure, axes


def set_title(figure: Figure, *lines: str) -> None:
    width = int(11 * figure.get_figwidth())
    figure.suptitle("\n".join(plain(line, width) for line in lines), fontsize=11)


def line_style(index: int) -> dict[str, Any]:
    colour, marker, dash = (options[index % len(options)] for options in (COLOURS, _MARKERS, _DASHES))
    return {"color": colour, "marker": marker, "linestyle": dash, "markersize": 4, "linewidth": 1.4}


def add_legend(figure: Figure) -> None:
    """One for all panels, below them."""
    entries: dict[str, Any] = {}
    for panel in figure.axes:
        handles, labels = panel.get_legend_handles_labels()
        entries |= dict(zip(labels, handles, strict=True))
    if entries:
        longest = max(len(line) for label in entries for line in label.splitlines() or [""])
        columns = max(1, min(len(entries), int(figure.get_figwidth() / (0.7 + 0.08 * longest))))
        figure.legend(list(entries.values()), list(entries), loc="outside lower center", ncols=columns, frameon=False)


def grouped_bars(panel: Axes, groups: Sequence[str], series: Sequence[str], values: np.ndarray) -> None:
    """`values` is (series, groups)."""
    width = 0.8 / len(series)
    for index, (name, heights) in enumerate(zip(series, values, strict=True)):
        places = np.arange(len(groups)) + (index - (len(series) - 1) / 2) * width
        look = {"color": COLOURS[index % len(COLOURS)], "hatch": _HATCHES[index % len(_HATCHES)], "edgecolor": "white"}
        panel.bar(places, heights, width, label=plain(name), **look)  # type: ignore[arg-type]
    panel.set_xticks(range(len(groups)), [plain(group, 12) for group in groups])


def heatmap(panel: Axes, rows: Sequence[str], columns: Sequence[str], values: np.ndarray, **limits: float) -> Any:
    """Each cell also shows its value."""
    image: Any = panel.imshow(values, cmap="cividis", aspect="auto", **limits)  # type: ignore[arg-type]
    panel.set_xticks(range(len(columns)), [plain(name, 10) for name in columns])
    panel.set_yticks(range(len(rows)), [plain(name, 14) for name in rows])
    for (row, column), value in np.ndenumerate(values):
        text, is_dark = ("–", False) if np.isnan(value) else (f"{value:.2f}", image.norm(value) < 0.55)
        panel.text(column, row, text, ha="center", va="center", color="white" if is_dark else "black")
    return image
