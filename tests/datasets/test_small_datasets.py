import gzip
import shutil
from pathlib import Path

import pytest
import torch
from torchvision.transforms import functional as F

from domainbed_drm.core.registry import dataset_class
from domainbed_drm.datasets.mnist import MNIST_FILES, deal, read_mnist


def load(name, root=None, seed=0):
    torch.manual_seed(seed)
    return dataset_class(name)(root and str(root), [0], {})


def colour_agreement(domain):
    colours = domain.inputs.flatten(2).amax(2).argmax(1)
    assert (domain.inputs.flatten(2).amax(2).amin(1) == 0).all()
    return (colours == domain.labels).float().mean().item()


@pytest.fixture
def mnist(shared):
    return Path(shutil.copytree(shared / "data/MNIST/raw", "data/MNIST/raw", copy_function=shutil.copyfile))


def test_colored_mnist(shared):
    dataset = load("ColoredMNIST", shared / "data")
    assert [len(domain) for domain in dataset] == [23334, 23333, 23333]
    assert [colour_agreement(domain) for domain in dataset] == pytest.approx([0.9, 0.8, 0.1], abs=0.01)
    torch.manual_seed(0)
    images, digits = deal(*read_mnist(str(shared / "data")), 3)[0]
    assert ((digits < 5) == dataset[0].labels).float().mean().item() == pytest.approx(0.75, abs=0.01)
    assert dataset[0].inputs.dtype == torch.uint8
    assert torch.equal(dataset[0][5][0].sum(0), images[5] / 255)
    assert not torch.equal(dataset[0].labels, load("ColoredMNIST", shared / "data", seed=1)[0].labels)


def test_rotated_mnist(shared):
    dataset = load("RotatedMNIST", shared / "data")
    torch.manual_seed(0)
    for k, (images, digits) in enumerate(deal(*read_mnist(str(shared / "data")), 6)):
        turned = F.rotate(F.to_pil_image(images[7]), 15 * k, F.InterpolationMode.BILINEAR)
        assert torch.equal(dataset[k][7][0], F.to_tensor(turned))
        assert torch.equal(dataset[k].labels, digits)


def test_mnist_is_read_zipped_or_not_and_nothing_is_written(mnist):
    zipped = read_mnist("data")
    mnist.chmod(0o755)
    for name in list(MNIST_FILES)[1:]:
        (mnist / name).write_bytes(gzip.decompress((mnist / f"{name}.gz").read_bytes()))
        (mnist / f"{name}.gz").unlink()
    before = sorted(Path("data").rglob("*"))
    assert all(map(torch.equal, read_mnist("data"), zipped))
    assert sorted(Path("data").rglob("*")) == before


def flip_one_label(data):
    plain = bytearray(gzip.decompress(data))
    plain[100] ^= 1
    return plain


@pytest.mark.parametrize("damage", [lambda data: data[:2000], lambda data: b"<html>", lambda data: b"", flip_one_label])
def test_damaged_mnist_is_refused(mnist, refused, damage):
    file = mnist / "t10k-labels-idx1-ubyte.gz"
    file.write_bytes(damage(file.read_bytes()))
    message = refused("train", "--dataset", "ColoredMNIST", "--data_dir", "data")
    assert f"{file} is damaged" in message
    assert "expected in data/MNIST/raw" in message
    assert not Path("train_output").exists()


def test_colored_digits():
    dataset = load("ColoredDigits")
    assert [len(domain) for domain in dataset] == [599 * 9] * 3
    assert [colour_agreement(domain) for domain in dataset] == pytest.approx([0.9, 0.8, 0.1], abs=0.02)
    copies = dataset[0].inputs.sum(1)[::599]
    assert len(set(copies.flatten(1).sum(1).tolist())) == 1  # shifted, with nothing cut off
    assert len(copies.unique(dim=0)) == 9


def test_painted_digits_differ_in_their_colours_alone():
    dataset = load("PaintedDigits")
    assert [colour_agreement(domain) for domain in dataset] == pytest.approx([0.9, 0.7, 0.1], abs=0.01)
    assert len(dataset[0]) == 1797 * 9 and dataset[0].inputs.sum(1).equal(dataset[2].inputs.sum(1))


@pytest.mark.parametrize("side", [28, 224])
def test_debug(side):
    dataset = load(f"Debug{side}")
    assert [len(domain) for domain in dataset] == [16] * 3
    assert dataset[0][0][0].shape == dataset.input_shape == (3, side, side)
    assert dataset[0].inputs.std().item() == pytest.approx(1, abs=0.05)
