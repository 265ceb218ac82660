"""Packs, figures, the report, and users' names in every format."""

import json
import lzma
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from browser import in_a_browser
from domainbed_drm.results.figures import draw_figures
from domainbed_drm.results.reading.loading import load_runs
from domainbed_drm.results.selection.grouping import group_runs
from domainbed_drm.results.tables import TABLES
from helpers import unavailable
from made_up_runs import write_run

DATASET, ALGORITHM = "=cmd|<b>é中$x^$", r"_[a_b]&\input{x}#~^$<script>"
DOMAINS = ["+90%", "@x\ny", "-1--2 $\\bad$"]
VARIANTS = ["", "pem-sample", "pem-sample-g1", "pem-batch", "uniform", "mix"]
KINDS = ["fig3a_head_entropy", "fig3b_entropy", "fig3c_entropy_matrix", "head_choice", "mixture", "gamma", "draws"]
ORACLE = ["collect_results", "--selection", "oracle", "--input_dir"]


@pytest.fixture
def sweep():
    """Two draws with awkward names. Domain d's head has entropy d + i / 10 on domain i, plus 5 if i is held out."""
    for draw in range(2):
        for target in range(3):
            splits = [(f"env{i}_{part}", i) for i in range(3) for part in ("in", "out")]
            diagnostics = {"entropy": {split: 0.5 + 0.25 * (i == target) for split, i in splits}}
            for head, source in enumerate(d for d in range(3) if d != target):
                diagnostics[f"head{head}_entropy"] = {split: source + i / 10 + 5 * (i == target) for split, i in splits}
                diagnostics[f"head{head}_chosen"] = {split: 0.2 + 0.6 * head for split, _ in splits}
                diagnostics[f"mix_weight{head}"] = {split: [-1, 2][head] for split, _ in splits}
            diagnostics["mix_r2"] = {split: 0.25 * (1 + i) for split, i in splits}
            scores = {name: (0.8, 0.1 * (1 + n) + 0.3 * draw, 0.5 + 0.1 * draw) for n, name in enumerate(VARIANTS)}
            names = {"dataset": DATASET, "domains": DOMAINS, "hparams_seed": draw, "data_dir": "it's ```"}
            extra = {"diagnostics": diagnostics, "predict_variant": "pem-sample"}
            extra["variant_info"] = [{"name": "mix", "family": "mixture", "transductive": True, "recommended": True}]
            write_run([target], [scores] * 2, algorithm=ALGORITHM, extra=extra, **names)
            write_run([target], [(0.8, 0.1)] * 2, **names)
    write_run([0, 1], [(0.8, 0.1)], dataset=DATASET, domains=DOMAINS)
    return write_run([0], [(0.9, 0.9)], dataset=DATASET, domains=DOMAINS, trial_seed=1, done=False)


def test_a_pack_gives_the_tables_and_warnings_of_its_folder(cli, sweep):
    damaged = write_run([0], [(0.9, 0.9)], algorithm="Cut", extra={"loss": float("nan")})
    with (damaged / "results.jsonl").open("a") as file:
        file.write('{"args"')
    cli(*ORACLE, "sweep", "--pack", "new/sweep.pack")
    cli(*ORACLE, "new/sweep.pack", "--pack", "again")
    assert Path("again").read_bytes() == Path("new/sweep.pack").read_bytes()
    for table in TABLES:
        for more in (["--format", "json"], ["--include_incomplete"]):
            flags = ["collect_results", "--table", table, *more, "--input_dir"]
            assert cli(*flags, "again").out == cli(*flags, "sweep").out
    assert f"again/{sweep.name}" in cli(*ORACLE, "again").err


def test_a_pack_of_domainbeds_sweep_is_compact(cli, shared):
    folder = shared / "reference/vlcs_sweep"
    text = cli("collect_results", "--input_dir", folder, "--pack", "vlcs.pack").out
    assert cli("collect_results", "--input_dir", "vlcs.pack").out == text
    assert Path("vlcs.pack").stat().st_size < sum(f.stat().st_size for f in folder.glob("*/results.jsonl")) / 5


def test_what_is_not_a_whole_pack_is_refused(cli, refused, sweep):
    cli(*ORACLE, "sweep", "--pack", "whole")
    whole = Path("whole").read_bytes()
    header = lzma.decompress(whole).splitlines(keepends=True)[0]
    for content, cause in [
        (whole[:-20], "damaged"),
        (b"", "neither a folder nor"),
        (b'{"step": 1}', "neither a folder nor"),
        (lzma.compress(header.replace(b": 3", b": 4")), "format version 4"),
        (lzma.compress(header + b'{"records": [7]}\n'), "damaged"),
        (lzma.compress(header), "no records"),
    ]:
        Path("bad").write_bytes(content)
        assert cause in refused(*ORACLE, "bad")


def test_an_output_never_replaces_an_input(cli, refused, sweep):
    cli(*ORACLE, "sweep", "--pack", "whole")
    assert "would overwrite" in refused(*ORACLE, "whole", "--report", "whole")
    assert "would overwrite" in refused(*ORACLE, "sweep", "--pack", sweep / "results.jsonl")
    assert "would overwrite" in refused(*ORACLE, "sweep", "--pack", "same", "--report", "same")
    Path("paper.tex").write_text("mine")
    assert all("another kind" in refused(*ORACLE, "sweep", flag, "paper.tex") for flag in ("--pack", "--report"))
    cli(*ORACLE, "sweep", "--pack", "whole")
    assert "is a folder" in refused(*ORACLE, "sweep", "--pack", ".")
    assert "not a folder" in refused(*ORACLE, "sweep", "--figures", "whole")


def test_figures_show_the_records_numbers_on_labelled_axes(sweep):
    drawings = list(draw_figures(group_runs(*load_runs(["sweep"], details=True), False), ["oracle"]))
    assert [d.name for d in drawings] == ["cmd_b_é中_x_curves", *(f"cmd_b_é中_x_{kind}_oracle" for kind in KINDS)]
    curves, by_head, mean_entropy, matrix, choice, mixture, gamma, draws = (d.figure.axes for d in drawings)

    assert [bar.get_height() for bar in by_head[0].patches] == pytest.approx([0, 0.1, 5.2, 1, 1.1, 6.2])
    assert [bar.get_height() for bar in mean_entropy[0].patches] == [0.5, 0.75]
    assert np.allclose(matrix[0].images[0].get_array(), [[0, 1, 2], [0.1, 1.1, 2.1], [0.2, 1.2, 2.2]])
    assert np.allclose(choice[0].images[0].get_array().filled(0), [[0, 0.2, 0.8], [0.2, 0, 0.8], [0.2, 0.8, 0]])
    assert np.allclose(mixture[0].images[0].get_array().filled(0), [[0, -1, 2], [-1, 0, 2], [-1, 2, 0]])
    assert list(gamma[0].lines[0].get_ydata()) == pytest.approx([80, 60, 50])
    assert np.allclose([line.get_ydata() for line in draws[0].lines], [[10, 10], [10, 40], [40, 70]])
    assert np.allclose([line.get_ydata() for line in curves[-1].lines], [[10, 10], [10, 10], [40, 40]])
    for erm, own, by_batch in (draws[0].lines, curves[-1].lines):
        assert erm.get_color() != own.get_color() == by_batch.get_color()
        assert erm.get_marker() != own.get_marker() and own.get_linestyle() != by_batch.get_linestyle()
    for drawing in drawings:
        axes = drawing.figure.axes
        assert any(panel.get_xlabel() for panel in axes) and axes[0].get_ylabel()
    assert len(drawings[-1].figure.legends[0].get_texts()) == 3  # a leading underscore hides none


@pytest.mark.slow
def test_a_pack_gives_the_figures_of_its_folder(cli, sweep):
    cli(*ORACLE, "sweep", "--pack", "pack", "--figures", "a")
    cli(*ORACLE, "pack", "--figures", "b")
    a, b = ({file.name: file.read_bytes() for file in Path(folder).iterdir()} for folder in "ab")
    assert a == b
    assert sorted(content[:4] for content in a.values()) == [b"%PDF"] * 8 + [b"\x89PNG"] * 8


def test_domainbeds_records_give_the_figures_that_need_no_diagnostics(cli, shared):
    cli(*ORACLE, shared / "reference/vlcs_sweep", "--figures", "figures", "--report", "report.html")
    assert sorted(file.stem for file in Path("figures").glob("*.png")) == ["VLCS_curves", "VLCS_draws_oracle"]
    assert "40 runs made with DomainBed" in Path("report.html").read_text()


def test_the_report_in_a_browser(cli, sweep):
    cli(*ORACLE, "sweep", "--report", "site/report.html")
    seen = in_a_browser("""{
        title: page.title, sections: texts('h2'), cells: texts('td'), items: texts('li'), injected: texts('script, b'),
        images: [...page.images].map(image => image.naturalWidth),
        targets: [...page.links].map(link => page.querySelector(link.hash).tagName),
        overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
    }""")
    assert seen["title"] == f"Results on {DATASET}" and not seen["injected"]
    assert seen["sections"][0] == "Findings" and seen["sections"][-3:] == ["Figures", "Warnings", "Provenance"]
    assert seen["targets"] == ["H2"] * 10
    assert {ALGORITHM, "40.0"} <= {cell.strip() for cell in seen["cells"]}
    assert any("left out 1 incomplete run" in item for item in seen["items"])
    assert len(seen["images"]) == 8 and min(seen["images"]) > 500
    assert seen["overflow"] == 0  # on a phone too


def test_names_stay_text_in_csv_and_markdown(cli, sweep):
    flags = [*ORACLE, "sweep", "--format"]
    rows = cli(*flags, "csv").rows
    assert [row["test_env"] for row in rows[:4]] == ["+90%", f"'{DOMAINS[1]}", f"'{DOMAINS[2]}", "Avg"]
    assert rows[0]["dataset"] == f"'{DATASET}"
    assert json.loads(cli(*flags, "json").out)[0]["dataset"] == DATASET
    markdown = cli(*flags, "markdown", "--table", "hparams").out
    assert r"=cmd\|\<b\>é中\$x^\$" in markdown and "\n``````sh\n" in markdown


@pytest.mark.parametrize("table", TABLES)
def test_latex_compiles(cli, sweep, table):
    text = cli("collect_results", "--input_dir", "sweep", "--latex", "--table", table).out
    assert r"\toprule" in text and r"=cmd\textbar{}\textless{}b" in text and r"\input" not in text
    if not shutil.which("pdflatex"):
        unavailable("pdflatex isn't installed")
    Path("tables.tex").write_text(text)
    ended = subprocess.run(["pdflatex", "-halt-on-error", "tables.tex"], capture_output=True, stdin=subprocess.DEVNULL)
    assert ended.returncode == 0, ended.stdout.decode(errors="replace")[-1500:]


def test_the_mixture_table(cli, sweep):
    rows = cli(*ORACLE, "sweep", "--table", "mixture", "--format", "json").out
    assert [(row["test_env"], row["source_env"], row["weight"], row["r2"]) for row in json.loads(rows)][2:4] == [
        (DOMAINS[1], DOMAINS[0], -1, 0.5),
        (DOMAINS[1], DOMAINS[2], 2, 0.5),
    ]
    shown = " ".join(cli(*ORACLE, "sweep", "--table", "mixture").out.split())
    assert "(mix) * +90% - -1.00 2.00 0.25 90.0 " in shown
