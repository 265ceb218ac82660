"""Checkpoints of self-supervised training as `backbone_weights`."""

import argparse

import pytest
import timm
import torch
from safetensors.torch import save_file
from torch import nn

from domainbed_drm import InputError
from domainbed_drm.networks import Featurizer
from domainbed_drm.networks.weights import read_weights

SHAPE = (3, 64, 64)
NAME = "test_resnet"
HEAD = {"fc.0.weight": torch.zeros(2, 2), "projector.0.weight": torch.zeros(2, 2)}


def under(prefix, state):
    return {prefix + key: value for key, value in state.items()}


def other(state):
    return {key: value + 1 for key, value in state.items()}


def loaded(checkpoint):
    torch.save(checkpoint, "checkpoint.pth")
    return Featurizer(SHAPE, {"backbone": f"timm/{NAME}", "backbone_weights": "checkpoint.pth"}).network.state_dict()


@pytest.fixture(scope="module")
def network():
    return timm.create_model(NAME, num_classes=0)


@pytest.mark.parametrize("file", ["prefixed.pth", "extra_head.pth"])
@pytest.mark.parametrize("hparams", [{"resnet18": True}, {"backbone": "timm/resnet18"}])
def test_a_resnets_trunk_loads_with_a_note(inputs, file, hparams, caplog):
    network = Featurizer(SHAPE, hparams | {"backbone_weights": str(inputs / file)}).network
    stored = read_weights(inputs / "extra_head.pth")
    assert all(torch.equal(value, stored[key]) for key, value in network.state_dict().items())
    assert ("under encoder_q" if file == "prefixed.pth" else "left out projection_head") in caplog.text


@pytest.mark.parametrize(
    "saved",
    [
        lambda own: under("module.encoder_k.", other(own)) | under("module.encoder_q.", own | HEAD),
        lambda own: under("momentum_encoder.", other(own)) | under("base_encoder.", own),
        lambda own: {"state_dict": under("model.backbone.", own) | HEAD, "hyper_parameters": {"lr": 1}},
        lambda own: {"net": under("_orig_mod.", own), "args": argparse.Namespace(lr=1), "optimizer": {0: HEAD}},
        lambda own: own | HEAD | {"queue": torch.zeros(2)},
    ],
)
def test_other_layouts(network, saved):
    torch.testing.assert_close(loaded(saved(network.state_dict())), network.state_dict())


def test_a_trunk_that_was_saved_as_a_sequence_of_its_layers(network):
    numbered = nn.Sequential(*network.children()).state_dict()
    torch.testing.assert_close(loaded({"state_dict": under("backbone.", numbered) | HEAD}), network.state_dict())


def test_a_hugging_face_trunk():
    from transformers import ResNetConfig, ResNetModel

    model = ResNetModel(ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1]))
    model.config.save_pretrained("owner/model")
    save_file(under("backbone.", model.state_dict()) | HEAD, "weights")
    ours = Featurizer(SHAPE, {"backbone": "hf/owner/model", "backbone_weights": "weights"}).network.model
    torch.testing.assert_close(ours.state_dict(), model.state_dict())


def test_missing_weights_further_layers_and_two_trunks_are_refused(network):
    own = network.state_dict()
    lacking = {key: value for key, value in own.items() if key != "bn1.bias"}
    for wrong in (
        under("encoder_q.", lacking),
        under("encoder_q.", lacking) | under("encoder_k.", own),
        under("encoder.", own | {"layer4.7.conv1.weight": torch.zeros(1)}),
        own | {"reg_token": torch.zeros(1)},
    ):
        with pytest.raises(InputError, match="can't build timm/test_resnet"):
            loaded(wrong)
    with pytest.raises(InputError, match=r"holds the backbone 2 times, under 'student\.', 'teacher\.'"):
        loaded({"student": own, "teacher": other(own)})
