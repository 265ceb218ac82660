"""The manual's links lead somewhere, its reference is fresh, and its examples run."""

import os
import re
import runpy
import shlex
import shutil
import sys
from pathlib import Path

import nbformat
import pandas as pd
import pytest
from nbclient import NotebookClient

import domainbed_drm
from helpers import INLINE, ROOT, TINY, code_block, code_blocks, commands_in, finish, make_images, noise_image, spawn

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("[!.]*/README.md")]


@pytest.fixture(scope="module")
def reference():
    return runpy.run_path(str(ROOT / "scripts/reference.py"))


@pytest.fixture
def follow(cli, few_digits):
    """Runs a page's commands with few steps, and returns all that they print."""

    def shortened(words):
        if words[:2] == ["sweep", "launch"]:
            if "--command_launcher" in words:  # for GPUs or a cluster
                return [*words, "--dry_run"]
            steps = ["--steps", 3, "--checkpoint_freq", 1] if "--halving" in words else ["--steps", 1]
            return [*words, *steps, "--skip_confirmation", *INLINE]
        more = {"train": ["--steps", 1], "fit": ["--steps", 1], "evaluate": INLINE, "trim": ["--skip_confirmation"]}
        return [*words, *more.get(words[words[0] == "sweep"], [])]

    def run(page, leaving_out=lambda words: False):
        printed = []
        for words in commands_in("".join(code_blocks(page, "sh"))):
            if not leaving_out(words):
                printed.append(cli(*shortened(words[: words.index(">")] if ">" in words else words)).out)
        return "\n".join(printed)

    return run


def test_the_reference_is_that_of_the_code(reference):
    for name, page in reference["PAGES"].items():
        assert (ROOT / "docs" / name).read_text("utf-8") == page(), "run scripts/reference.py"
    assert f"version: {domainbed_drm.__version__}\n" in (ROOT / "CITATION.cff").read_text()


def test_every_command_on_any_page_parses(reference):
    parsers, count = dict(reference["parsers"]()), 0
    for words in (words for page in PAGES for words in commands_in(page.read_text("utf-8"))):
        if words[0] != "compat" and "--help" not in words and "$OPTIONS" not in words:
            depth = 1 if words[0] in parsers else 2
            parsers[" ".join(words[:depth])].read(words[depth : words.index(">") if ">" in words else None])
            count += 1
    assert count > 40


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_the_readme(follow):
    assert re.search(r"^DRM_Residual\+target_head \* +\d", follow("../README.md"), re.M)
    assert "Results on PaintedDigits" in Path("report.html").read_text()


def test_the_tutorial(follow):
    printed = follow("tutorial.md")
    assert "36 of 36 jobs done" in printed and "gain over ERM" in printed and Path("report.html").exists()
    assert re.findall(r"^(\w.*?) & ", printed, re.M) == ["Algorithm", "ERM", "ERM+t3a {*}", "Ours {*}"]


@pytest.mark.slow
def test_the_guides_to_sweeps_tables_and_evaluation(follow, shared):
    shutil.copytree(shared / "data/MNIST", "datasets/MNIST")  # so that download finds nothing to do
    shutil.copytree(ROOT / "sweep", "sweep")
    printed = follow("sweeps.md")
    assert "A sweep should work here" in printed and "Successive halving stopped" in printed
    assert "\nOurs " in follow("tables.md") and list(Path("figures").glob("*.pdf"))
    follow("hooks-and-adapters.md", leaving_out=lambda words: "outputs/first" not in words)
    assert list(Path("outputs/first/evaluations").glob("*/done"))


def test_the_guides_to_images_and_models(follow, resnet18):
    make_images("photos", domains="abc")
    make_images("more_photos", domains="a", count=1)
    noise_image(0).save("photo.jpg")
    assert re.search(r"^DRM \(mix\) \* +\d", follow("own-data.md"), re.M)
    assert "\nphoto.jpg," in follow("models.md") and Path("model.pkl").exists()
    exec(code_block("models.md", "python"), variables := {})
    assert len(variables["found"]) == 3 and variables["logits"].shape == (1, 2)


def test_the_guide_for_users_of_domainbed(follow, shared):
    Path("old_sweep").symlink_to(shared / "reference/vlcs_sweep")
    assert "Dataset: VLCS" in follow("domainbed.md", leaving_out=lambda words: words[0] != "collect_results")


@pytest.mark.domainbed
def test_that_guide_with_a_clone(follow, clone):
    assert "domainbed:Fish" in follow("domainbed.md", leaving_out=lambda words: words[0] != "sweep")
    (words,) = [words for words in commands_in("".join(code_blocks("domainbed.md", "sh"))) if words[0] == "compat"]
    finish(spawn("domainbed_drm.compat", *words[1:], "--steps", 1))
    assert Path("runs/compat/done").exists()


def test_add_a_baseline_leads_to_a_row(follow):
    Path("smooth.py").write_text(code_block("add-a-baseline.md", "python"))
    printed = follow("add-a-baseline.md")
    assert printed.count("  ok  ") == 7 and re.search(r"^Smoothed +\d", printed, re.M)


@pytest.mark.slow
def test_the_notebook_goes_from_a_method_to_a_figure(monkeypatch):
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    notebook = nbformat.read(ROOT / "docs/new-method.ipynb", as_version=4)
    NotebookClient(notebook, timeout=300).execute()
    shown = [output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", ())]
    assert "ChannelDropout" in shown[-2]["text/plain"] and "image/png" in shown[-1]


@pytest.mark.slow
def test_the_python_page_runs_as_a_script():
    Path("script.py").write_text(code_block("python.md", "python") + "print(len(table), losses.shape)")
    printed = finish(spawn("script")).out
    assert re.search(r"^Noisy\+sma +\d", printed, re.M) and printed.endswith("16 (3, 2)\n")


def test_the_example_metric_backbone_and_recipe_work_together(cli):
    Path("mine.py").write_text(code_block("metrics.md", "python") + code_block("backbones.md", "python"))
    Path("recipe.toml").write_text(code_blocks("sweeps.md", "toml")[-1])
    flags = ["--recipe", "recipe.toml", "--plugin", "mine.py", "--hparams", '{"backbone": "shallow"}', "--test_envs", 0]
    cli("sweep", "launch", *TINY, *INLINE, *flags)
    table = cli("collect_results", "--input_dir", "out", "--metric", "brier").out
    assert re.search(r"^CORAL \[mmd_gamma=10\] +\d\.\d{3} ", table, re.M)


def test_the_guide_goes_from_a_csv_file_to_a_new_hospital(cli, shared, capfd):
    patients = pd.read_csv(shared / "data/heart.csv")
    is_new = patients.hospital == "Budapest"
    patients[~is_new].to_csv("heart.csv", index=False)
    patients[is_new].drop(columns=["disease", "hospital"]).to_csv("new.csv", index=False)
    (setting,), *commands = map(shlex.split, code_block("own-table.md", "sh").splitlines())
    printed = [cli(*(word.replace("$OPTIONS", setting.partition("=")[2]) for word in own[3:])) for own in commands]
    assert printed[1].out.startswith("On heart, use ")
    predicted = [row["class"] for row in printed[-1].rows]
    assert (predicted == patients.disease[is_new]).mean() > 0.7  # the commoner class has 64%
    exec(code_block("own-table.md", "python"), variables := {})
    assert list(variables["model"].classify(variables["patients"])["class"]) == predicted
