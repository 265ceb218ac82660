import importlib.util
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.linear_model import RidgeClassifier

import domainbed_drm as dg
from domainbed_drm.algorithms import FitsOnce, GradientBoosting, LogisticRegression, ScikitLearnClassifier
from domainbed_drm.testing import Unfit, check_algorithm
from helpers import INLINE, ROOT, StopAt, make_images, records, run_folders, split_domain, status, train, unavailable

OPTIONS = {"label": "y", "domain": "site"}
TABLE = {"dataset": "table:rows.csv", "dataset_options": OPTIONS, "hparams": {}}
FLAGS = ["--dataset_options", json.dumps(OPTIONS)]
SWEEP = ["sweep", "launch", "--datasets", "table:rows.csv", *FLAGS, "--output_dir", "out", "--skip_confirmation"]
SWEEP += ["--n_hparams", 2, "--n_trials", 1, "--steps", 9, "--checkpoint_freq", 2, "--test_envs", 0]


@pytest.fixture
def rows():
    random = np.random.RandomState(0)
    x = random.randn(300, 4)
    frame = pd.DataFrame(x).add_prefix("x").assign(y=x[:, 0] + x[:, 1] + random.randn(300) / 2 > 0, site=[*"abc"] * 100)
    frame.to_csv("rows.csv", index=False)
    return frame


@pytest.fixture
def skops():
    if not importlib.util.find_spec("skops"):
        unavailable("skops isn't installed")


def sample(classes):
    generator = torch.Generator().manual_seed(0)
    which = torch.randint(len(classes), (200,), generator=generator)
    return torch.randn(200, 5, generator=generator) + which[:, None] / 2, torch.tensor(classes)[which]


@pytest.mark.parametrize("classes", [[0, 1, 2, 3], [0, 2, 3], [1, 3]])
@pytest.mark.parametrize("cls", [LogisticRegression, GradientBoosting])
def test_the_probabilities_are_scikit_learns_whichever_classes_are_absent(cls, classes):
    x, y = sample(classes)
    if cls is GradientBoosting:
        x[::7, 2] = torch.nan
    model = cls((5,), 4, 2, {"boosting_rounds": 8, "boosting_leaf_samples": 5, "class_balanced": True})
    model.fit([(x[:50], y[:50]), (x[50:], y[50:])])
    new = torch.cat([x, 2 * x])
    expected = np.zeros((400, 4))
    expected[:, classes] = model.estimator().fit(x.double().numpy(), y.numpy()).predict_proba(new.double().numpy())
    np.testing.assert_allclose(model.predict(new).softmax(1).detach(), expected, atol=1e-5)


@pytest.mark.parametrize("cls", [LogisticRegression, GradientBoosting])
def test_a_single_class_is_predicted(cls):
    model, (x, y) = cls((5,), 3, 1, {}), sample([2])
    model.fit([(x, y)])
    assert model.predict(x).softmax(1)[:, 2].min() > 0.999


@pytest.mark.parametrize("name", ["LogisticRegression", "GradientBoosting"])
def test_a_run_has_one_record_of_no_steps_and_its_model_scores_the_same(rows, name):
    assert not train("run", StopAt(2), algorithm=name, **TABLE)
    assert train("run", algorithm=name, **TABLE)
    (record,) = records("run")
    assert record["args"].items() >= {"fits_once": True, "steps": None, "checkpoint_freq": None}.items()
    assert record["fit_time"] > 0 and not record.keys() & {"epoch", "step_time", "loss", "backbone"}
    assert "lr" not in record["hparams"] and record["env0_in_acc"] > 0.75
    test = rows[rows.site == "a"].iloc[split_domain(100, 0, 0, 0.2, True)["in"]]
    assert (dg.load_model("run").classify(test)["class"] == test.y).mean() == pytest.approx(record["env0_in_acc"])


def test_a_sweep_compares_them_with_erm_under_every_rule(cli, rows):
    flags = [*SWEEP, "--algorithms", "LogisticRegression", "--hooks", "sma", *INLINE]
    assert "LogisticRegression takes no steps for a hook to watch" in cli(*flags, "--algorithms", "ERM").err
    assert status(cli)["progress"] == 1 and len(run_folders()) == 12
    cli("sweep", "evaluate", "--output_dir", "out", "--algorithms", "LogisticRegression", "--adapters", "t3a", *INLINE)
    compared = cli("collect_results", "--input_dir", "out", "--table", "compare", "--format", "csv").rows
    found = {(row["selection"], row["variant"]) for row in compared if row["algorithm"] == "LogisticRegression"}
    assert found == {(rule, own) for rule in ("training_domain", "leave_one_out", "oracle") for own in ("", "t3a")}
    assert "differ" not in cli("collect_results", "--input_dir", "out").out

    cli(*flags, "--steps", 50)  # the steps are no part of its id
    assert len(list(Path("out").glob("*/done"))) == 12

    said = cli("fit", "--from_sweep", "out", "--algorithm", "LogisticRegression", "--output", "m.pkl").out
    assert said.startswith("Fitted LogisticRegression once.")
    predicted = cli("predict", "--model", "m.pkl", "rows.csv").rows
    assert np.mean([row["class"] == str(y) for row, y in zip(predicted, rows.y, strict=True)]) > 0.8


def test_halving_spares_them_and_no_weights_of_theirs_are_averaged(cli, refused, rows):
    cli(*SWEEP, "--algorithms", "GradientBoosting", "--halving", "--shared_start", *INLINE)
    assert status(cli)["done"] == 2
    evaluate = ["sweep", "evaluate", "--output_dir", "out", *INLINE, "--ensembles"]
    assert "fits once; use eoa" in refused(*evaluate, "diwa")
    assert "GradientBoosting+eoa" in cli(*evaluate, "eoa").out


def test_images_need_a_frozen_backbone(refused):
    flags = ["--datasets", "Debug28", "--algorithms", "LogisticRegression", "ERM", "--output_dir", "out"]
    assert "needs a table, arrays or frozen features" in refused("sweep", "launch", *flags, "--skip_confirmation")
    assert not run_folders()

    make_images("images", count=5)
    frozen = {"backbone": "timm/test_resnet", "backbone_weights": "random", "freeze_backbone": True, "image_size": 32}
    train("run", dataset="folder:images", algorithm="LogisticRegression", hparams=frozen | {"logistic_c": 1e6})
    (record,) = records("run")
    found = dg.load_model("run").classify("images/b")
    right = sum(f"/{name}/" in path for name, path in zip(found["class"], found.iloc[:, 0], strict=True))
    assert record["env1_in_acc"] == 1 and right == 8 + 2 * record["env1_out_acc"]


def test_the_example_wraps_another_classifier(cli, rows, skops):
    example = ROOT / "algorithms/random_forest.py"
    assert len(example.read_text().splitlines()) < 20
    flags = ["RandomForest", "--plugin", example, "--hparams", '{"forest_trees": 3}']
    assert cli("check", "algorithm", *flags).out.count("  ok  ") == 6
    cli("fit", "--dataset", "table:rows.csv", *FLAGS, "--output", "m.pkl", "--algorithm", *flags)
    assert (dg.load_model("m.pkl").classify(rows)["class"] == rows.y).mean() > 0.85


class Mine(RidgeClassifier):
    pass


def test_a_file_makes_only_the_types_that_the_class_trusts(skops):
    class Wrapped(ScikitLearnClassifier):
        def estimator(self):
            return Mine()

    trusting = type("Trusting", (Wrapped,), {"TRUSTED": [f"{__name__}.Mine"]})((5,), 4, 1, {})
    x, y = sample([1, 3])
    trusting.fit([(x, y)])
    assert trusting.predict(x).argmax(1).tolist() == Mine().fit(x.numpy(), y.numpy()).predict(x.numpy()).tolist()
    with pytest.raises(dg.InputError, match=r"TRUSTED = \[.*Mine"):
        Wrapped((5,), 4, 1, {}).load_state_dict(trusting.state_dict())


def test_the_check_finds_what_a_model_file_would_lack():
    class Forgets(FitsOnce):
        means = torch.zeros(4, 21)

        def fit(self, sources):
            x, y = sources[0]
            self.means = torch.stack([x[y == label].mean(0) for label in range(4)])

        def predict(self, x):
            return -torch.cdist(x, self.means)

    check_algorithm(LogisticRegression)
    with pytest.raises(Unfit, match="which its model file would lack"):
        check_algorithm(Forgets)


@pytest.mark.parametrize("declared", [False, True])
def test_what_a_model_file_would_lack_is_refused(rows, declared):
    @dg.register_algorithm
    class Centroids(FitsOnce):
        def __init__(self, *given):
            super().__init__(*given)
            if declared:
                self.means = torch.zeros(2, 4)

        def fit(self, sources):
            x, y = sources[0]
            self.means = torch.stack([x[y == label].mean(dim=0) for label in (0, 1)])

        def predict(self, x):
            return x @ self.means.T

    with pytest.raises(dg.InputError, match="Centroids keeps what it learns in a plain attribute"):
        train("run", algorithm="Centroids", **TABLE)


def test_of_two_baselines_the_longer_one_is_taken(cli, rows):
    for steps in (2, 11):
        cli(
            *SWEEP,
            "--algorithms",
            "ERM",
            "LogisticRegression",
            "--n_hparams",
            1,
            "--single_test_envs",
            "--steps",
            steps,
            *INLINE,
        )
    assert (
        "LogisticRegression is set against ERM [steps=11]"
        in cli("collect_results", "--input_dir", "out", "--table", "compare").out
    )
