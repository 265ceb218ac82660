"""The committed results are those of the committed records."""

import runpy

import pytest

from helpers import ROOT

RESULTS = ROOT / "results"


@pytest.mark.parametrize("name", ["colored_mnist_mlp", "pacs_frozen"])
def test_the_committed_tables_match_the_packed_records(name):
    rebuild = runpy.run_path(str(RESULTS / "rebuild.py"))
    built = dict(rebuild["tables"](rebuild["experiments_in"](RESULTS / f"{name}.pack")))
    assert built == {file.name: file.read_text("utf-8") for file in (RESULTS / name).iterdir() if file.is_file()}


def test_the_packs_are_small():
    assert 0 < sum(pack.stat().st_size for pack in RESULTS.glob("*.pack")) < 20e6
