"""The committed results are those of the committed records, and the figures that we cite are those of the results."""

import csv
import re
import runpy

import pytest

from helpers import ROOT

RESULTS = ROOT / "results"
INTERVAL = r"[+-]\d+\.\d+ \[[+-]\d+\.\d+, [+-]\d+\.\d+\]"


def text_of(path):
    return path.read_text("utf-8").replace("−", "-").replace(r"\[", "[").replace(r"\]", "]")


def first_row(path, title):
    """The cells after `title` in the first table that has it."""
    rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in text_of(path).splitlines())
    return next(row[1:] for row in rows if row[:1] == [title])


@pytest.mark.parametrize("name", ["colored_mnist_mlp", "colored_mnist_cnn_drm", "pacs_frozen"])
def test_the_committed_tables_match_the_packed_records(name):
    rebuild = runpy.run_path(str(RESULTS / "rebuild.py"))
    built = dict(rebuild["tables"](rebuild["experiments_in"](RESULTS / f"{name}.pack")))
    assert built == {file.name: file.read_text("utf-8") for file in (RESULTS / name).iterdir() if file.is_file()}


def test_the_packs_are_small():
    assert 0 < sum(pack.stat().st_size for pack in RESULTS.glob("*.pack")) < 20e6


def test_each_interval_of_the_verdicts_is_in_a_table():
    measured = {found for file in RESULTS.glob("*/*.md") for found in re.findall(INTERVAL, text_of(file))}
    for file in RESULTS.glob("*/*.csv"):
        for row in csv.DictReader(text_of(file).splitlines()):
            for prefix in ("", "source_"):
                numbers = (float(row[prefix + key]) for key in ("mean", "low", "high"))
                measured.add("{:+z.1f} [{:+z.1f}, {:+z.1f}]".format(*numbers))
    cited = set(re.findall(INTERVAL, text_of(RESULTS / "README.md")))
    assert cited and not cited - measured


@pytest.mark.parametrize(
    ("shown", "title"),
    [
        *((name, name) for name in ("ERM", "IRM", "CORAL")),
        ("DRM, by sample", "DRM (pem-sample)"),
        ("DRM, by batch (transductive)", r"DRM (pem-batch) \*"),
    ],
)
def test_the_headline_table_is_that_of_the_results(shown, title):
    mnist, pacs = (first_row(RESULTS / name / "benchmark.md", title) for name in ("colored_mnist_mlp", "pacs_frozen"))
    assert first_row(ROOT / "README.md", shown) == [*mnist, pacs[-1]]
