"""ERM with ResNet-50 on PACS's images, against what DomainBed computed at commit b93c22a.

With a clone in DOMAINBED_DIR, the stored values are themselves checked against it.
"""

import json
import shutil
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file

from domainbed_drm.algorithms import ERM
from domainbed_drm.core.registry import dataset_class
from domainbed_drm.core.spec.run_spec import RunSpec
from domainbed_drm.training.numerics import set_precision
from domainbed_drm.training.run import Run
from helpers import ROOT, search_space, unavailable

BACKBONE = "timm/resnet50.tv_in1k"
STEPS, CLASSES, SKETCH = 20, 7, 3
SMALL, FULL = {"side": 48, "batch_size": 2}, {"side": 224, "batch_size": 8}
DRAWS = 600
QUANTILES = np.linspace(0.05, 0.95, 19)


@pytest.fixture(autouse=True)
def folded_as_at_full_size(monkeypatch):
    monkeypatch.setattr("domainbed_drm.networks.folding.SMALLEST_SIDE", 0)


@pytest.fixture(scope="module")
def stored():
    return json.loads((ROOT / "tests/compat/domainbed_b93c22a.json").read_text())["published_setting"]


@pytest.fixture(scope="module")
def weights_file():
    try:
        return hf_hub_download(BACKBONE, "model.safetensors")
    except Exception as error:
        unavailable(f"the weights of {BACKBONE} can't be had: {error}")


@pytest.fixture
def their_erm(clone, weights_file, monkeypatch):
    def resnet50(pretrained):
        network = torchvision.models.get_model("resnet50")
        network.load_state_dict(load_file(weights_file))
        return network

    monkeypatch.setattr(torchvision.models, "resnet50", resnet50)
    hparams = clone("hparams_registry").default_hparams("ERM", "PACS") | {"resnet50_augmix": False, "freeze_bn": True}
    return clone("algorithms").ERM((3, 224, 224), CLASSES, 3, hparams)


def our_erm(side, precision="fp32"):
    model = ERM((3, side, side), CLASSES, 3, search_space("ERM", "PACS").values() | {"backbone": BACKBONE})
    set_precision(model, precision)
    return model


def losses_of(model, shared, side, batch_size):
    """From the same first classifier, and on the same batches of real images."""
    stream = np.random.RandomState(0)
    with torch.no_grad():
        for parameter in model.classifier.parameters():
            parameter.copy_(torch.from_numpy(stream.uniform(-0.02, 0.02, parameter.shape)))
    cls = dataset_class(f"folder:{shared / 'data/pacs_sample'}")
    sources = cls("", [SKETCH], {"image_size": side, "data_augmentation": False}).datasets[:SKETCH]

    def batch(domain):
        x, y = torch.utils.data.default_collate([domain[k] for k in stream.randint(len(domain), size=batch_size)])
        return x.to(model.classifier.weight.dtype), y

    return np.array([float(model.update([batch(domain) for domain in sources])["loss"]) for _ in range(STEPS)])


def gaps(found, expected):
    each = np.abs(found - np.array(expected))
    print(
        f"differences: {each[:5].max():.1e} in the first five steps, {each.max():.1e} at most, mean {each.mean():.1e}"
    )
    return each


@pytest.mark.slow
@pytest.mark.usefixtures("weights_file")
def test_in_float64_twenty_steps_give_domainbeds_losses(stored, shared):
    assert gaps(losses_of(our_erm(SMALL["side"]).double(), shared, **SMALL), stored["losses"]).max() < 1e-9


@pytest.mark.slow
@pytest.mark.usefixtures("weights_file")
@pytest.mark.parametrize(("precision", "at_first", "on_average"), [("fp32", 1e-3, 0.02), ("bf16", 0.1, 0.15)])
def test_rounding_leaves_them_close(stored, shared, precision, at_first, on_average):
    """Training magnifies rounding from step to step, in DomainBed too."""
    found = gaps(losses_of(our_erm(SMALL["side"], precision), shared, **SMALL), stored["losses"])
    assert found[:5].max() < at_first and found.mean() < on_average


@pytest.mark.slow
@pytest.mark.domainbed
def test_the_stored_losses_are_the_clones(stored, shared, their_erm):
    assert gaps(losses_of(their_erm.double(), shared, **SMALL), stored["losses"]).max() < 1e-9


@pytest.mark.slow
@pytest.mark.domainbed
def test_the_losses_agree_at_full_size(shared, their_erm):
    found = losses_of(our_erm(FULL["side"]), shared, **FULL)
    assert gaps(found, losses_of(their_erm, shared, **FULL)).mean() < 0.02 and found[-1] < found[0] / 2


@pytest.fixture
def one_photo(shared):
    """A PACS in data/ whose domains have nothing but copies of one photo."""
    photo = min((shared / "data/pacs_sample/photo/house").iterdir())
    for domain, name, number in product(("art_painting", "cartoon", "photo", "sketch"), ("dog", "house"), range(3)):
        Path("data/PACS", domain, name).mkdir(parents=True, exist_ok=True)
        shutil.copyfile(photo, f"data/PACS/{domain}/{name}/{number}.jpg")


def measures(x):
    """Of each image. tests/datasets/test_images.py checks the steps of the augmentation themselves."""
    red, green, blue = x.mean(dim=(2, 3)).T
    grey = x.mean(dim=1)
    pixels = x * torch.tensor([0.229, 0.224, 0.225])[:, None, None] + torch.tensor([0.485, 0.456, 0.406])[:, None, None]
    contrast = grey.std(dim=(1, 2))
    halves = [(grey[:, :, :112] - grey[:, :, 112:]), (grey[:, :112] - grey[:, 112:])]
    return {
        "brightness": grey.mean(dim=(1, 2)),
        "contrast": contrast,
        "saturation": (pixels.amax(dim=1) - pixels.amin(dim=1)).mean(dim=(1, 2)).round(decimals=4),
        "red less green": (red - green).round(decimals=4),
        "green less blue": (green - blue).round(decimals=4),
        "left less right": halves[0].mean(dim=(1, 2)) / contrast,
        "top less bottom": halves[1].mean(dim=(1, 2)) / contrast,
    }


def drawn_measures(batches):
    measured = [measures(x) for x in batches]
    return {name: torch.cat([own[name] for own in measured]).numpy() for name in measured[0]}


def largest_distance(drawn, quantiles):
    """Kolmogorov's, at the stored quantiles. Two samples of one distribution rarely differ by 0.09 at our sizes."""
    distances = {}
    for name, values in drawn.items():
        below, up_to = (compare(values[:, None], quantiles[name]).mean(axis=0) for compare in (np.less, np.less_equal))
        distances[name] = max((below - QUANTILES).max(), (QUANTILES - up_to).max())
    print({name: round(float(distance), 3) for name, distance in distances.items()})
    return max(distances.values())


def their_measures(clone, count):
    source = clone("datasets").PACS("data", [SKETCH], {"data_augmentation": True})[0]
    torch.manual_seed(0)
    return drawn_measures(source[0][0][None] for _ in range(count))


@pytest.mark.slow
@pytest.mark.usefixtures("one_photo")
@pytest.mark.parametrize(("batched", "tolerance"), [(False, 0.09), (True, 0.15)])
def test_a_runs_batches_have_domainbeds_augmentation(stored, batched, tolerance):
    """The batched one resamples twice, which leaves this photo with 3% less contrast."""
    hparams = {"backbone": "mlp", "batch_size": 10, "batched_augmentation": batched}
    spec = RunSpec(dataset="PACS", data_dir="data", test_envs=(SKETCH,), hparams=hparams, loader_workers=0)
    with Run(spec) as run:
        drawn = drawn_measures(x for minibatches, _ in run.batches(range(DRAWS // 30)) for x, _ in minibatches)
    assert largest_distance(drawn, stored["augmentation"]) < tolerance


@pytest.mark.slow
@pytest.mark.domainbed
@pytest.mark.usefixtures("one_photo")
def test_the_stored_augmentation_is_the_clones(stored, clone):
    assert largest_distance(their_measures(clone, 3000), stored["augmentation"]) < 0.01
