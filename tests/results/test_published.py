"""The figures that the READMEs give are those of the packed records."""

import csv
import hashlib
import json
import re
import runpy
from dataclasses import replace
from itertools import chain, product

import pytest

from domainbed_drm.results.rendering import as_csv
from domainbed_drm.results.tables import TABLES
from helpers import ROOT

RESULTS = ROOT / "results"
STORED = ROOT / "tests/stored/1"
FIRST = ("colored_mnist_cnn_drm", "colored_mnist_mlp", "pacs_frozen")  # packed by the first release
INTERVAL = r"[+-]\d+\.\d+ \[[+-]\d+\.\d+, [+-]\d+\.\d+\]"


@pytest.fixture(scope="module")
def rebuild():
    return runpy.run_path(str(RESULTS / "rebuild.py"))


@pytest.fixture(scope="module")
def built(rebuild):
    """The tables from which the text cites, by their pack and their file's name."""
    files = [name for name in rebuild["FILES"] if name.endswith(".csv")] + ["selectors.md"]
    return {
        pack.stem: dict(rebuild["tables"](rebuild["experiments_in"](pack), files if pack.stem in FIRST else files[:1]))
        for pack in RESULTS.glob("*.pack")
    }


def unescaped(text):
    return text.replace("−", "-").replace(r"\[", "[").replace(r"\]", "]")


@pytest.mark.parametrize("page", ["README.md", "results/README.md"])
def test_the_shown_tables_are_those_of_the_packs(rebuild, page):
    text = (ROOT / page).read_text("utf-8")
    assert rebuild["with_fresh_tables"](text) == text
    spoilt = text.replace("| ERM ", "| MRE ")
    assert rebuild["with_fresh_tables"](spoilt) == text != spoilt


def test_version_1_records_give_the_numbers_that_the_first_release_gave(rebuild):
    """The stored files hold hashes of its tables. Those in Markdown are laid out otherwise now."""
    digests = json.loads((STORED / "tables.json").read_text()) | json.loads((STORED / "long_tables.json").read_text())
    digests = {path: digest for path, digest in digests.items() if path.endswith(".csv")}
    assert len(digests) == 21
    for path, digest in digests.items():
        pack, name = path.split("/")
        table, request = rebuild["FILES"].get(name) or (name.removesuffix(".csv"), rebuild["USUAL"])
        request = replace(request, interval="bootstrap", quoted=False)
        report = TABLES[table](rebuild["experiments_in"](RESULTS / f"{pack}.pack"), request)
        report.columns = [column for column in report.columns if column != "run"]
        assert hashlib.sha256(f"{as_csv(report)}\n".encode()).hexdigest() == digest, path


def test_the_packs_are_small():
    assert 0 < sum(pack.stat().st_size for pack in RESULTS.glob("*.pack")) < 20e6


@pytest.mark.parametrize("page", ["README.md", "results/README.md"])
def test_each_interval_that_the_text_cites_is_in_a_table(built, page):
    measured = set()
    for name, text in chain.from_iterable(tables.items() for tables in built.values()):
        measured.update(re.findall(INTERVAL, unescaped(text)))
        for row, prefix in product(csv.DictReader(text.splitlines()) if name.endswith("csv") else (), ("", "source_")):
            if row["low"]:
                numbers = (float(row[prefix + key]) for key in ("mean", "low", "high"))
                measured.add("{:+z.1f} [{:+z.1f}, {:+z.1f}]".format(*numbers))
    cited = set(re.findall(INTERVAL, unescaped((ROOT / page).read_text("utf-8"))))
    assert cited and not cited - measured


def test_the_table_of_the_cnn_is_that_of_its_pack(built):
    rows = re.findall(r"^\| `(\S+-(?:sample|batch))` \|(.*)\|$", (RESULTS / "README.md").read_text("utf-8"), re.M)
    assert len(rows) == 6
    for variant, cells in rows:
        lines = re.findall(rf"^\| {variant}(?: \\\*)? +\|(.*)", built["colored_mnist_cnn_drm"]["selectors.md"], re.M)
        means = [cell.split()[0].strip("*") for line in lines for cell in line.split("|")[:4]]
        assert [cell.strip() for cell in cells.split("|")] == means


def test_the_headline_is_that_of_its_table():
    text = (ROOT / "README.md").read_text("utf-8")
    averages = dict(re.findall(r"^\| (\S+(?: \(\S+\))?).*?([\d.]+)\W*$", text, re.M))
    claimed = re.search(r"`mix` averages ([\d.]+)%.*?averages ([\d.]+)%", text, re.S).groups()
    assert claimed == (averages["DRM_Residual (mix)"], averages["ERM"])
