from pathlib import Path

import pytest

from domainbed_drm.sweep.planning.jobs import make_jobs
from domainbed_drm.sweep.settling import sweep_options

SHARED = {"algorithms": ["ERM"], "n_hparams": 1, "n_trials": 1, "single_test_envs": True, "output_dir": "out"}
RECIPE = """datasets = ["PACS", "VLCS", "table:rows.csv"]
steps = 5
hparams = { lr = 0.5, weight_decay = 0.25 }
dataset_options = { domain = "site" }
[per_dataset.PACS]
steps = 7
test_envs = [1, 2]
hparams = { lr = 0.125 }
grid = { batch_size = [4, 8] }
[per_dataset."table:./rows.csv"]
dataset_options = { label = "ill" }
"""
PACS = {"steps": 7, "test_envs": [1, 2], "hparams": {"lr": 0.125, "weight_decay": 0.25}, "grid": {"batch_size": [4, 8]}}


@pytest.fixture(autouse=True)
def files():
    Path("r.toml").write_text(RECIPE)
    Path("rows.csv").write_text("site,ill,size\n" + "".join(f"{'abc'[n % 3]},{n % 2},{n * n / 7}\n" for n in range(60)))


def ids(**options):
    return {job.id for job in make_jobs(sweep_options(SHARED | options))}


def test_the_jobs_are_those_of_a_sweep_of_each_dataset():
    usual = {"steps": 5, "hparams": {"lr": 0.5, "weight_decay": 0.25}}
    table = ids(datasets="table:rows.csv", dataset_options={"domain": "site", "label": "ill"}, **usual)
    assert ids(recipe="r.toml") == ids(datasets="PACS", **PACS) | ids(datasets="VLCS", **usual) | table
    assert len(ids(recipe="r.toml")) == 4 + 4 + 3


def test_flags_override_it_and_may_run_a_part():
    flags = {"datasets": "PACS", "steps": 9, "test_envs": [0]}
    alone = ids(**flags, hparams=PACS["hparams"] | {"batch_size": 2})
    assert ids(recipe="r.toml", **flags, hparams={"batch_size": 2}) == alone and len(alone) == 1


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("PCAS = {}", "unknown dataset in per_dataset 'PCAS'"),
        ("PACS = 3", "in per_dataset, PACS: must be a JSON object"),
        ("PACS = { n_trials = 2 }", "in per_dataset, PACS: unknown key 'n_trials'"),
        ("PACS = { steps = 0 }", "in per_dataset, PACS: steps must be"),
        ("PACS = { hparams = { lrr = 1 } }", "lrr"),
        ("PACS = { grid = { lr = 1 } }", "needs a list"),
    ],
)
def test_mistakes_are_named(refused, entry, message):
    Path("r.toml").write_text(f'datasets = ["PACS"]\n[per_dataset]\n{entry}')
    assert message in refused("sweep", "launch", "--recipe", "r.toml", "--output_dir", "out", "--dry_run")
