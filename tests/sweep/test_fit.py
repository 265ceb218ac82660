import json
import re
import shutil
from copy import deepcopy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

import domainbed_drm as dg
from helpers import records, train

OPTIONS = {"label": "y", "domain": "site"}


def made_up(seed, rows, log_odds):
    random = np.random.RandomState(seed)
    x = random.randn(rows, 6)
    y = random.rand(rows) < 1 / (1 + np.exp(-log_odds(x)))
    return pd.DataFrame(x).add_prefix("x").assign(y=y.astype(int), site=random.choice(list("abc"), rows))


def rare(x):
    return x[:, 0] + 0.7 * x[:, 1] - 3.8


def crossed(x):
    return 4 * x[:, 0] * x[:, 1]


def fit(cli, table, *flags, options=OPTIONS):
    words = ["fit", "--dataset", f"table:{table}", "--dataset_options", json.dumps(options), "--output", "m.pkl"]
    return cli(*words, "--overwrite", *flags)


def auroc_of(file, frame, labels):
    found = dg.load_model(file).classify(frame)
    return roc_auc_score(labels, np.where(found["class"] == 1, found.confidence, 1 - found.confidence))


def row_of(text, name):
    return [float(cell.rstrip("%")) for cell in re.search(rf"^{name} +([\d. %]+)$", text, re.M)[1].split()]


def test_by_default_a_small_table_gets_the_logistic_regression_of_all_its_rows(cli):
    frame, new = made_up(0, 1200, rare), made_up(1, 5000, rare)
    frame.to_csv("t.csv", index=False)
    assert "Fitted LogisticRegression once" in fit(cli, "t.csv", "--refit").out
    theirs = LogisticRegression().fit(frame.filter(like="x"), frame.y).decision_function(new.filter(like="x"))
    assert auroc_of("m.pkl", new, new.y) == pytest.approx(roc_auc_score(new.y, theirs), abs=0.001)


@pytest.mark.parametrize("row", range(3))
def test_on_the_rare_outcome_it_is_level_with_a_logistic_regression_and_says_what_it_kept(cli, inputs, row):
    frame = pd.read_csv(inputs / "rare_outcome.csv")
    x = frame.drop(columns=["label", "domain"])
    is_new = frame.domain == frame.domain[row]
    frame[~is_new].to_csv("old.csv", index=False)
    text = fit(cli, "old.csv", "--algorithm", "ERM", options={}).out
    theirs = LogisticRegression().fit(x[~is_new], frame.label[~is_new]).decision_function(x[is_new])
    assert auroc_of("m.pkl", x[is_new], frame.label[is_new]) > roc_auc_score(frame.label[is_new], theirs) - 0.02

    kept, ended = map(int, re.search(r"Kept step (\d+) .* ended after (\d+) steps, since nothing", text).groups())
    assert 0 < kept == torch.load("m.pkl", weights_only=True)["step"] < ended < 2000
    (nll, *_, auroc, _), (flat_nll, *_, flat_auroc, _) = (
        row_of(text, "the model"),
        row_of(text, "a constant prediction"),
    )
    assert nll < flat_nll and auroc > 65 and flat_auroc == 50
    assert sorted(path.name for path in Path().glob("*m.pkl*")) == ["m.pkl"]


@pytest.mark.parametrize(("sizes", "offset"), [((2970, 15, 15), 1), ((20, 20, 20), 3.8)])
def test_neither_tiny_domains_nor_a_tiny_table_spoil_the_choice(cli, sizes, offset):
    frame, new = (made_up(seed, rows, lambda x: rare(x) + offset) for seed, rows in enumerate([sum(sizes), 5000]))
    frame.assign(site=np.repeat(list("abc"), sizes)).to_csv("t.csv", index=False)
    assert int(re.search(r"Kept step (\d+)", fit(cli, "t.csv", "--algorithm", "ERM").out)[1]) >= 50
    theirs = LogisticRegression().fit(frame.filter(like="x"), frame.y).decision_function(new.filter(like="x"))
    allowed = 0.02 if sum(sizes) > 1000 else 0.05  # it trains on 48 of the 60 rows
    assert auroc_of("m.pkl", new, new.y) > roc_auc_score(new.y, theirs) - allowed


def test_a_hook_learns_of_an_early_end(cli):
    ends = []

    @dg.register_hook("waits")
    class Waits(dg.Hook):
        def after_step(self, run):
            ends.extend([run.step] * (run.step == run.total_steps))

    made_up(0, 300, crossed).to_csv("t.csv", index=False)
    text = fit(cli, "t.csv", "--hooks", "waits", "swad", "--patience", 20, "--hparams", '{"linear_encoder": true}').out
    assert len(ends) == 1 and f"ended after {ends[0]} steps, since nothing" in text


def test_the_heart_table_gets_a_trained_model(cli, shared):
    text = fit(cli, shared / "data/heart.csv", options={"label": "disease", "domain": "hospital"}).out
    assert row_of(text, "the model")[0] < 0.8 * row_of(text, "a constant prediction")[0]


def test_the_network_is_kept_where_no_line_parts_the_classes(cli):
    made_up(0, 1500, crossed).to_csv("t.csv", index=False)
    assert "of the network" in fit(cli, "t.csv", "--steps", 200).out
    new = made_up(1, 1000, crossed)
    assert auroc_of("m.pkl", new, new.y) > 0.8
    made_up(0, 300, rare).to_csv("t.csv", index=False)
    assert "no better than a constant" in fit(cli, "t.csv", "--algorithm", "ERM", "--steps", 1).err


def test_select_by_and_hooks_choose_the_model(cli, refused):
    made_up(0, 1500, rare).to_csv("t.csv", index=False)
    flags = ["--hparams", '{"linear_encoder": false}', "--steps", 150]
    by_metric = {name: fit(cli, "t.csv", *flags, "--select_by", name).out for name in ("nll", "auroc")}
    assert "the best auroc" in by_metric["auroc"]
    assert row_of(by_metric["auroc"], "the model")[0] >= row_of(by_metric["nll"], "the model")[3]
    assert row_of(by_metric["auroc"], "the model")[1] >= row_of(by_metric["nll"], "the model")[0]

    @dg.register_hook("perfect")
    class Perfect(dg.Hook):
        def models(self):
            copy = deepcopy(self.algorithm)
            copy.load_state_dict(torch.load("trained.pkl", weights_only=True)["model_dict"])
            return {"perfect": copy}

    shutil.copy("m.pkl", "trained.pkl")
    slow = ["--hparams", '{"linear_encoder": false, "lr": 1e-9}', "--steps", 2]
    assert "of the network with perfect" in fit(cli, "t.csv", *slow, "--hooks", "perfect").out
    new = made_up(1, 1000, rare)
    assert auroc_of("m.pkl", new, new.y) == auroc_of("trained.pkl", new, new.y)
    assert "Did you mean auroc" in refused("fit", "--dataset", "Debug28", "--output", "n.pkl", "--select_by", "AUROC")


def test_a_run_records_what_ran_and_a_constants_scores():
    frame = made_up(0, 1500, rare)
    frame.to_csv("t.csv", index=False)
    train("run", dataset="table:t.csv", dataset_options=OPTIONS, hparams={})
    last = records("run")[-1]
    assert last["backbone"] == last["hparams"]["backbone"] == "mlp"
    held_out = last["constant"]["env0_in"]
    assert held_out["accuracy"] == pytest.approx(1 - frame.y[frame.site == "a"].mean(), abs=0.015)
    assert (held_out["auroc"], held_out["balanced_accuracy"]) == (0.5, 0.5)


def test_a_runs_folder_gives_the_selected_model_and_its_file_no_path(cli, tmp_path):
    made_up(0, 300, lambda x: 0 * x[:, 0]).assign(ssn="secret").to_csv("t.csv", index=False)
    table, options = f"table:{tmp_path / 't.csv'}", OPTIONS | {"ignore": ["ssn"]}
    dg.train_run(dataset=table, dataset_options=options, output_dir=tmp_path / "run", steps=41, checkpoint_freq=4)
    best = max(records("run"), key=lambda record: record["env1_out_acc"] + record["env2_out_acc"])["step"]
    assert best == torch.load("run/model_best.pkl", weights_only=True)["step"] < 40
    x = torch.randn(5, 6)
    from_folder, selected, last = (
        dg.load_model(f"run/{name}").predict(x) for name in ("", "model_best.pkl", "model.pkl")
    )
    assert torch.equal(from_folder, selected) and not torch.equal(from_folder, last)
    for file in Path("run").glob("*.pkl"):
        assert not re.search(f"secret|{tmp_path.name}".encode(), file.read_bytes())
