"""The figures that the READMEs give are those of the packed records."""

import csv
import hashlib
import json
import re
import runpy
import tomllib
from dataclasses import replace
from itertools import product
from statistics import fmean

import numpy as np
import pytest

from domainbed_drm.results.reading.run_scores import IN, OUT
from domainbed_drm.results.rendering.formats import as_csv
from domainbed_drm.results.selection.cells import row_of, signed
from domainbed_drm.results.selection.rows import rows_of
from domainbed_drm.results.tables import TABLES
from helpers import ROOT

RESULTS = ROOT / "results"
STORED = ROOT / "tests/stored/1"
FIRST = ("colored_mnist_cnn_drm", "colored_mnist_mlp", "pacs_frozen")  # packed by the first release
SLIM = ("suite", "unseen", "head_colored_mnist", "activities")  # only tables give their intervals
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
        if pack.stem not in SLIM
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


@pytest.mark.slow
@pytest.mark.parametrize("page", ["README.md", "results/README.md"])
def test_the_shown_tables_are_those_of_the_packs(rebuild, page):
    text = (ROOT / page).read_text("utf-8")
    spoilt = text.replace("| ERM", "| MRE")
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
    assert 0 < sum(file.stat().st_size for file in (*RESULTS.glob("*.pack"), *RESULTS.glob("figures/*"))) < 20e6
    assert len(re.findall(r"\S*\w\S*", re.sub("<!--.*?-->", "", prose("results/README.md")))) <= 3000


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
    text = re.sub(r"-->\n.*?<!-- end -->", "", (RESULTS / "README.md").read_text("utf-8"), flags=re.S)
    for chapter in unescaped(text).split("\n## "):
        opening, *sections = chapter.split("\n### ")
        for section in (opening, *sections):
            packs = measured.keys() & re.findall(r"(?:`|<!-- \w+ of )(\w+)", opening + section)
            unfounded = set(re.findall(INTERVAL, section)).difference(*(measured[pack] for pack in packs))
            assert not unfounded, section.splitlines()[0]


@pytest.mark.slow
def test_the_list_of_packs_gives_their_sizes(rebuild):
    rows = re.findall(r"\| `(\w+)` \|[^|]+\| ([\d, ]+) \| (\d+) \| (\d+) \|", prose("results/README.md"))
    listed = {(pack, own, draws, trials) for pack, steps, draws, trials in rows for own in steps.split(", ")}
    found = set()
    for pack in RESULTS.glob("*.pack"):
        for own in rebuild["experiments_in"](pack):
            if steps := own.setting.get("steps"):  # an algorithm that fits once has none
                found.add((pack.stem, f"{steps:,}", str(len(own.draws)), str(len(own.trials))))
    assert listed == found


@pytest.mark.slow
def test_the_account_of_the_suite_is_that_of_its_pack(rebuild):
    report = TABLES["gains"](rebuild["experiments_in"](RESULTS / "suite.pack"), rebuild["Request"](["training_domain"]))
    table = report.tables[0]
    gains = {
        row[0].removesuffix(" *"): {
            name: cell.mean for name, cell in zip(table.headers[1:14], row[1:14], strict=True) if cell
        }
        for row in table.rows[1:]
    }
    for summed_up in (fmean, min):
        assert summed_up(gains["ERM+target_head"].values()) > summed_up(gains["DRM_Residual+target_head"].values())
    inductive = [row[14] for row in table.rows[1:] if not row[0].endswith("*")]
    assert len(inductive) > 7 and all(mean.interval[0] < 0 for mean in inductive)
    largest = sorted(gains["DRM_Residual+target_head"].items(), key=lambda pair: pair[1])[-2:]
    assert {name for name, _ in largest} == {"digits", "PACS [resnet18]"}
    assert sum(gain for _, gain in largest) > sum(gains["DRM_Residual+target_head"].values()) / 2
    assert [name for name, gain in gains["DRM_Residual (mix)"].items() if gain < -1] == ["defects", "hate", "heart"]
    ours, *rivals = (gains[f"DRM_Residual+{name}@64"] for name in ("target_head", "labels_only", "refit"))
    assert len(ours) == 8 and all(gain > rival[name] for name, gain in ours.items() for rival in rivals)


def test_the_figures_without_an_interval_are_those_of_the_packs(rebuild, row, means):
    text = prose("results/README.md")
    pem, auto = (means("colored_mnist_mlp", "DRM", variant, "oracle")[2] for variant in ("pem-batch", "auto-batch"))
    assert f"`pem-batch` has {pem:.1f} and `auto-batch` {auto:.1f}" in text
    assert f"without the mixture: {means('colored_mnist_mlp', 'ERM_Gray')[-1]:.1f}" in text

    costs = dict(rebuild["tables"](rebuild["experiments_in"](RESULTS / "colored_mnist_mlp.pack"), ["complexity.md"]))
    ratio = re.search(r"^\| DRM +\|[^|]+\| +([\d.]+)", costs["complexity.md"], re.M)[1]
    assert f"DRM has {ratio} times ERM's parameters" in text

    cnn = [
        means("colored_mnist_cnn_drm", "DRM", variant, rule)[-1]
        for rule in ("training_domain", "oracle")
        for variant in ("pem-sample", "pem-batch")
    ]
    assert "averages {:.1f} and `pem-batch` {:.1f}, or {:.1f} and {:.1f} under".format(*cnn) in text
    assert f"nearest, with {means('colored_mnist_cnn_drm', 'DRM', 'nnm-batch', 'oracle')[-1]:.1f} under" in text

    mixed, erm = (means("mixture_colored_mnist_cnn", *names)[-1] for names in (["DRM_Residual", "mix"], ["ERM"]))
    assert f"`mix` averages {mixed:.1f} and ERM {erm:.1f}" in text
    head, mixed = (means("head_colored_mnist", "DRM_Residual", name)[-1] for name in ("target_head", "mix"))
    assert f"it averages {head:.1f}, and `mix` {mixed:.1f}" in text
    assert f"ERM scores {means('pacs_resnet18', 'ERM')[-1]:.1f} and {means('pacs_dinov2', 'ERM')[-1]:.1f} on" in text

    separate = [model.test for model in row("mixture_colored_mnist", "DRM", "mix").by_domain[2].values()]
    assert min(separate) < 0.5 < max(separate)


def test_the_account_of_resnet50_is_that_of_its_pack(row, means):
    text, erm = prose("results/README.md"), means("pacs_resnet50", "ERM")
    *others, sketches, average = np.array([84.7, 80.8, 97.2, 79.3, 85.5]) - erm
    assert f"ResNet-50 | {erm[-1]:.1f}, in one run" in prose("README.md")
    assert f"average is {average:.1f} points below" in text and f"sketches are {sketches:.1f} points below" in text
    assert max(map(abs, others)) < 1
    selected = [model.run.steps[model.step] for model in row("pacs_resnet50", "ERM").models]
    assert selected.count(500) == 3

    lead = means("pacs_resnet50", "ERM", "target_head") - means("pacs_resnet50", "ERM", "t3a")
    assert lead.min() > 0 and f"by {lead[-1]:.1f} points on average" in text


@pytest.mark.parametrize(("pack", "tuned_elsewhere"), [("pacs_dinov2", 91.8), ("pacs_resnet18", 66.8)])
def test_erm_on_frozen_features_is_within_a_point_of_a_logistic_regression(means, pack, tuned_elsewhere):
    assert means(pack, "ERM")[-1] > max(means(pack, "LogisticRegression")[-1], tuned_elsewhere) - 1


def test_the_account_of_the_cnns_selection_is_that_of_its_pack(row):
    model = row("mixture_colored_mnist_cnn", "DRM_Residual", "mix").by_domain[2][0]
    scores = model.run.scores[model.run.variants.index("mix")]
    by_step = {step: 100 * score for step, score in zip(model.run.steps, scores[:, 2, IN], strict=True) if score > 0}
    behind = (scores[model.step, :2, OUT] - scores[1, :2, OUT]).mean()
    assert behind < 0.001 and f"an early checkpoint that scores {by_step[200]:.0f} " in prose("results/README.md")


def test_fine_tuned_drm_is_below_erm_on_every_style_in_each_trial(row):
    def by_style_and_trial(*names):
        return np.array([[style[t].test for t in (0, 1)] for style in row("mixture_pacs_finetuned", *names).by_domain])

    for variant in ("pem-sample", "pem-batch"):
        assert (by_style_and_trial("DRM", variant) < by_style_and_trial("ERM")).all()
