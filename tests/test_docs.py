import re
import shlex
from pathlib import Path

import pandas as pd
import pytest

from helpers import ROOT, TINY, finish, spawn

PAGES = [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("[!.]*/README.md")]


def code_block(page, language):
    return re.search(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text("utf-8"), re.S)[1]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_add_a_baseline_leads_to_a_row(cli):
    Path("smooth.py").write_text(code_block("add-a-baseline.md", "python"))
    check, launch = map(shlex.split, code_block("add-a-baseline.md", "sh").splitlines())
    assert cli(*check[3:]).out.count("  ok  ") == 7
    assert re.search(r"^Smoothed +\d", cli("sweep", *launch[3:], "--steps", 2, "--workers", 1).out, re.M)


def test_the_python_page_runs_as_a_script():
    Path("script.py").write_text(code_block("python.md", "python") + "print(len(table), losses.shape)")
    printed = finish(spawn("script")).out
    assert re.search(r"^Noisy\+sma +\d", printed, re.M) and printed.endswith("16 (3, 2)\n")


def test_the_example_metric_backbone_and_recipe_work_together(cli, here):
    Path("mine.py").write_text(code_block("metrics.md", "python") + code_block("backbones.md", "python"))
    Path("recipe.toml").write_text(code_block("sweeps.md", "toml"))
    flags = ["--recipe", "recipe.toml", "--plugin", "mine.py", "--hparams", '{"backbone": "shallow"}', "--test_envs", 0]
    cli("sweep", "launch", *TINY, *here, *flags)
    table = cli("collect_results", "--input_dir", "out", "--metric", "brier").out
    assert re.search(r"^CORAL \[mmd_gamma=10\] +\d\.\d{3} ", table, re.M)


def test_the_guide_goes_from_a_csv_file_to_a_new_hospital(cli, shared, capfd):
    patients = pd.read_csv(shared / "data/heart.csv")
    is_new = patients.hospital == "Budapest"
    patients[~is_new].to_csv("heart.csv", index=False)
    patients[is_new].drop(columns=["disease", "hospital"]).to_csv("new.csv", index=False)
    (setting,), *commands = map(shlex.split, code_block("own-table.md", "sh").splitlines())
    printed = [cli(*(word.replace("$OPTIONS", setting.partition("=")[2]) for word in own[3:])) for own in commands]
    assert "Will DRM help on heart?" in printed[1].out
    predicted = [row["class"] for row in printed[-1].rows]
    assert (predicted == patients.disease[is_new]).mean() > 0.7  # the commoner class has 64%
    exec(code_block("own-table.md", "python"), variables := {})
    assert list(variables["model"].classify(variables["patients"])["class"]) == predicted
