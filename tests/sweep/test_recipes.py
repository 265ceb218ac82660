import re
from pathlib import Path

import pytest

from helpers import ROOT, make_images


@pytest.mark.parametrize("recipe", sorted((ROOT / "sweep").glob("*.toml")), ids=lambda path: path.stem)
def test_a_recipe_states_its_number_of_jobs(cli, recipe):
    make_images("datasets/OfficeCaltech", "abcd", count=1)
    patients = [f"{hospital},{n % 2},1,1,1,1,{200 + n}\n" for hospital in "abcd" for n in range(10)]
    Path("datasets/heart.csv").write_text("hospital,disease,cp,restecg,slope,thal,chol\n" + "".join(patients))
    stated = re.search(r"([\d,]+) jobs", recipe.read_text())[1]
    assert len(cli("sweep", "launch", "--recipe", recipe, "--dry_run").out.splitlines()) == int(stated.replace(",", ""))
    assert re.search(rf"\| `{recipe.name}` \|.* {stated} \|", (ROOT / "docs/sweeps.md").read_text())
