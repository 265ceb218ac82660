"""A folded ResNet computes, trains and stores what the plain one does."""

import copy

import pytest
import torch
from torch import nn

from domainbed_drm.networks import Featurizer, folding
from domainbed_drm.networks.blocks import with_block_outputs

SHAPE = (3, 40, 40)
RESNETS = [
    {"resnet18": True},
    {"backbone": "timm/resnet26d"},  # bottlenecks, a deep stem, and pooling in the shortcuts
    {"backbone": "timm/seresnext26t_32x4d"},  # groups, and a gate after the last norm
]


def encoder_of(hparams):
    torch.manual_seed(0)
    encoder = Featurizer(SHAPE, hparams | {"backbone_weights": "random"}).double()
    for norm in (module for module in encoder.modules() if isinstance(module, nn.BatchNorm2d)):
        for tensor in (norm.weight.data, norm.bias.data, norm.running_mean):
            tensor.normal_(0, 0.5)
        norm.running_var.uniform_(0.5, 2)
    return encoder


@pytest.fixture
def x(monkeypatch):
    monkeypatch.setattr(folding, "SMALLEST_SIDE", 0)
    monkeypatch.setattr(folding, "_CHANNEL_BYTES_AT_ONCE", 2 * 40 * 40 * 8)  # two images, so three make two parts
    return torch.randn(3, *SHAPE, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("hparams", RESNETS)
def test_outputs_gradients_and_keys_are_the_plain_networks(hparams, x, monkeypatch):
    encoder = encoder_of(hparams)
    plain = copy.deepcopy(encoder.network)
    expected = plain(x)
    expected.square().sum().backward()
    unfolded, forward = set(), nn.BatchNorm2d.forward
    monkeypatch.setattr(nn.BatchNorm2d, "forward", lambda norm, x: unfolded.add(norm) or forward(norm, x))
    found = encoder(x)
    assert unfolded == (set() if "resnet18" in hparams else {encoder.network.bn1})  # it follows a whole deep stem
    found.square().sum().backward()
    torch.testing.assert_close(found, expected)
    for ours, theirs in zip(encoder.network.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad)
    torch.testing.assert_close(encoder.network.state_dict(), plain.state_dict(), rtol=0, atol=0)


class Centred(nn.Module):
    def forward(self, x):
        return x - x.mean(dim=0)


CHANGES = {
    "a live norm": lambda network: network.layer2[0].bn1.train(),
    "a layer that mixes the samples": lambda network: network.layer1.append(Centred()),
    "a hook": lambda network: network.conv1.register_forward_hook(lambda module, inputs, out: out.relu()),
    "another forward": lambda network: setattr(network.bn1, "forward", torch.tanh),
    "another norm": lambda network: setattr(network, "bn1", nn.GroupNorm(4, 64).double()),
    "a bias": lambda network: setattr(network.conv1, "bias", nn.Parameter(torch.ones(64).double())),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_network_that_was_changed_still_computes_what_it_should(change, x):
    encoder = encoder_of(RESNETS[0])
    CHANGES[change](encoder.network)
    torch.testing.assert_close(encoder(x), encoder.network(x))


def test_blocks_are_seen_once_with_the_whole_batch(x):
    _, outputs = with_block_outputs(encoder_of(RESNETS[0]), x)
    assert [len(output) for output in outputs] == [3] * 5
