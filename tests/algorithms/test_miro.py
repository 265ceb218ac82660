import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from domainbed_drm import Algorithm, load_model, register_algorithm, register_backbone
from domainbed_drm.core.registry import ALGORITHMS
from domainbed_drm.networks import Featurizer
from domainbed_drm.networks.blocks import with_block_outputs
from helpers import TINY, build, in_pieces, minibatches, outcome, records, train, weights


@pytest.fixture
def tiny():
    @register_backbone("tiny")
    class Tiny(nn.Sequential):
        def __init__(self, shape):
            super().__init__(nn.Conv2d(shape[0], 3, 7, 7), nn.Tanh(), nn.Conv2d(3, 5, 4), nn.Flatten())

        def feature_blocks(self):
            return [self[1], self[2]]

    return "tiny"


def test_the_loss_is_that_of_the_formula(tiny):
    miro, batches = build("MIRO", backbone=tiny, miro_lambda=0.5, lr=0.01), minibatches(0)
    first = copy.deepcopy(miro.featurizer.network)
    assert miro.update(batches)["penalty"] == pytest.approx(2 * math.log(0.1) / 2, rel=1e-5)
    start = math.log(math.expm1(0.1 - 1e-5))
    assert miro.penalty.betas[1].flatten().tolist() == pytest.approx([start - 10 * 0.01] * 5, abs=1e-5)

    nn.init.normal_(miro.penalty.betas[0])
    x, y = (torch.cat(parts) for parts in zip(*batches, strict=True))
    penalty = 0
    for depth, beta in zip((2, 3), miro.penalty.betas, strict=True):
        now, then = (nn.Sequential(*list(network)[:depth])(x) for network in (miro.featurizer.network, first))
        terms = []
        for channel, own in enumerate(beta.flatten().tolist()):
            variance = math.log1p(math.exp(own)) + 1e-5
            terms.append(((now - then)[:, channel] ** 2).mean().item() / variance + math.log(variance))
        penalty += sum(terms) / len(terms) / 2
    expected = F.cross_entropy(miro.predict(x), y).item() + 0.5 * penalty
    assert miro.update(batches)["loss"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    ("hparams", "shapes"),
    [
        ({"resnet18": True}, [(64, 8, 8), (64, 8, 8), (128, 4, 4), (256, 2, 2), (512, 1, 1)]),
        ({"backbone": "timm/resnet10t"}, [(64, 8, 8), (64, 8, 8), (128, 4, 4), (256, 2, 2), (512, 1, 1)]),
        ({"backbone": "timm/vit_tiny_patch16_224"}, [(4, 192), *[(5, 192)] * 4]),
    ],
)
def test_resnets_and_vits_have_five_blocks(hparams, shapes):
    encoder = Featurizer((3, 32, 32), hparams | {"backbone_weights": "random", "image_size": 32})
    assert [output.shape[1:] for output in with_block_outputs(encoder, torch.zeros(2, 3, 32, 32))[1]] == shapes


@pytest.mark.parametrize("algorithm", ["MIRO", "DRM_MIRO"])
@pytest.mark.parametrize("freeze_bn", [True, False])
def test_the_oracle_equals_the_encoder_at_the_first_step(algorithm, freeze_bn):
    miro = build(algorithm, backbone="timm/test_resnet", backbone_weights="random", freeze_bn=freeze_bn)
    assert miro.update(minibatches(0))["penalty"] == pytest.approx(5 * math.log(0.1) / 2, rel=1e-5)


def test_with_drm_it_adds_the_same_penalty_to_drms_loss(tiny):
    batches = minibatches(0)
    plain, joined = (build(name, backbone=tiny).update(batches) for name in ("DRM", "DRM_MIRO"))
    assert joined["loss"] == pytest.approx(plain["loss"].item() + 0.1 * math.log(0.1), rel=1e-5)


@pytest.mark.parametrize("algorithm", ["MIRO", "DRM_MIRO"])
def test_with_swad_it_resumes_exactly_and_saves_one_encoder(tiny, algorithm):
    options = {"algorithm": algorithm, "hooks": ("swad",), "hparams": {"backbone": tiny, "swad_frequency": 2}}
    train("whole", **options)
    assert in_pieces("pieces", 13, **options) > 1
    assert outcome("whole") == outcome("pieces") and "swad" in records("whole")[-1]["variants"]
    assert not [name for name in weights("whole") if "oracle" in name]
    assert load_model("whole/model+swad.pkl").predict(torch.zeros(1, 3, 28, 28)).shape == (1, 2)


def test_a_backbone_that_it_cant_hold_is_refused_before_any_job(refused):
    flags = ["sweep", "launch", *TINY, "--algorithms", "MIRO"]
    assert 'can\'t work with the backbone "mlp"' in refused(*flags)
    other = '{"backbone": "timm/test_byobnet", "backbone_weights": "random"}'
    assert "Use a ResNet or a ViT" in refused(*flags, "--hparams", other)


@pytest.mark.parametrize("name", ["MIRO", "DRM_Residual"])
def test_a_plugin_for_the_first_release_keeps_its_name(name):
    mine = register_algorithm(type(name, (Algorithm,), {}))
    assert ALGORITHMS[name] is mine


@pytest.mark.slow
@pytest.mark.parametrize("words", [["algorithm", "MIRO"], ["adapter", "tent"]])
def test_the_checks_bring_a_resnet_where_one_is_needed(cli, words):
    assert "FAILED" not in cli("check", *words).out
