"""What an earlier release wrote still opens, and its interface remains. Never rewrite the files in stored/."""

import json
import re
import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch

from domainbed_drm import load_model, load_results
from domainbed_drm.results.reading.pack import read_pack
from helpers import INLINE, ROOT, records, run_folders, status_counts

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


@pytest.mark.parametrize("held_out", [*(pytest.param(domain, marks=pytest.mark.slow) for domain in (0, 1)), 2])
def test_every_algorithm_gives_the_ids_and_numbers_of_the_first_release(cli, held_out):
    cli(
        "sweep",
        "launch",
        "--recipe",
        STORED / "every_algorithm.toml",
        "--skip_model_save",
        "--test_envs",
        held_out,
        *INLINE,
    )
    runs = [
        run for run in read_pack(STORED / "every_algorithm.pack") if run.records[0]["args"]["test_envs"] == [held_out]
    ]
    released = {Path(run.path).name: run.records for run in runs}
    assert sorted(released) == [folder.name for folder in run_folders("every")] and len(released) == 14
    for job_id, expected in released.items():
        for now, then in zip(records(f"every/{job_id}"), expected, strict=True):
            added = {"optimizer": "adam", "linear_encoder": False, "scale_features": True}
            added |= {"drm_selectors": []} if then["variants"] else {}
            assert now["hparams"] == then["hparams"] | added
            assert now["variants"].keys() >= then["variants"].keys()
            # They were equal to the last digit where they were made. Another CPU may turn a sample or a group. MMD's
            # training magnifies rounding, so that the release itself differs by 2 points between CPUs.
            tolerance = 0.04 if then["args"]["algorithm"] == "MMD" and then["step"] > 0 else 0.002
            for name, theirs in ({"": then} | then["variants"]).items():
                ours = now["variants"][name] if name else now
                numbers = {key: value for key, value in theirs.items() if key.endswith(("_acc", "loss"))}
                assert {key: ours[key] for key in numbers} == pytest.approx(
                    numbers, abs=tolerance + 0.06 * ("batch" in name)
                )


INTERFACE = json.loads((STORED / "interface.json").read_text())


@pytest.mark.parametrize("command", INTERFACE["flags"])
def test_the_released_flags_remain(cli, capfd, command):
    with pytest.raises(SystemExit):
        cli(*command.split(), "--help")
    assert set(re.findall(r"--\w+", capfd.readouterr().out)) >= set(INTERFACE["flags"][command].split())


def test_a_sweep_and_a_model_of_version_2(cli):
    shutil.copytree(ROOT / "tests/stored/2", ".", dirs_exist_ok=True)
    finished, interrupted = "out/0a7c97ac4e157b6480304322c95cb084", "out/bd78e5b6403cddf1d6ec5e97e486189d"
    cli("sweep", "launch", "--recipe", "recipe.toml", "--plugin", ROOT / "datasets/rotated_moons.py", "--workers", 1)
    assert "Resuming after 5 steps" in Path(interrupted, "out.txt").read_text()
    assert [record["loss"] for record in records(interrupted)] == pytest.approx([0.671193, 0.49696, 0.360955], abs=1e-4)
    assert records(interrupted)[-1]["variants"]["sma"]["env1_in_acc"] == pytest.approx(0.825, abs=0.003)
    weights, r2 = load_model(finished).adapt(torch.cartesian_prod(*[torch.linspace(-1, 1, 9)] * 2))
    assert [*weights.tolist(), r2] == pytest.approx([0.4984, 0.5016, 0.0115], abs=2e-4)


def test_metrics_and_evaluations_of_version_2():
    table = load_results(ROOT / "tests/stored/2/evaluated.pack").table("benchmark", "training_domain", "macro_f1")
    assert dict(table[["variant", "mean"]].values) == pytest.approx({"": 34.2973, "t3a": 32.6269, "diwa": 33.2572})


def test_a_sweep_of_version_3_scores_the_models_that_were_waiting(cli):
    shutil.copytree(ROOT / "tests/stored/3", ".", dirs_exist_ok=True)
    cli("sweep", "launch", "--recipe", "recipe.toml", *INLINE)
    assert "Resuming after 18 steps" in Path("out/d00d72cbd7352802abcc95ca17cffe55/out.txt").read_text()
    resumed, unbroken = (load_results(path).table("benchmark", "training_domain") for path in ("out", "whole.pack"))
    assert {"sma", "mix", "target_head@4"} < set(resumed["variant"]) and resumed["mean"].notna().all()
    pd.testing.assert_frame_equal(resumed, unbroken)


@pytest.mark.parametrize(
    ("file", "expected"), [("fitted.pkl", [0.10308, 0.84132, 0.05561]), ("adapted.pkl", [0.12708, 0.80441, 0.06851])]
)
def test_models_of_version_3_predict_as_they_did(file, expected):
    stored = ROOT / "tests/stored/3"
    assert load_model(stored / file).predict_proba(stored / "sites.csv")[0] == pytest.approx(expected, abs=2e-5)
