"""Error bands, and the result against a grid's value."""

import json
from pathlib import Path

import numpy as np
import pytest

from domainbed_drm.results.figures import draw_figures
from domainbed_drm.results.reading.loading import load_runs
from domainbed_drm.results.selection.grouping import group_runs
from made_up_runs import write_run


def write_row(algorithm, test, fixed, used=None, trials=2, **args):
    """Its trials are 2 points under and over `test`, so the standard error is √2."""
    for trial in range(trials):
        scores = (0.9 - test / 2, test + 0.04 * trial - 0.02)
        options = {"algorithm": algorithm, "trial_seed": trial, "hparams": json.dumps(fixed)} | args
        write_run([0], [scores] * 2, domains=("a", "b"), extra={"hparams": fixed | (used or {})}, **options)
        write_run([1], [scores] * 2, domains=("a", "b"), extra={"hparams": fixed | (used or {})}, **options)


def figures():
    drawings = draw_figures(group_runs(*load_runs(["sweep"], details=True), False), ["training_domain"])
    return {drawing.name.removeprefix("Toy_").removesuffix("_training_domain"): drawing for drawing in drawings}


def lines(panel):
    return {bars.get_label(): np.round(bars[0].get_xydata().astype(float), 6).tolist() for bars in panel.containers}


def test_bands_are_the_tables_standard_error_and_one_trial_has_none():
    write_row("ERM", 0.5, {})
    write_row("CORAL", 0.7, {}, trials=1)
    found = figures()
    assert found.keys() == {"curves", "draws"}
    for panel in (found["curves"].figure.axes[-1], found["draws"].figure.axes[0]):
        (band,) = panel.collections
        heights = band.get_paths()[0].vertices[:, 1]
        assert (heights.min(), heights.max()) == pytest.approx((50 - 2**0.5, 50 + 2**0.5))


def test_a_line_joins_the_rows_that_differ_in_one_hyperparameter():
    for lr in (0.01, 0.5):
        write_row("ERM", 0.1 + lr, {"lr": lr})
        for gamma, test in ((10, 0.3), (0.1, 0.1), (1, 0.2)):
            write_row("CORAL", test + lr, {"lr": lr, "mmd_gamma": gamma})
    write_row("CORAL", 0.9, {"lr": 0.5, "mmd_gamma": 100}, steps=20)
    found = figures()
    validation, test = found["grid_mmd_gamma"].figure.axes
    assert lines(test) == {
        "CORAL [lr=0.01]": [[0.1, 11], [1, 21], [10, 31]],
        "CORAL [lr=0.5]": [[0.1, 60], [1, 70], [10, 80]],
    }
    assert lines(validation)["CORAL [lr=0.5]"] == [[0.1, 60], [1, 55], [10, 50]]
    assert test.containers[1][2][0].get_segments()[0][:, 1] == pytest.approx([60 - 2**0.5, 60 + 2**0.5])
    levels = {line.get_label(): line.get_ydata()[0] for line in test.lines if not line.get_label().startswith("_")}
    assert levels == pytest.approx(
        {"ERM [lr=0.01]": 11, "ERM [lr=0.5]": 60, "CORAL [lr=0.5, mmd_gamma=100, steps=20]": 90}
    )
    assert lines(found["grid_lr"].figure.axes[1])["ERM"] == [[0.01, 11], [0.5, 60]]


@pytest.mark.parametrize(
    ("values", "scale", "ticks"),
    [
        ([10, 0.1, 1], "log", ["0.1", "1", "10"]),
        ([8, 16, 32], "log", ["8", "16", "32"]),
        ([0, 1e-4, 1e-2], "symlog", ["0", "0.0001", "0.01"]),
        ([0, 0.1, 0.2], "linear", ["0", "0.1", "0.2"]),
        ([0.25, 0.5, 0.75], "linear", ["0.25", "0.5", "0.75"]),
        ([-1, 1, 100], "linear", ["-1", "1", "100"]),
        (["inf", 10, 2], "linear", ["2", "10", "inf"]),
        ([True, False, [1, 2]], "linear", ["[1, 2]", "false", "true"]),
    ],
)
def test_the_axis_suits_the_values(values, scale, ticks):
    for value in values:
        write_row("ERM", 0.5, {"knob": value}, trials=1)
    panel = figures()["grid_knob"].figure.axes[1]
    assert panel.get_xscale() == scale and [label.get_text() for label in panel.get_xticklabels()] == ticks


def test_a_default_is_a_value_and_a_searched_one_is_none():
    write_row("ERM", 0.2, {}, {"backbone": "auto"})
    write_row("ERM", 0.4, {"backbone": "hf/a/b"}, corrections=["hf_features"])
    write_row("IRM", 0.6, {"lr": 0.1})
    for draw in range(2):
        write_row("IRM", 0.8, {}, {"lr": 1 + draw}, hparams_seed=draw)
    found = figures()
    assert lines(found["grid_backbone"].figure.axes[1]) == {"ERM": [[0, 20], [1, 40]]} and "grid_lr" not in found


@pytest.mark.slow
def test_names_stay_text_in_the_files_and_the_report(cli):
    for value in ("$\\bad$", "<b>\n"):
        write_row("_$x^$", 0.5, {"../$\\y$ <i>": value})
    flags = ["--selection", "training_domain", "--figures", "figures", "--report", "report.html"]
    cli("collect_results", "--input_dir", "sweep", *flags)
    assert Path("figures/Toy_grid_y_i_training_domain.pdf").exists()
    assert "Grid: ../$\\y$ &lt;i&gt;" in Path("report.html").read_text()
