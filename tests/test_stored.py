"""Files that an earlier release wrote still open. Never rewrite those in stored/."""

import shutil
from pathlib import Path

import pytest
import torch

from domainbed_drm import load_model
from helpers import ROOT, records, status_counts

STORED = ROOT / "tests/stored/1"
FINISHED, INTERRUPTED = "out/9b6a09bef8a013d8245c44933cd8aa17", "out/684c5933d98db6797fc65a29a0c6a0c0"


def test_a_sweep_of_version_1_goes_on_where_it_stood(cli):
    shutil.copytree(STORED, ".", dirs_exist_ok=True)
    assert status_counts(cli) == {"done": 1, "interrupted": 1, "not_launched": 1}
    cli("sweep", "launch", "--recipe", "recipe.toml", "--plugin", ROOT / "datasets/rotated_moons.py")
    assert status_counts(cli) == {"done": 3}
    assert records(FINISHED) == records(STORED / FINISHED)
    assert "Resuming after 4 steps" in Path(INTERRUPTED, "out.txt").read_text()
    unbroken = [0.666856, 0.547552, 0.411753]
    assert [record["loss"] for record in records(INTERRUPTED)] == pytest.approx(unbroken, abs=1e-4)


@pytest.mark.parametrize(
    ("selector", "logit"), [("pem", 1.167199), ("csm", 1.160710), ("l2sm", 1.157264), ("nnm", 1.166554)]
)
def test_a_model_of_version_1_predicts_as_it_did(selector, logit):
    model = load_model(STORED / FINISHED, hparams={"drm_selector": selector, "drm_gamma": 1})
    assert model.predict(torch.tensor([[1.0, -0.5]]))[0, 1].item() == pytest.approx(logit, abs=1e-5)
