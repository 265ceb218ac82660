"""The figures that the READMEs give are those of the packed records."""

import csv
import hashlib
import json
import re
import runpy
import tomllib
from dataclasses import replace
from itertools import product
from operator import attrgetter
from statistics import fmean

import numpy as np
import pytest

from domainbed_drm.results.reading.run_scores import IN, OUT
from domainbed_drm.results.rendering.formats import as_csv
from domainbed_drm.results.selection.cells import row_of, signed
from domainbed_drm.results.selection.mixtures import fitted_mixture
from domainbed_drm.results.selection.rows import rows_of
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


@pytest.fixture(scope="module")
def row(rebuild):
    def find(pack, algorithm, variant="", rule="training_domain"):
        (experiment,) = (e for e in rebuild["experiments_in"](RESULTS / f"{pack}.pack") if e.algorithm == algorithm)
        return next(row for row in rows_of(experiment, rule) if row.variant == variant)

    return find


@pytest.fixture(scope="module")
def means(row):
    """A row's accuracy on each held-out domain, then its average."""
    return lambda *names: np.array([cell.mean for cell in row_of(row(*names).by_domain)])


def prose(page):
    return " ".join(unescaped((ROOT / page).read_text("utf-8")).split())


def unescaped(text):
    return text.replace("−", "-").replace(r"\[", "[").replace(r"\]", "]")


@pytest.mark.parametrize("page", ["README.md", "results/README.md"])
def test_the_shown_tables_are_those_of_the_packs(rebuild, page):
    text = (ROOT / page).read_text("utf-8")
    assert rebuild["with_fresh_tables"](text) == text
    spoilt = text.replace("| ERM ", "| MRE ")
    assert rebuild["with_fresh_tables"](spoilt) == text != spoilt


@pytest.mark.slow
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


def test_no_table_compares_miro_at_one_lambda():
    """Its penalty depends on the scale of the weights' activations, so only a search is fair."""
    recipes = [tomllib.loads(path.read_text("utf-8")) for path in (ROOT / "sweep").glob("*.toml")]
    assert recipes and not [own for own in recipes if "MIRO" in own["algorithms"] and own.get("n_hparams") == 1]
    assert "| MIRO" not in prose("results/README.md")
    assert "The right λ depends on the dataset and on the weights" in prose("docs/baselines.md")


def test_the_packs_are_small():
    assert 0 < sum(pack.stat().st_size for pack in RESULTS.glob("*.pack")) < 25e6


def intervals_in(tables):
    measured = set()
    for name, text in tables.items():
        measured.update(re.findall(INTERVAL, unescaped(text)))
        for row, prefix in product(csv.DictReader(text.splitlines()) if name.endswith("csv") else (), ("", "source_")):
            if row["low"]:
                numbers = (float(row[prefix + key]) for key in ("mean", "low", "high"))
                measured.add("{} [{}, {}]".format(*(signed(number, 1) for number in numbers)))
    return measured


def test_each_interval_is_in_a_table_of_a_pack_that_its_section_names(built):
    measured = {pack: intervals_in(tables) for pack, tables in built.items()}
    for chapter in unescaped((RESULTS / "README.md").read_text("utf-8")).split("\n## "):
        opening, *sections = chapter.split("\n### ")
        for section in (opening, *sections):
            packs = measured.keys() & re.findall(r"(?:`|<!-- \w+ of )(\w+)", opening + section)
            unfounded = set(re.findall(INTERVAL, section)).difference(*(measured[pack] for pack in packs))
            assert not unfounded, section.splitlines()[0]
    repeated = set(re.findall(INTERVAL, prose("README.md")))
    assert repeated and repeated <= set(re.findall(INTERVAL, prose("results/README.md")))


def test_the_list_of_packs_gives_their_sizes(rebuild):
    listed = re.findall(r"\| `(\w+)` \|[^|]+\| ([\d,]+) \| (\d+) \| (\d+) \|", prose("results/README.md"))
    found = set()
    for pack in RESULTS.glob("*.pack"):
        for own in rebuild["experiments_in"](pack):
            if steps := own.setting.get("steps"):  # an algorithm that fits once has none
                found.add((pack.stem, f"{steps:,}", str(len(own.draws)), str(len(own.trials))))
    assert set(listed) == found


def test_the_figures_without_an_interval_are_those_of_the_packs(rebuild, row, means):
    text = prose("results/README.md")
    pem, auto = (means("colored_mnist_mlp", "DRM", variant, "oracle")[2] for variant in ("pem-batch", "auto-batch"))
    assert f"`pem-batch` has {pem:.1f} and `auto-batch` {auto:.1f}" in text
    assert f"without the mixture: {means('colored_mnist_mlp', 'ERM_Gray')[-1]:.1f}" in text

    costs = dict(rebuild["tables"](rebuild["experiments_in"](RESULTS / "colored_mnist_mlp.pack"), ["complexity.md"]))
    ratio = re.search(r"^\| DRM +\|[^|]+\| +([\d.]+)", costs["complexity.md"], re.M)[1]
    assert f"DRM has {ratio} times ERM's parameters" in text

    run = row("colored_mnist_cnn_drm", "DRM").by_domain[0][0].run
    pem, nnm = (100 * run.scores[run.variants.index(variant), 1:, 0, IN] for variant in ("pem-batch", "nnm-batch"))
    assert "was {:.0f}, {:.0f}, {:.0f}, {:.0f} and {:.0f}, while".format(*pem) in text
    assert f"stayed between {min(nnm):.0f} and {max(nnm):.0f}" in text

    mixed, erm = (means("mixture_colored_mnist_cnn", *names)[-1] for names in (["DRM_Residual", "mix"], ["ERM"]))
    assert mixed - erm > 30 and "The gain held with [the paper's CNN]" in prose("README.md")

    hospitals = row("heart", "DRM_Residual", "mix")
    assert max(fitted_mixture(hospitals, hospital).r2.mean for hospital in range(4)) < 0.5

    separate = row("mixture_colored_mnist", "DRM", "mix").by_domain[2].values()
    weights = sorted(model.run.details.diagnostics["mix_weight0"][model.step, 2, IN] for model in separate)
    assert "gave +90% the weights {:.1f}, {:.1f} and {:+.1f}".format(*weights) in text


@pytest.mark.parametrize(("pack", "tuned_elsewhere"), [("pacs_dinov2", 91.8), ("pacs_resnet18", 66.8)])
def test_erm_on_frozen_features_is_within_a_point_of_a_logistic_regression(means, pack, tuned_elsewhere):
    assert means(pack, "ERM")[-1] > max(means(pack, "LogisticRegression")[-1], tuned_elsewhere) - 1


def test_the_cost_of_unscaled_features_is_that_of_the_packs(means):
    assert means("pacs_resnet18", "ERM")[-1] - means("mixture_pacs", "ERM")[-1] == pytest.approx(1.5, abs=0.2)


def test_the_opening_is_that_of_the_packs(means):
    def gain_over_erm(pack):
        return means(pack, "DRM_Residual", "mix")[-1] - means(pack, "ERM")[-1]

    assert abs(means("mixture_colored_mnist", "DRM_Residual", "mix")[-1] - fmean([90, 80, 90])) < 1
    for pack in ("mixture_pacs", "mixture_rotated_mnist"):
        assert abs(gain_over_erm(pack)) < 1
    assert -2 < gain_over_erm("mixture_pacs_finetuned") < 0


def test_the_account_of_the_cnns_selection_is_that_of_its_pack(row):
    model = row("mixture_colored_mnist_cnn", "DRM_Residual", "mix").by_domain[2][0]
    scores = model.run.scores[model.run.variants.index("mix")]
    by_step = {step: 100 * score for step, score in zip(model.run.steps, scores[:, 2, IN], strict=True) if score > 0}
    behind = (scores[model.step, :2, OUT] - scores[1, :2, OUT]).mean()
    assert behind < 0.001 and f"an early checkpoint that scores {by_step[200]:.0f} " in prose("results/README.md")


def test_the_accounts_of_rotated_mnist_and_pacs_are_those_of_their_packs(row):
    for inner in row("mixture_rotated_mnist", "ERM").by_domain[1:5]:
        assert abs(fmean(model.on_sources(OUT) - model.test for model in inner.values())) < 0.01

    rotated, pacs = (row(pack, "DRM_Residual", "mix") for pack in ("mixture_rotated_mnist", "mixture_pacs"))
    assert min(fitted_mixture(rotated, outer).r2.mean for outer in (0, 5)) > 0.8
    assert max(fitted_mixture(pacs, style).r2.mean for style in range(4)) < 0.5


def test_the_account_of_fine_tuning_is_that_of_its_pack(row, means):
    pack = "mixture_pacs_finetuned"
    erm, mixed, pooled = row(pack, "ERM"), row(pack, "DRM_Residual", "mix"), row(pack, "DRM_Residual", "uniform")

    def by_style_and_trial(shown, read):
        return np.array([[read(style[trial]) for trial in (0, 1)] for style in shown.by_domain])

    accuracy = attrgetter("test")
    for variant in ("pem-sample", "pem-batch"):
        assert (by_style_and_trial(row(pack, "DRM", variant), accuracy) < by_style_and_trial(erm, accuracy)).all()
    assert abs(means(pack, "DRM_Residual", "sma")[-1] - means(pack, "ERM", "sma")[-1]) < 0.5
    assert max(fitted_mixture(mixed, style).r2.mean for style in range(4)) < 0.25

    steps = np.array([by_style_and_trial(shown, lambda m: m.run.steps[m.step]) for shown in (erm, pooled, mixed)])
    assert steps[:, 3, 0].tolist() == [150, 150, 300]
    assert (steps == 300).mean() > 0.9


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
