"""Seeds, splits, draws and penalties, against values that DomainBed computed at commit b93c22a."""

import json

import numpy as np
import pytest
import torch

from domainbed_drm import seed_hash
from domainbed_drm.algorithms.alignment import coral_penalty, mmd_penalty
from domainbed_drm.algorithms.invariance import irm_penalty
from domainbed_drm.core.seeding import run_seed
from helpers import search_space, split_domain


@pytest.fixture(scope="module")
def reference(shared):
    return json.loads((shared / "reference/domainbed_values.json").read_text())


def test_hyperparameter_draws(reference):
    assert len(reference["hparams"]) == 81
    for case in reference["hparams"]:
        names, seed = (case["algorithm"], case["dataset"]), seed_hash(case["hparams_seed"], case["trial_seed"])
        ours = search_space(*names).values(seed) if case["hparams_seed"] else search_space(*names).values()
        assert {name: ours[name] for name in case["hparams"]} == case["hparams"], case
        assert {type(value) for value in ours.values()} <= {bool, int, float, str}


def test_run_seeds(reference):
    assert len(reference["run_seeds"]) == 24
    for case in reference["run_seeds"]:
        assert (
            run_seed(*(case[key] for key in ("dataset", "algorithm", "test_envs", "hparams_seed", "trial_seed")))
            == case["seed"]
        )


def test_numpy_arguments_hash_as_plain_ones():
    assert seed_hash("ColoredMNIST", "IRM", [np.int64(0)], np.int32(0), 0) == 1917354402


def test_splits(reference):
    assert reference["splits"]
    for case in reference["splits"]:
        parts = split_domain(case["size"], case["env"], case["trial_seed"], 0.2, case["held_out"])
        assert {name: indices.tolist() for name, indices in parts.items()} == {"in": case["in"], "out": case["out"]}


def test_unlabelled_samples_come_from_the_front_of_the_test_split():
    whole, parts = split_domain(50, 1, 3, 0.2, True), split_domain(50, 1, 3, 0.2, True, 0.25)
    assert [*parts["uda"], *parts["in"]] == list(whole["in"])
    assert len(parts["uda"]) == 10


def test_penalties(reference):
    irm, coral, mmd = (reference["penalties"][name] for name in ("irm", "coral", "mmd"))
    assert irm_penalty(torch.tensor(irm["logits"]), torch.tensor(irm["labels"])).item() == pytest.approx(irm["value"])
    assert coral_penalty([torch.tensor(coral[name]) for name in "xy"]).item() == pytest.approx(coral["value"])
    assert mmd_penalty([torch.tensor(mmd[name]) for name in "xy"]).item() == pytest.approx(mmd["value"])


def test_irm_penalty_has_the_gradient_of_its_definition():
    torch.manual_seed(0)
    logits, labels = torch.randn(7, 3, dtype=torch.double, requires_grad=True), torch.randint(3, (7,))
    scale = torch.ones((), dtype=torch.double, requires_grad=True)
    halves = [torch.nn.functional.cross_entropy(logits[i::2] * scale, labels[i::2]) for i in (0, 1)]
    even, odd = (torch.autograd.grad(loss, scale, create_graph=True)[0] for loss in halves)
    torch.testing.assert_close(*(torch.autograd.grad(p, logits) for p in (irm_penalty(logits, labels), even * odd)))


@pytest.mark.parametrize("width", [4, 200], ids=["covariances", "gram matrices"])
def test_coral_penalty_and_its_gradient_follow_the_definition(width):
    torch.manual_seed(0)
    features = [(torch.randn(n, width, dtype=torch.double) * n).requires_grad_() for n in (5, 8, 6)]
    pairs = [(features[i], features[j]) for i, j in [(0, 1), (0, 2), (1, 2)]]
    expected = sum(((a.mean(0) - b.mean(0)) ** 2).mean() + ((a.T.cov() - b.T.cov()) ** 2).mean() for a, b in pairs) / 3
    torch.testing.assert_close(coral_penalty(features), expected)
    torch.testing.assert_close(*(torch.autograd.grad(p, features) for p in (coral_penalty(features), expected)))


def test_large_images_default_to_the_2020_setting():
    hparams = search_space("ERM", "PACS").values()
    assert (hparams["resnet50_augmix"], hparams["freeze_bn"], hparams["resnet18"]) == (False, True, False)
