"""The image benchmarks, their transforms, and the loader."""

import os
import shutil
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import torch
from torchvision import transforms
from torchvision.datasets import ImageFolder

from domainbed_drm.core.catalogue import LAYOUTS
from domainbed_drm.core.errors import InputError
from domainbed_drm.core.registry import dataset_class
from domainbed_drm.training.batches.loader import Loader
from helpers import children, in_pieces, make_images, outcome, records, train

TO_INPUT = [transforms.ToTensor(), transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])]
PACS = {
    "dataset": "PACS",
    "data_dir": "data",
    "algorithm": "DRM",
    "hparams": {"backbone": "mlp", "batch_size": 2, "image_size": 28},
}


def load(name, test_envs=(0,), **hparams):
    return dataset_class(name)("data", test_envs, hparams)


def test_order_labels_and_transforms_are_torchvisions(pacs):
    (pacs / "cartoon/dog/a b").mkdir()
    for name in ("a b/z.JPG", "Z.jpeg", "a.jpg"):
        shutil.copyfile(next(pacs.glob("photo/dog/*")), pacs / "cartoon/dog" / name)
    augment = [transforms.RandomResizedCrop(224, (0.7, 1)), transforms.RandomHorizontalFlip()]
    augment += [transforms.ColorJitter(0.3, 0.3, 0.3, 0.3), transforms.RandomGrayscale(0.1)]
    for k, (ours, folder) in enumerate(zip(load("PACS", [0, 3]), sorted(pacs.iterdir()), strict=True)):
        steps = [transforms.Resize((224, 224))] if k in (0, 3) else augment
        theirs = ImageFolder(folder, transforms.Compose(steps + TO_INPUT))
        assert [os.path.abspath(path) for path in ours.files.paths] == [path for path, _ in theirs.samples]
        for index in range(len(theirs)):
            (x, y), (expected, label) = ((torch.manual_seed(index), each[index])[1] for each in (ours, theirs))
            assert torch.equal(x, expected) and y == label


@pytest.mark.parametrize(
    ("name", "folders"),
    [
        ("VLCS", ["CALTECH", "LABELME", "SUN", "PASCAL"]),
        ("OfficeHome", ["art", "clipart", "product", "Real_World"]),
        ("TerraIncognita", ["location_100", "location_38", "location_43", "location_46"]),
        ("DomainNet", ["clipart", "infograph", "painting", "quickdraw", "real", "sketch"]),
    ],
)
def test_domains_get_domainbeds_indices_however_they_are_spelt(name, folders, caplog):
    root = Path("data", LAYOUTS[name].folder)
    make_images(root, folders)
    (root / "image_list").mkdir()
    assert [Path(domain.files.paths[0]).parts[2] for domain in load(name)] == folders
    assert "ignored" in caplog.text and "may not be comparable" in caplog.text


@pytest.mark.parametrize(
    ("domains", "classes", "cause"),
    [
        (["CALTECH", "LABELME", "SUN", "PASCAL"], ["train", "full"], "holds splits"),
        (["CALTECH", "LABELME", "SUN", "Other"], ["a", "b"], "lacks VOC2007"),
        (["CALTECH", "LABELME", "SUN", "SUN09", "PASCAL"], ["a", "b"], "both name the domain SUN09"),
    ],
)
def test_other_layouts_get_a_message(domains, classes, cause):
    make_images("data/VLCS", domains, classes)
    with pytest.raises(InputError, match=cause):
        load("VLCS")


def test_results_depend_neither_on_the_pool_nor_on_stops_nor_on_eval(pacs):
    train("inline", loader_workers=0, **PACS)
    stops = in_pieces("pool", 11, loader_workers=3, **PACS)
    assert stops >= 2
    assert outcome("inline") == outcome("pool")
    train("all", loader_workers=1, eval="all", **PACS)
    for some, every in zip(records("inline"), records("all"), strict=True):
        assert some["diagnostics"]["entropy"].items() <= every["diagnostics"]["entropy"].items()


def test_one_bounded_pool_that_reports_its_troubles(pacs):
    before = set(children(os.getpid()))
    with closing(Loader(load("PACS", image_size=28).datasets, torch.device("cpu"), 2)) as loader:

        def read(step):
            return torch.cat([x for x, _ in loader.in_order(1, np.array([0, 0, 1]), 2, (0, step))])

        assert torch.equal(read(0), read(0)) and not torch.equal(read(0), read(1))
        assert not torch.equal(*read(0)[:2])
        pool = set(children(os.getpid())) - before
        assert len(pool) == 2
        broken = Path(loader.domains[1].files.paths[1])
        broken.write_text("no image")
        with pytest.raises(InputError, match=broken.name):
            read(0)
        for pid in pool:
            os.kill(pid, 9)
        with pytest.raises(RuntimeError, match="loader process died"):
            read(0)
    assert set(children(os.getpid())) == before


def test_check_dataset(cli, pacs):
    (pacs / "notes.txt").touch()
    (pacs / "photo/dog/broken.jpg").touch()
    result = cli("check", "dataset", "PACS", "--data_dir", "data", "--contact_sheet", "sheet.png", expect=1)
    assert ["dog", "3", "3", "4", "3", "13"] in [line.split() for line in result.out.splitlines()]
    assert "notes.txt" in result.out and "photo/dog/broken.jpg" in result.out
    assert "7 images in photo (published: 1,670)" in result.err
    assert Path("sheet.png").stat().st_size > 10_000
    assert "16,173 images" in cli("check", "dataset", "ColoredDigits", "--contact_sheet", "digits.png").out
