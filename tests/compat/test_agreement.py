"""Our losses, draws and data against values that DomainBed computed at commit b93c22a.

With a clone in DOMAINBED_DIR, the stored values are themselves checked against it.
"""

import gzip
import hashlib
import json
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import torch

from domainbed_drm.core import registry
from domainbed_drm.core.registry import dataset_class
from domainbed_drm.core.seeding import plain
from helpers import ROOT, SHAPE, minibatches, search_space

STORED = ROOT / "tests/compat/domainbed_b93c22a.json"
ALGORITHMS = ["ERM", "IRM", "CORAL", "MMD", "VREx", "GroupDRO", "Mixup", "DANN", "CDANN"]
DATASETS = ["Debug28", "Debug224", "RotatedMNIST", "DomainNet", "WILDSFMoW"]
TOLERANCES = {"float64": 1e-7, "float32": 5e-3}


@pytest.fixture(scope="module")
def stored():
    return json.loads(STORED.read_text())


def ten_updates(cls, name, dtype):
    changes = {"irm_penalty_anneal_iters": 5, "vrex_penalty_anneal_iters": 5, "grad_penalty": 0.1, "mlp_dropout": 0.1}
    hparams = search_space(name, "ColoredMNIST").values() | changes | {"lr": 1e-4, "lr_g": 1e-4, "weight_decay": 1e-4}
    torch.set_default_dtype(getattr(torch, dtype))
    try:
        torch.manual_seed(0)  # both draw their weights in the same order
        np.random.seed(0)
        model = cls(SHAPE, 4, 3, hparams)
        steps = [model.update(minibatches(step, size=4)) for step in range(10)]
    finally:
        torch.set_default_dtype(torch.float32)
    # Under VREx's nll, DomainBed logs the last domain's, and we the mean.
    logged = {f"{step} {key}": float(value) for step, losses in enumerate(steps) for key, value in losses.items()}
    return {key: value for key, value in logged.items() if not (name == "VREx" and key.endswith("nll"))}


def largest_difference(ours, theirs):
    assert list(ours) == list(theirs)
    return max(abs(ours[key] - value) / max(1, abs(value)) for key, value in theirs.items())


def digests(domains):
    return [hashlib.sha256(x.numpy().tobytes() + y.numpy().tobytes()).hexdigest() for x, y in domains]


def their_draws(clone):
    draw = clone("hparams_registry").random_hparams
    return {f"{name} {dataset}": plain(draw(name, dataset, 4)) for name, dataset in product(ALGORITHMS, DATASETS)}


def their_colored_mnist(clone, shared):
    Path("MNIST/raw").mkdir(parents=True)
    for file in (shared / "data/MNIST/raw").iterdir():  # unzipped, so that DomainBed downloads nothing
        Path("MNIST/raw", file.stem).write_bytes(gzip.decompress(file.read_bytes()))
    cls = clone("datasets").ColoredMNIST
    torch.manual_seed(3)
    return digests(domain.tensors for domain in cls(".", [0], {}))


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("name", ALGORITHMS)
def test_ten_updates_give_domainbeds_losses(stored, name, dtype):
    gap = largest_difference(ten_updates(registry.ALGORITHMS[name], name, dtype), stored["losses"][dtype][name])
    print(f"largest difference: {gap:.1e}")
    assert gap < TOLERANCES[dtype]


@pytest.mark.parametrize("dataset", DATASETS)
@pytest.mark.parametrize("name", ALGORITHMS)
def test_draws_agree_but_for_the_two_defaults_of_2020(stored, name, dataset):
    ours, theirs = search_space(name, dataset).values(4), stored["draws"][f"{name} {dataset}"]
    assert {key for key in ours.keys() & theirs.keys() if ours[key] != theirs[key]} == {"resnet50_augmix", "freeze_bn"}
    assert {"lr", "batch_size", "weight_decay", "resnet_dropout"} < ours.keys() & theirs.keys()


def test_a_seed_gives_domainbeds_colored_mnist(stored, shared):
    cls = dataset_class("ColoredMNIST")
    torch.manual_seed(3)
    ours = cls(str(shared / "data"), [0], {})
    assert digests((domain.to_input(domain.inputs), domain.labels) for domain in ours) == stored["colored_mnist"]


@pytest.mark.domainbed
def test_the_stored_values_are_the_clones(stored, clone, shared):
    assert their_draws(clone) == stored["draws"]
    assert their_colored_mnist(clone, shared) == stored["colored_mnist"]
    for name, dtype in product(ALGORITHMS, TOLERANCES):
        theirs = ten_updates(getattr(clone("algorithms"), name), name, dtype)
        assert largest_difference(theirs, stored["losses"][dtype][name]) < TOLERANCES[dtype]
