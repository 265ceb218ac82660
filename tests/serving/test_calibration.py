import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import balanced_accuracy_score, log_loss

import domainbed_drm as dg
from domainbed_drm.serving.calibration import fitted_calibration
from domainbed_drm.serving.model_file import read_model_file


def rare(seed, rows):
    stream = np.random.RandomState(seed)
    x = stream.randn(rows, 3)
    label = stream.rand(rows) < 1 / (1 + np.exp(3 - 1.5 * x[:, 0]))
    return pd.DataFrame(x).add_prefix("x").assign(label=label * 1, domain=np.arange(rows) % 3)


def drawn(rows, seed=0):
    generator = torch.Generator().manual_seed(seed)
    logits = 2 * torch.randn(rows, 3, generator=generator)
    return logits, torch.multinomial(logits.softmax(dim=1), 1, generator=generator)[:, 0]


def test_it_undoes_a_temperature_and_a_bias():
    logits, labels = drawn(5000)
    distorted = 3 * logits + torch.tensor([4.0, 0, -2])
    calibration = fitted_calibration(distorted, labels, torch.zeros(3))
    assert (calibration(distorted).softmax(dim=1) - logits.softmax(dim=1)).abs().max() < 0.05


def test_few_samples_mostly_leave_a_calibrated_model_alone_and_no_error_makes_none_certain():
    temperatures = [fitted_calibration(*drawn(40, seed), torch.zeros(3)).temperature for seed in range(21)]
    assert np.median(np.abs(np.log(temperatures))) < 0.05
    logits = torch.tensor([[1.0, 0], [0, 1]] * 5)
    assert 0.85 < fitted_calibration(logits, logits.argmax(dim=1), torch.zeros(2))(logits).softmax(1).max() < 0.96


@pytest.mark.parametrize(
    ("algorithm", "hparams"), [("LogisticRegression", {}), ("DRM_Residual", {"linear_encoder": True})]
)
def test_a_balanced_model_gives_real_frequencies_and_still_names_the_rare_class(cli, algorithm, hparams):
    hparams = hparams | {"class_balanced": True}
    model = dg.fit_model(dataset=rare(0, 2000), algorithm=algorithm, hparams=hparams, steps=51, output="m.pkl")
    new = rare(1, 4000)
    probabilities = model.predict_proba(new)
    assert probabilities[:, 1].mean() == pytest.approx(new.label.mean(), abs=0.02)
    assert balanced_accuracy_score(new.label, model.classify(new)["class"]) > 0.72

    new[:9].to_csv("new.csv", index=False)
    rows = cli("predict", "--model", "m.pkl", "new.csv", "--probabilities").rows
    assert [[float(row["p_0"]), float(row["p_1"])] for row in rows] == pytest.approx(probabilities[:9], abs=1e-5)
    assert all(row["confidence"] == row[f"p_{row['class']}"] for row in rows)

    model.adapt(new, "target_head", labels=new.label.where(new.index < 300))
    assert model.predict_proba(new)[:, 1].mean() == pytest.approx(new.label.mean(), abs=0.03)


def test_a_head_for_the_target_has_the_temperature_once():
    model = dg.fit_model(
        dataset=rare(0, 1500), algorithm="LogisticRegression", hparams={"logistic_c": 0.01}, output="m.pkl"
    )
    new = rare(1, 500)
    calibrated = model.predict_proba(new)
    model.adapt(new, "target_head")
    assert read_model_file("m.pkl")["calibration"]["temperature"] > 1.3
    assert model.predict_proba(new) == pytest.approx(calibrated, abs=1e-5)


def test_refit_learns_from_all_rows_and_keeps_what_validation_found():
    frame, new = rare(0, 1000), rare(1, 3000)
    options = {"dataset": frame, "algorithm": "GradientBoosting", "hparams": {"boosting_rounds": 60}}
    first, again = dg.fit_model(**options, output="a.pkl"), dg.fit_model(**options, refit=True, output="b.pkl")
    assert again.preparation()["scales"]["x0"][0] == pytest.approx(frame.x0.mean())
    assert first.preparation()["scales"]["x0"][0] != pytest.approx(frame.x0.mean())
    temperatures = {read_model_file(file)["calibration"]["temperature"] for file in ("a.pkl", "b.pkl")}
    assert len(temperatures) == 1 and temperatures.pop() < 0.8
    raw = again.algorithm.predict(again.preprocessing(new)).softmax(dim=1).detach().double()
    assert log_loss(new.label, again.predict_proba(new)) < log_loss(new.label, raw / raw.sum(1, keepdim=True)) - 0.01


def test_refit_shows_no_score_on_samples_that_it_has_trained_on(cli):
    rare(0, 200).to_csv("rows.csv", index=False)
    flags = ["--dataset", "table:rows.csv", "--algorithm", "LogisticRegression", "--refit", "--output", "m.pkl"]
    first, again = cli("fit", *flags).err.split("again, on all samples")
    assert "validation nll" in first and "validation" not in again


def test_a_refitted_mixture_keeps_its_step_and_separation_and_adapts(refused):
    frame = rare(0, 600)
    frame["x1"] += 3 * frame.domain
    frame["label"] = (frame.x0 * (frame.domain - 0.9) > 0) * 1
    options = {"dataset": frame, "algorithm": "DRM", "hparams": {"linear_encoder": True}, "steps": 61}
    dg.fit_model(**options, output="a.pkl")
    model = dg.fit_model(**options, refit=True, output="b.pkl")
    first, again = read_model_file("a.pkl"), read_model_file("b.pkl")
    assert first["step"] == again["step"] and first["head_checksum"] != again["head_checksum"]
    for name in ("temperature", "separation"):
        assert first["source_summary"][name] == again["source_summary"][name]
    assert model.adapt(frame[frame.domain == 0], "mix").weights.argmax() == 0
    assert "swad" in refused("fit", "--dataset", "Debug28", "--hooks", "swad", "--refit", "--output", "c.pkl")


def test_the_usual_mistakes_get_plain_messages():
    frame = rare(0, 200)
    model = dg.fit_model(dataset=frame, algorithm="LogisticRegression", output="m.pkl")
    mistakes = {
        "no DataFrame; give raw inputs to classify": lambda: model.predict(frame),
        "no list": lambda: model([[1, 2, 3]]),
        r"shape \(samples, 3\), and not \(4, 2\)": lambda: model.predict(torch.zeros(4, 2)),
        r'write adapt\(inputs, "target_head", labels=labels\)': lambda: model.adapt(frame, frame.label),
        "only target_head takes labels": lambda: model.adapt(frame, labels=frame.label),
        "target_head takes only labels": lambda: model.adapt(frame, "target_head", y=frame.label),
        "Did you mean target_head": lambda: model.adapt(frame, "target-head"),
        "try the variant target_head": lambda: model.adapt(frame),
        "the column 'x1' is missing": lambda: model.predict_proba(frame.drop(columns="x1")),
    }
    for message, mistake in mistakes.items():
        with pytest.raises(dg.InputError, match=message):
            mistake()
    with pytest.raises(AttributeError, match="DomainClassifier"):
        model.fit(frame, frame.label)
