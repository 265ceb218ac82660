import pickle
import random
import tempfile
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import sklearn
import torch
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV, GroupKFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import domainbed_drm as dg

pytestmark = pytest.mark.filterwarnings("ignore:.*no better than a constant")
LINEAR = dg.DomainClassifier("LogisticRegression", refit=False)


def sample(rows=150):
    stream = np.random.RandomState(0)
    x = stream.randn(rows, 3)
    return x, (x[:, 0] + 0.5 * stream.randn(rows) > 0).astype(int), np.arange(rows) % 3


@pytest.mark.slow
def test_it_passes_scikit_learns_checks():
    results = check_estimator(LINEAR, on_fail=None, on_skip=None)
    assert {own["check_name"]: own["exception"] for own in results if own["status"] == "failed"} == {}
    assert len(results) > 40


def test_a_frame_is_fitted_quietly_and_without_a_trace(capfd, monkeypatch, tmp_path):
    x, y, domains = sample()
    frame = pd.DataFrame({"label": x[:, 0], "y": np.where(x[:, 1] > 1, np.nan, x[:, 1]), "who": np.arange(150) // 2})
    frame = frame.assign(ward=pd.Categorical(np.where(x[:, 2] > 0, "a", None))).set_axis(np.arange(150) % 7)
    names = np.array(["NA", "unknown"])[y]
    options = {"dataset_options": {"subject": "who"}, "steps": 20, "hparams": {"linear_encoder": True}}
    clf = dg.DomainClassifier("DRM_Residual", **options)
    torch.optim.Adam([torch.zeros(1)])  # the first one makes a folder of torch's
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))

    def streams():
        return pickle.dumps([random.getstate(), np.random.get_state(), torch.get_rng_state().numpy()])

    before = streams()
    with warnings.catch_warnings(action="error"):
        assert clf.fit(frame, names, sample_domain=domains).score(frame, names) > 0.75
        first = clf.predict_proba(frame)
        assert clf.adapt(frame, np.where(np.arange(150) < 30, names, None)) is clf
        adapted = clf.predict_proba(frame.drop(columns="who").iloc[:, ::-1])
        assert (pickle.loads(pickle.dumps(clf)).predict_proba(frame) == adapted).all() and (adapted != first).any()
    assert streams() == before and capfd.readouterr() == ("", "") and not list(Path().iterdir())
    assert (clone(clf).fit(frame, names, sample_domain=domains).predict_proba(frame) == first).all()
    assert clf.model_.classify(frame)["class"].tolist() == clf.predict(frame).tolist()
    with pytest.raises(ValueError, match="the column 'ward' is missing"):
        clf.predict(frame.drop(columns="ward"))
    with pytest.warns(UserWarning, match="didn't learn the categories"):
        clf.predict(frame.assign(ward="z"))


@pytest.mark.parametrize("routing", [True, False])
def test_domains_reach_it_through_a_pipeline_and_a_search(routing):
    x, y, domains = sample()
    grid = {"domainclassifier__hparams": [{"logistic_c": 1e-9}, {"logistic_c": 1}]}
    name = "sample_domain" if routing else "domainclassifier__sample_domain"
    with sklearn.config_context(enable_metadata_routing=routing):
        pipeline = make_pipeline(StandardScaler(), LINEAR)
        search = GridSearchCV(pipeline, grid, cv=GroupKFold(2), scoring=None if routing else "neg_log_loss")
        search.fit(x, y, groups=domains, **{name: domains + 5})
    assert search.best_index_ == 1 and search.best_estimator_[-1].model_.sources == ["5", "6", "7"]


def test_a_negative_domain_is_a_target_whose_labels_are_never_read():
    x, _, domains = sample(300)
    y, is_target = (x[:, 0] > 0).astype(int), domains == 2
    domains[is_target], x[is_target] = -2, x[is_target] + 0.5
    apart = clone(LINEAR).fit(x[~is_target], y[~is_target], sample_domain=domains[~is_target])
    unadapted, expected = apart.predict_proba(x), apart.adapt(x[is_target], [-1] * 100).predict_proba(x)
    assert (expected != unadapted).any()
    for labels in (y, np.where(is_target, -1, y)):
        assert (clone(LINEAR).fit(x, labels, sample_domain=domains).predict_proba(x) == expected).all()
    with pytest.raises(ValueError, match="only one"):
        clone(LINEAR).fit(x, y, sample_domain=np.where(domains == 1, -1, domains))


def test_what_marks_a_gap_in_x_may_name_a_domain():
    x, y, domains = sample()
    x[:9, 1], domains = -9999, np.array([0, 1, 9999])[domains]
    with pytest.raises(ValueError, match=r"^-9999 in the column"):  # and not in a temporary file
        clone(LINEAR).fit(x, y, sample_domain=domains)
    clf = clone(LINEAR).set_params(dataset_options={"missing": [0, -9999]}).fit(x, y, sample_domain=domains)
    assert clf.model_.sources == ["0", "1", "9999"] and len(clf.model_.preparation()["flagged"]) == 1


def test_many_classes_keep_their_order_and_type_without_any_domain():
    y = np.arange(360) % 12 - 1
    x = np.eye(12)[y] + 0.1 * np.random.RandomState(0).randn(360, 12)
    clf = clone(LINEAR).fit(x, y)
    assert (clf.classes_[clf.predict_proba(x).argmax(axis=1)] == y).all()
    assert np.abs(clf.predict_proba(x).sum(axis=1) - 1).max() < 1e-12  # or log_loss would warn
    clf.model_.save("m.pkl")
    assert dg.load_model("m.pkl").classify(x)["class"].tolist() == y.tolist()
