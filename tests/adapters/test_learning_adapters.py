"""Each is set against the same arithmetic, written out in numpy."""

import numpy as np
import pytest
import torch
from torch import nn

from domainbed_drm import Adapter, Hparam, InputError, register_adapter, register_backbone, register_dataset
from domainbed_drm.adapters.base import build_adapter, settings_to_try
from domainbed_drm.adapters.batch_norm import BatchStatistics, Tent
from domainbed_drm.adapters.retrain import Retrain
from domainbed_drm.datasets import MultipleDomainDataset, TensorDomain
from helpers import TINY, build, minibatches, records, train


def softmax(logits):
    weights = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)


def entropies(logits):
    return -(softmax(logits) * np.log(softmax(logits))).sum(axis=-1)


def array(tensor):
    return tensor.detach().double().numpy()


@pytest.fixture
def normed():
    @register_backbone("normed")
    class Normed(nn.Sequential):
        def __init__(self, shape):
            super().__init__(nn.Flatten(), nn.Linear(int(np.prod(shape)), 5), nn.BatchNorm1d(5))

    return build("ERM", backbone="normed").eval()


def normalised(model, x):
    hidden = array(model.featurizer.network[1](x.flatten(1)))
    return (hidden - hidden.mean(axis=0)) / np.sqrt(hidden.var(axis=0) + 1e-5)


def test_bn_uses_each_batchs_own_statistics_and_keeps_none(normed):
    adapter = build_adapter(BatchStatistics, normed, normed.hparams)
    for x, _ in minibatches(0):
        expected = normalised(normed, x) @ array(normed.classifier.weight).T + array(normed.classifier.bias)
        assert array(adapter.predict(x)) == pytest.approx(expected, abs=1e-5)
    assert torch.equal(adapter.predict(x[:1]), normed.predict(x[:1]))


def test_tent_predicts_and_then_steps_down_the_entropy(normed):
    (first, _), (second, _), _ = minibatches(0)
    weight, bias = array(normed.classifier.weight), array(normed.classifier.bias)

    def logits(x, affine):
        return (normalised(normed, x) * affine[:5] + affine[5:]) @ weight.T + bias

    start = np.repeat([1.0, 0.0], 5)
    slopes = [
        (entropies(logits(first, start + e)) - entropies(logits(first, start - e))).mean() for e in 1e-5 * np.eye(10)
    ]
    stepped = start - 0.1 * np.sign(slopes)  # Adam's first step

    settings = {"lr": 0.01, "tent_lr_factor": 10}
    adapter = build_adapter(Tent, normed, settings)
    assert array(adapter.predict(first)) == pytest.approx(logits(first, start), abs=1e-5)
    assert array(adapter.predict(second)) == pytest.approx(logits(second, stepped), abs=1e-4)
    twice = build_adapter(Tent, normed, settings | {"tent_steps": 2})
    assert array(twice.predict(first)) == pytest.approx(logits(first, stepped), abs=1e-4)


@pytest.mark.parametrize(("labels", "gamma"), [("own", "inf"), ("pooled", 0), ("mean", 1), ("drm", 5)])
def test_retrain_steps_the_heads_toward_their_sure_labels(labels, gamma):
    model = build("DRM_Pooled", domains=2).eval()
    for head in model.heads:
        nn.init.normal_(head.weight, std=2)
    (first, _), (second, _), _ = minibatches(0, size=32)
    heads = np.stack([np.c_[array(head.weight), array(head.bias)] for head in model.heads])

    def features(x):
        return np.c_[array(model.featurizer(x)), np.ones(len(x))]

    def mixed(x, heads):
        logits = features(x) @ heads[:2].transpose(0, 2, 1)
        doubt = entropies(logits)
        weights = doubt == doubt.min(axis=0) if gamma == "inf" else doubt**-gamma
        return (weights[..., None] * softmax(logits)).sum(axis=0) / weights.sum(axis=0)[:, None]

    own = softmax(features(first) @ heads.transpose(0, 2, 1))
    teachers = {"own": own, "pooled": own[2], "mean": own.mean(axis=0), "drm": mixed(first, heads)}[labels]
    threshold = np.median(teachers.max(axis=-1))
    stepped = heads.copy()
    for k, teacher in enumerate(np.broadcast_to(teachers, own.shape)):
        sure = teacher.max(axis=1) > threshold
        assert 0 < sure.sum() < 32
        gradient = (own[k] - np.eye(4)[teacher.argmax(axis=1)])[sure].T @ features(first)[sure] / sure.sum()
        stepped[k] -= 0.05 * gradient / (np.abs(gradient) + 1e-8)

    settings = {"lr": 0.05, "retrain_threshold": threshold, "retrain_labels": labels, "retrain_gamma": gamma}
    adapter = build_adapter(Retrain, model, settings)
    assert np.exp(array(adapter.predict(first))) == pytest.approx(mixed(first, heads), abs=1e-4)
    assert np.exp(array(adapter.predict(second))) == pytest.approx(mixed(second, stepped), abs=1e-3)

    idle = build_adapter(Retrain, model, settings | {"retrain_threshold": 1.1})
    idle.predict(first)
    assert np.exp(array(idle.predict(second))) == pytest.approx(mixed(second, heads), abs=1e-4)


@pytest.mark.parametrize(("name", "cause"), [("tent", "has none"), ("bn", "has none"), ("retrain", "ERM isn't one")])
def test_nothing_to_adapt_is_said_before_any_work(refused, name, cause):
    assert cause in refused("sweep", "launch", *TINY, "--algorithms", "ERM", "--adapters", name)
    with pytest.raises(InputError, match=cause):
        train("run", adapters=(name,))


def test_the_sources_validation_data_alone_chooses_an_adapters_setting():
    @register_adapter("always")
    class Always(Adapter):
        HPARAMS = {"answer": Hparam(0, candidates=(0, 1, 2))}

        def predict(self, x):
            return torch.eye(3)[[self.hparams["answer"]] * len(x)]

    @register_dataset
    class Lopsided(MultipleDomainDataset):
        ENVIRONMENTS, SMALL_IMAGES, input_shape, num_classes = ["a", "b", "c"], True, (2,), 3

        def __init__(self, *_):
            self.datasets = [TensorDomain(torch.zeros(10, 2), torch.full((10,), label)) for label in (2, 1, 1)]

    train("run", dataset="Lopsided", adapters=("always",), steps=1)
    (record,) = records("run")
    assert record["chosen_by_validation"] == {"always": {"answer": 1}} and "answer" not in record["hparams"]
    assert record["variants"]["always"]["env0_in_acc"] == 0
    train("fixed", dataset="Lopsided", adapters=("always",), steps=1, hparams={"backbone": "mlp", "answer": 0})
    assert records("fixed")[0]["variants"]["always"]["env1_out_acc"] == 0


def test_a_drawn_hyperparameter_is_tried_where_no_run_has_drawn_it():
    class Mine(Adapter):
        HPARAMS = {"a": Hparam(1, candidates=(2, 1)), "b": Hparam("x", lambda r: r.choice(["y"])), "c": Hparam(0)}

    assert settings_to_try(Mine, {}) == [{"a": a, "b": b} for b in "xy" for a in (1, 2)]
    assert settings_to_try(Mine, {"b": "y", "a": 5}) == [{}]
