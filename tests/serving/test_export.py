"""Each test follows docs/export.md: it exports by the guide's lines, and classifies by its functions."""

import re

import numpy as np
import pandas as pd
import pytest
import torch

import domainbed_drm as dg
from helpers import ROOT, make_images

ESTIMATOR, EXPORT, WITHOUT_US = re.findall(r"```python\n(.*?)```", (ROOT / "docs/export.md").read_text("utf-8"), re.S)
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


def assert_exports(model, inputs, prepare):
    exec(re.sub(r"^model = .*", "", EXPORT, flags=re.M), {"model": model, "X": inputs})
    exec(WITHOUT_US, guide := {})
    assert "domainbed_drm" not in WITHOUT_US
    for some in (inputs, inputs[:1]):
        classes, probabilities = guide["classify"](some, guide[prepare])
        assert probabilities == pytest.approx(model.predict_proba(some), abs=1e-4)
        assert classes.tolist() == model.classify(some)["class"].tolist()
    assert model.predict_proba(inputs).std(axis=0).max() > 1e-3


def table():
    stream = np.random.RandomState(0)
    x, ward = stream.randn(400, 2), stream.choice(["North", "South", None], 400)
    frame = pd.DataFrame({"Age": x[:, 0], "dose": np.where(x[:, 1] > 1, np.nan, x[:, 1]), "Ward": ward, "flat": 1})
    frame["seen"] = (pd.Timestamp("2020") + pd.to_timedelta(stream.randint(900, size=400), "D")).astype(str)
    frame["gene"], frame["smokes"] = stream.choice(["Aa", "AA"], 400), stream.rand(400) < 0.5
    label = np.digitize(x.sum(axis=1) + (ward == "North") + 0.3 * stream.randn(400), [0.5, 2])
    return frame.assign(label=label, domain=np.arange(400) % 3)


def fitted(algorithm, **hparams):
    frame = table()
    model = dg.fit_model(dataset=frame[:300], algorithm=algorithm, hparams=hparams, steps=5, output="m.pkl")
    return model, frame[300:].assign(Age=frame.Age + 0.5)


@pytest.mark.slow
def test_a_table_with_a_head_for_its_target():
    model, new = fitted("DRM_Pooled", class_balanced=True, linear_encoder=False)
    before = model.predict_proba(new)
    model.adapt(new, "target_head", labels=new.label.where(new.index < 330))
    assert np.abs(model.predict_proba(new) - before).max() > 0.01
    assert_exports(model, new, "prepare_rows")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "hparams", "variant"),
    [
        ("GradientBoosting", {"boosting_rounds": 5}, None),
        ("LogisticRegression", {}, "target_head"),
        ("DRM", {"linear_encoder": False}, None),
        ("DRM_Residual", {"linear_encoder": False}, None),
        ("DRM_Separate", {"linear_encoder": False}, "mix-full"),
    ],
)
def test_other_models_of_a_table(algorithm, hparams, variant):
    model, new = fitted(algorithm, **hparams)
    if variant:
        model.adapt(new, variant)
    assert_exports(model, new, "prepare_rows")


@pytest.mark.slow
def test_a_series():
    y = np.arange(90) % 2
    x = 5 + 3 * np.random.RandomState(0).randn(90, 3, 40) + y[:, None, None]
    model = dg.fit_model(dataset={"x": x, "y": y, "domain": np.arange(90) % 3}, steps=8, output="m.pkl")
    model.adapt(x[:20], "target_head", labels=y[:20])
    assert_exports(model, x[:20], "prepare_series")


@pytest.mark.slow
def test_an_image_with_a_frozen_backbone():
    files, labels, _ = zip(*make_images("photos", count=5), strict=True)
    files = [f"photos/{file}" for file in files]
    hparams = {"resnet18": True, "backbone_weights": "random", "freeze_backbone": True, "image_size": 32}
    model = dg.fit_model(dataset="folder:photos", algorithm="LogisticRegression", hparams=hparams, output="m.pkl")
    model.adapt(files, "target_head", labels=labels)
    assert sum(own.numel() for own in model.as_module().parameters()) > 11e6 > sum(map(torch.numel, model.parameters()))
    assert_exports(model, files, "prepare_images")


def test_the_module_is_a_copy_and_a_batchs_scope_is_refused():
    _, new = fitted("DRM", linear_encoder=False)
    model = dg.load_model("m.pkl", hparams={"drm_scope": "batch"})
    with pytest.raises(dg.InputError, match="scope batch"):
        model.as_module()
    model.adapt(new, "mix")
    module, x = model.as_module(), model.preprocessing(new)
    logits = model(x)
    model.adapt(new, "target_head", labels=new.label)
    assert torch.allclose(module(x), logits) and not torch.allclose(model(x), logits)
    assert all(own.requires_grad for own in model.parameters())


def test_the_guides_classifier(shared, tmp_path):
    (tmp_path / "heart.csv").symlink_to(shared / "data/heart.csv")
    exec(ESTIMATOR, guide := {})
    assert len(guide["scores"]) == 4 and guide["scores"].mean() > 0.7 and guide["probabilities"].shape[1] == 2
