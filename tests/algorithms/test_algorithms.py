import itertools
import os

import pytest
import torch
from torch import nn

from domainbed_drm.algorithms import ERM
from domainbed_drm.algorithms.parts import adam
from domainbed_drm.core.hparams import Hparam
from domainbed_drm.core.registry import ALGORITHMS
from domainbed_drm.testing import Unfit, check_algorithm, run_checks
from helpers import ON_ANY_BACKBONE, SHAPE, build, minibatches


@pytest.mark.parametrize("name", ON_ANY_BACKBONE)
def test_every_built_in_is_fit_for_a_sweep(name):
    assert [problem for _, problem in run_checks(ALGORITHMS[name])] == [""] * 7


class SetDraw(ERM):
    HPARAMS = {"layers": Hparam(None, lambda r: {r.randint(3)})}


class Transposed(ERM):
    def predict(self, x):
        return self.network(x) if self.training else self.network(x).T


class KeepsGraph(ERM):
    def update(self, minibatches, unlabeled=None):
        return super().update(minibatches) | {"size": self.classifier.weight.norm()}


class NanLoss(ERM):
    def update(self, minibatches, unlabeled=None):
        return super().update(minibatches) | {"penalty": float("nan")}


class NeverSteps(ERM):
    def update(self, minibatches, unlabeled=None):
        return {"loss": 1.0}


class AdaptsOnTest(ERM):
    def predict(self, x):
        self.classifier.bias.data += 1e-3
        return self.network(x)


class Unseeded(ERM):
    def update(self, minibatches, unlabeled=None):
        return super().update([(x + int.from_bytes(os.urandom(4)) / 2**36, y) for x, y in minibatches])


class PlainHistory(ERM):
    seen = ()

    def update(self, minibatches, unlabeled=None):
        self.seen += (len(minibatches),)  # it would matter only long after any quick check has ended
        return super().update(minibatches)


@pytest.mark.parametrize(
    ("cls", "check"),
    [
        (SetDraw, "draws can be stored as JSON"),
        (Transposed, "shapes"),
        (KeepsGraph, "shapes"),
        (NanLoss, "finite losses"),
        (NeverSteps, "learns an easy task"),
        (AdaptsOnTest, "predict changes no state"),
        (Unseeded, "repeats under a seed"),
        (PlainHistory, "resumes exactly"),
    ],
)
def test_each_check_catches_its_fault(cls, check):
    with pytest.raises(Unfit, match=f"\n  {check}: "):
        check_algorithm(cls)


def test_the_check_command(cli, tmp_path):
    assert cli("check", "algorithm", "ERM").out.count("  ok  ") == 7
    assert "FAILED  learns an easy task" in cli("check", "algorithm", "ERM", "--hparams", '{"lr": 1e-9}', expect=1).out


@pytest.mark.parametrize("name", ["IRM", "VREx"])
def test_the_penalty_is_raised_and_adam_restarts_at_the_same_update(name):
    model = build(name, **{f"{name.lower()}_penalty_anneal_iters": 2, f"{name.lower()}_lambda": 1000.0})
    adam_steps = []
    for step, weight in enumerate([1, 1, 1000, 1000]):
        metrics = model.update(minibatches(step))
        torch.testing.assert_close(metrics["loss"], metrics["nll"] + weight * metrics["penalty"])
        adam_steps.append(int(next(iter(model.optimizer.state.values()))["step"]))
    assert adam_steps == [1, 2, 1, 2]


def test_dann_takes_turns():
    model = build("DANN", d_steps_per_g_step=2)
    turns = itertools.chain.from_iterable(model.update(minibatches(step)) for step in range(5))
    assert list(turns) == ["disc_loss", "gen_loss", "disc_loss", "disc_loss", "gen_loss"]


def test_erm_gray_cannot_see_colour():
    model, x = build("ERM_Gray"), torch.rand(5, *SHAPE)
    assert torch.equal(model.predict(x), model.predict(x.flip(1)))


def test_the_default_network_for_small_images():
    featurizer = build("ERM", backbone="cnn").featurizer
    assert sum(p.numel() for p in featurizer.parameters()) == 9 * (2 * 64 + 64 * 128 + 2 * 128 * 128) + 3 * 448
    assert featurizer(torch.rand(3, *SHAPE)).shape == (3, 128)


def test_the_mlp_sees_means_of_two_by_two_pixels():
    featurizer, x = build("ERM").featurizer, torch.rand(3, *SHAPE)
    torch.testing.assert_close(featurizer(x), featurizer.layers(nn.functional.avg_pool2d(x, 2).flatten(1)))


def test_adam_accepts_gradients_in_any_memory_layout():
    ours, plain = (nn.Parameter(torch.ones(4, 3, 2, 2)) for _ in range(2))
    plain.grad = torch.randn(4, 3, 2, 2, generator=torch.Generator().manual_seed(0))
    ours.grad = plain.grad.to(memory_format=torch.channels_last)
    adam([ours], 0.1).step()
    torch.optim.Adam([plain], 0.1).step()
    torch.testing.assert_close(ours, plain)
