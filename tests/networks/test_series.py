import numpy as np
import pytest
import torch

from domainbed_drm import InputError, load_model
from domainbed_drm.core.spec.input_kinds import InputShape
from domainbed_drm.datasets.series import SeriesEncoding, as_series, fingerprints
from domainbed_drm.networks import Featurizer, SeriesCNN, SmallMLP
from domainbed_drm.runtime.averaging import batch_norms
from helpers import records, train

X = np.random.RandomState(0).randn(6, 3, 20) * [[1], [50], [0]] + [[0], [900], [0.1]]


@pytest.mark.parametrize("steps", [2, 17, 1000])
def test_the_network_takes_any_length_and_has_batch_norm(steps):
    encoder = Featurizer((3, steps), {"backbone": "cnn1d"})
    assert encoder(torch.randn(2, 3, steps)).shape == (2, encoder.n_outputs) and len(batch_norms(encoder)) >= 3


@pytest.mark.parametrize("backbone", ["auto", "cnn"])
def test_a_plugins_matrices_keep_their_mlp(backbone):
    assert type(Featurizer((3, 64), {"backbone": backbone})) is SmallMLP
    assert type(Featurizer(InputShape((3, 64), "series"), {"backbone": backbone})) is SeriesCNN


def test_each_channel_is_scaled_by_the_samples_that_were_fitted():
    scale = SeriesEncoding.fitted(as_series(X[:4]))
    scaled = scale.prepared(X)
    assert scaled.dtype == np.float32 and scaled[:4].mean(axis=(0, 2)) == pytest.approx([0, 0, 0], abs=1e-5)
    assert scaled[:4].std(axis=(0, 2)) == pytest.approx([1, 1, 0], abs=1e-5)
    assert np.array_equal(scale.prepared(X[5:]), scaled[5:])
    for wrong, message in ((X.transpose(0, 2, 1), "transpose"), (X[:, :, :9], "20 steps, not 9"), (X[0], "must be")):
        with pytest.raises(InputError, match=message):
            scale.prepared(wrong)


def test_time_before_channels_gets_a_question_and_gaps_are_named():
    with pytest.raises(InputError, match=r"really 20 channels of 3 steps each\?"):
        as_series(X.transpose(0, 2, 1))
    assert as_series(X.transpose(0, 2, 1), channels=20).shape == (6, 20, 3)
    with pytest.raises(InputError, match="at the indices 4;"):
        as_series(np.where(X[4, 0, 7] == X, np.nan, X))


def test_a_file_of_series_trains_and_classifies_raw_arrays(inputs):
    train("run", dataset=f"arrays:{inputs / 'series.npz'}", hparams={"batch_size": 8}, steps=1)
    model, x = load_model("run"), np.load(inputs / "series.npz")["x"]
    assert type(model.featurizer) is SeriesCNN
    assert model.classify(x).confidence[:2].tolist() == pytest.approx(model.classify(x[:2]).confidence.tolist())


def test_bn_and_tent_undo_a_sensors_offset_which_the_scaling_never_sees():
    y, domain = np.arange(240) % 2, np.arange(240) // 80
    x = np.random.RandomState(0).randn(240, 1, 8) / 4 + (y + 3 * (domain == 0))[:, None, None]
    np.savez("x.npz", x=x, y=y, domain=domain)
    options = {"hparams": {"batch_size": 8}, "steps": 20, "checkpoint_freq": 20, "adapters": ("bn", "tent")}
    train("run", dataset="arrays:x.npz", **options)
    last = records("run")[-1]
    assert last["env0_in_acc"] < 0.6 and all(last["variants"][own]["env0_in_acc"] > 0.9 for own in ("bn", "tent"))
    assert load_model("run").preprocessing.encoding.channel_means == pytest.approx([0.5], abs=0.1)


def test_only_copies_share_a_fingerprint():
    marks = fingerprints(as_series([X[0], X[1], X[0], 0 * X[0], -0 * X[1]]))
    assert [marks.index(mark) for mark in marks] == [0, 1, 0, 3, 3]
