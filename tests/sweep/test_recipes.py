import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from helpers import ROOT, make_images

RECIPES = sorted(set((ROOT / "sweep").glob("*.toml")) - {ROOT / "sweep/suite.toml"})  # test_suite.py has its files


@pytest.mark.parametrize("recipe", RECIPES, ids=lambda path: path.stem)
def test_a_recipe_states_its_number_of_jobs(cli, recipe):
    make_images("datasets/OfficeCaltech", "abcd", count=1)
    patients = [f"{hospital},{n % 2},1,1,1,1,{200 + n}\n" for hospital in "abcd" for n in range(10)]
    Path("datasets/heart.csv").write_text("hospital,disease,cp,restecg,slope,thal,chol\n" + "".join(patients))
    Path("datasets/suite").mkdir()
    for name in ("activities", "activity_windows"):
        np.savez(f"datasets/suite/{name}", x=np.arange(300)[:, None], y=np.arange(300) % 2, domain=np.arange(300) // 10)
    rows = pd.DataFrame({"label": np.arange(40) % 2, "domain": np.arange(40) // 10})
    rows.assign(F1=range(40), speaker=np.arange(40) // 2).to_parquet("datasets/suite/vowels.parquet")
    rows[:30].assign(text=[f"sentence number {n}" for n in range(30)]).to_parquet("datasets/suite/sentences.parquet")
    stated = re.search(r"([\d,]+) jobs", recipe.read_text())[1]
    assert len(cli("sweep", "launch", "--recipe", recipe, "--dry_run").out.splitlines()) == int(stated.replace(",", ""))
    assert f"`{recipe.name}`" in (ROOT / "docs/sweeps.md").read_text()


@pytest.mark.parametrize("text", ["", "\ufeff\r\n", "# to do\n", "format_version = 2", "[hparams]", "workers = 2"])
def test_a_recipe_that_doesnt_say_what_to_run_is_refused(refused, text):
    Path("r.toml").write_text(text, encoding="utf-8")
    for command in ("launch", "delete_incomplete"):
        message = refused("sweep", command, "--recipe", "r.toml", "--output_dir", "out", "--dry_run")
        assert "the recipe r.toml" in message and "datasets or algorithms" in message


def test_flags_may_say_what_a_recipe_of_settings_runs(cli):
    Path("r.toml").write_text('n_trials = 1\nn_hparams = 1\nsingle_test_envs = true\noutput_dir = "out"')
    assert len(cli("sweep", "launch", "--recipe", "r.toml", "--algorithms", "ERM", "--dry_run").out.splitlines()) == 3
