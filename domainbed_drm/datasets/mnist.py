"""Datasets made from MNIST. They draw from torch's stream in DomainBed's order, so a seed gives its data."""

import gzip
import math
import struct
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from domainbed_drm.core.errors import InputError, log
from domainbed_drm.core.store.files import digest_of
from domainbed_drm.core.warm import kept_warm
from domainbed_drm.datasets.base import DataCopy, MultipleDomainDataset, TensorDomain
from domainbed_drm.datasets.images.benchmark_files import MissingData

# Each file's shape, and the CRC-32 of its unzipped bytes.
MNIST_FILES = {
    "train-images-idx3-ubyte": ((60000, 28, 28), 0xE9F4D8B3),
    "train-labels-idx1-ubyte": ((60000,), 0xE0CB4AD2),
    "t10k-images-idx3-ubyte": ((10000, 28, 28), 0x91373BDF),
    "t10k-labels-idx1-ubyte": ((10000,), 0x4AB9EFF9),
}
IMAGES = 70000
LABEL_NOISE = 0.25
COLOUR_NOISE = (0.1, 0.2, 0.9)


@kept_warm
def read_mnist(root: str) -> tuple[Tensor, Tensor]:
    """All 70,000 images, as uint8, and their digits."""
    folder = Path(root) / "MNIST" / "raw"
    try:
        arrays = [read_idx(find_idx(folder, name), name) for name in MNIST_FILES]
        if any(len(images) != len(digits) for images, digits in (arrays[:2], arrays[2:])):
            raise InputError(f"{folder} is damaged (its images and labels differ in number)")
    except InputError as error:
        expected = f"MNIST is expected in {folder} as {', '.join(MNIST_FILES)}, zipped (.gz) or not"
        raise MissingData(f"{error}. {expected}", "MNIST", root, "MNIST/raw") from error
    images, digits = np.concatenate(arrays[0::2]), np.concatenate(arrays[1::2])
    if len(images) != IMAGES:
        log.warning("%s has %d of MNIST's 70,000 images, so results aren't comparable", folder, len(images))
    return torch.from_numpy(images), torch.from_numpy(digits).long()


def spellings(name: str) -> tuple[str, ...]:
    # Some unzipping programs restore the name inside the archive, which has a dot.
    return name, f"{name}.gz", name.replace("-idx", ".idx")


def find_idx(folder: Path, name: str) -> Path:
    for spelling in spellings(name):
        if (folder / spelling).is_file():
            return folder / spelling
    raise InputError(f"{folder / name} is missing")


def read_idx(path: Path, name: str) -> np.ndarray:
    """The array in one of MNIST's files. A well-formed file with fewer entries is taken as a deliberate subset."""
    (full_count, *entry), checksum = MNIST_FILES[name]
    header = struct.Struct(f">{len(entry) + 2}I")
    try:
        with path.open("rb") as file:
            zipped = file.peek(2)[:2] == b"\x1f\x8b"  # browsers sometimes unzip and keep the name
            stream = gzip.GzipFile(fileobj=file) if zipped else file
            data = stream.read(header.size + full_count * math.prod(entry) + 1)
        magic, count, *sides = header.unpack_from(data)
    except (OSError, EOFError, zlib.error, struct.error) as error:
        raise InputError(f"{path} is damaged ({error})") from error
    if magic != 0x801 + len(entry) or sides != entry or len(data) != header.size + count * math.prod(entry):
        raise InputError(f"{path} is damaged (it is not a whole idx file of the right kind)")
    if count == full_count and zlib.crc32(data) != checksum:
        raise InputError(f"{path} is damaged (its checksum isn't MNIST's)")
    return np.frombuffer(data, np.uint8, offset=header.size).reshape(count, *entry)


def deal(images: Tensor, digits: Tensor, hands: int) -> list[tuple[Tensor, Tensor]]:
    order = torch.randperm(len(images))
    return [(images.index_select(0, order[hand::hands]), digits[order[hand::hands]]) for hand in range(hands)]


def coloured(images: Tensor, digits: Tensor, colour_noise: float) -> TensorDomain:
    """A noisy label from the digit, and a colour channel that is a noisy copy of the label."""
    labels = (digits < 5) ^ (torch.rand(len(digits)) < LABEL_NOISE)
    colours = labels ^ (torch.rand(len(digits)) < colour_noise)
    lit = torch.stack([~colours, colours], dim=1).to(torch.uint8)
    return TensorDomain(images[:, None] * lit[:, :, None, None], labels.long())


@kept_warm
def _identify(root: str) -> DataCopy:
    images, digits = (tensor.numpy() for tensor in read_mnist(root))
    differences = [f"{len(images):,} images (published: {IMAGES:,})"] * (len(images) != IMAGES)
    return DataCopy(digest_of([zlib.crc32(images.data), zlib.crc32(digits.data)]), differences)


class _FromMNIST(MultipleDomainDataset):
    @classmethod
    def identify_copy(cls, root: str, cache_dir: Path) -> DataCopy:
        return _identify(root)


class ColoredMNIST(_FromMNIST, catalogued=True):
    """Is the digit below 5? Colour predicts the label better than shape, but not alike in every domain."""

    input_shape, num_classes, classes = (2, 28, 28), 2, ("5-9", "0-4")

    def __init__(self, root: str, test_envs: Sequence[int], hparams: Mapping[str, Any]):
        hands = deal(*read_mnist(root), len(COLOUR_NOISE))
        self.datasets = [coloured(*hand, noise) for hand, noise in zip(hands, COLOUR_NOISE, strict=True)]


class RotatedMNIST(_FromMNIST, catalogued=True):
    """Digits turned by a different angle in each domain."""

    input_shape, num_classes = (1, 28, 28), 10

    def __init__(self, root: str, test_envs: Sequence[int], hparams: Mapping[str, Any]):
        hands = deal(*read_mnist(root), len(self.ENVIRONMENTS))
        self.datasets = [
            TensorDomain(_rotated(images, int(angle)), digits)
            for (images, digits), angle in zip(hands, self.ENVIRONMENTS, strict=True)
        ]


def _rotated(images: Tensor, angle: int) -> Tensor:
    # Pillow, not torch: their bilinear rotations differ at the edges and in rounding.
    turned = (Image.fromarray(image).rotate(angle, Image.Resampling.BILINEAR).tobytes() for image in images.numpy())
    return torch.frombuffer(bytearray(b"".join(turned)), dtype=torch.uint8).view(-1, 1, 28, 28)
