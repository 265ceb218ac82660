import copy

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import domainbed_drm as dg
from domainbed_drm.algorithms import ERM
from domainbed_drm.datasets import MultipleDomainDataset
from domainbed_drm.networks import SeriesCNN, SmallMLP
from domainbed_drm.serving.model_file import read_model_file
from helpers import ROOT, records, same_tensors, train, weights

IMAGES = torch.rand(70, 3, 28, 28, generator=torch.Generator().manual_seed(0))


def register_samples(x, kind=""):
    """A dataset whose label says whether a sample's first value is odd."""

    @dg.register_dataset
    class Samples(MultipleDomainDataset):
        ENVIRONMENTS, SMALL_IMAGES, INPUT_KIND = ["a", "b", "c"], True, kind
        input_shape, num_classes = x.shape[1:], 2

        def __init__(self, root, test_envs, hparams):
            self.datasets = [TensorDataset(own, own.flatten(1)[:, 0].long() % 2) for own in x.chunk(3)]


def test_a_model_is_a_torch_module_with_the_keys_of_its_file():
    train("run", algorithm="DRM", steps=1)
    model = dg.load_model("run/model.pkl")
    assert type(model) is dg.Model and not any(module.training for module in model.modules())
    assert torch.equal(model(IMAGES), model.algorithm.predict(IMAGES)) and model.head_logits(IMAGES).shape == (2, 70, 2)
    assert same_tensors(model.state_dict(), weights("run"))

    twin = copy.deepcopy(model)
    for parameter in twin.parameters():
        nn.init.zeros_(parameter)
    assert type(twin) is dg.Model and not twin(IMAGES).any() and model(IMAGES).any()
    nn.Sequential(twin).load_state_dict(nn.Sequential(model).state_dict())
    assert torch.equal(twin(IMAGES), model(IMAGES))
    assert twin.train().algorithm.training and twin.double()(IMAGES.double()).dtype == torch.double


def test_a_plugins_attributes_are_read_and_set_through_the_model():
    @dg.register_algorithm
    class Tempered(ERM):
        temperature, classes = 1.0, "its own"

        def predict(self, x):
            return super().predict(x) / self.temperature

        def adapt(self, x, *, by):
            self.temperature = by * len(x)

    train("run", algorithm="Tempered", steps=1)
    model = dg.load_model("run")
    logits = model.predict(IMAGES)
    model.temperature = 2.0
    assert torch.equal(model.predict(IMAGES), logits / 2)
    model.adapt(IMAGES[:2], by=2)
    assert model.temperature == 4 and (model.classes, model.algorithm.classes) == (["0", "1"], "its own")
    assert not hasattr(model, "head_logits")


@pytest.mark.parametrize("algorithm", ["DRM_Pooled", "LogisticRegression"])
def test_probabilities_agree_with_classify(algorithm):
    stream = np.random.RandomState(0)
    table = pd.DataFrame({"x": stream.randn(90), "domain": np.arange(90) % 3})
    table.assign(label=table.x > 0).to_csv("t.csv", index=False)
    train("run", dataset="table:t.csv", algorithm=algorithm, hparams={})
    model = dg.load_model("run")
    probabilities, found = model.predict_proba(table), model.classify(table)
    assert probabilities == pytest.approx(model(model.preprocessing(table)).softmax(1).detach().numpy())
    assert found["class"].tolist() == [model.classes[place] for place in probabilities.argmax(1)]
    heads = ["weight_1", "weight_2", "weight_pooled"] * (algorithm == "DRM_Pooled")
    assert list(found) == ["class", "confidence", *heads] and model.classes == [False, True]
    with pytest.raises(dg.InputError, match="give raw inputs to classify"):
        model.predict(table)


def test_integers_reach_a_backbone_as_integers():
    tokens = torch.randint(6, (120, 4), generator=torch.Generator().manual_seed(0))
    register_samples(tokens)

    @dg.register_backbone("embedding")
    class Embedding(nn.Sequential):
        def __init__(self, input_shape):
            super().__init__(nn.Embedding(6, 8), nn.Flatten())

    for frozen in (False, True):
        hparams = {"backbone": "embedding", "freeze_backbone": frozen, "lr": 0.03}
        train(f"run{frozen}", dataset="Samples", hparams=hparams, steps=40, checkpoint_freq=40)
        found = dg.load_model(f"run{frozen}/model.pkl").classify(tokens)
        assert (found["class"].astype(int) == tokens[:, 0].numpy() % 2).mean() > 0.9
    with pytest.raises(dg.InputError, match="register a backbone that embeds them"):
        train("mlp", dataset="Samples")


@pytest.mark.parametrize(
    ("shape", "stated", "kind", "encoder"),
    [((2, 9), "", "rows", SmallMLP), ((2, 9), "series", "series", SeriesCNN), ((2, 3, 4), "rows", "rows", SmallMLP)],
)
def test_a_datasets_kind_chooses_the_encoder_and_is_stored(shape, stated, kind, encoder):
    register_samples(torch.randn(30, *shape), stated)
    train("run", dataset="Samples", hparams={}, steps=1)
    model = dg.load_model("run")
    assert read_model_file("run")["input_kind"] == kind and type(model.featurizer) is encoder
    assert encoder is not SmallMLP or model.featurizer.layers[0].in_features == np.prod(shape)
    assert records("run")[0]["n_parameters"] == sum(parameter.numel() for parameter in model.parameters())


@pytest.mark.parametrize(("kind", "message"), [("serie", "Did you mean series"), ("texts", 'write "rows"')])
def test_a_wrong_kind_is_refused(kind, message):
    register_samples(torch.randn(30, 2, 9), kind)
    with pytest.raises(dg.InputError, match=message):
        train("run", dataset="Samples")


def test_older_files_get_their_kind_on_reading():
    files = {"1/out/9b6a09bef8a013d8245c44933cd8aa17": "rows", "2/frozen_model": "images"}
    assert {file: read_model_file(ROOT / "tests/stored" / file)["input_kind"] for file in files} == files
