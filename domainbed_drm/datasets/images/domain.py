"""Datasets of image files, with DomainBed's transforms."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from domainbed_drm.core.errors import abridged, counted
from domainbed_drm.core.spec.input_kinds import IMAGES
from domainbed_drm.datasets.base import Batch, DataCopy, Domain, MultipleDomainDataset
from domainbed_drm.datasets.images.augmentation import CROP_SCALE, GREY_CHANCE, JITTER, Augmentation
from domainbed_drm.datasets.images.content import index_digest, shared_images
from domainbed_drm.datasets.images.decoding import decode
from domainbed_drm.datasets.images.index import DomainFiles, ImageIndex
from domainbed_drm.networks.backbone import IMAGE_SIZE, Backbone


def channels_first(image: Image.Image) -> np.ndarray:
    return np.stack([np.asarray(band) for band in image.split()])


@dataclass(frozen=True)
class Preprocessing:
    """What happens to every image of a dataset. A model file keeps it, for `predict`."""

    size: int
    mean: tuple[float, ...]
    std: tuple[float, ...]
    as_viewed: bool

    def resized(self, image: Image.Image) -> Image.Image:
        return image.resize((self.size, self.size), Image.Resampling.BILINEAR)

    def normalised(self, pixels: Tensor) -> Tensor:
        """From uint8 to what the network takes, in the very steps of torchvision's ToTensor and Normalize."""
        if pixels.device not in self._moments:
            self._moments[pixels.device] = torch.tensor([self.mean, self.std]).view(2, 3, 1, 1).to(pixels.device)
        mean, std = self._moments[pixels.device]
        return pixels.float().div_(255).sub_(mean).div_(std)

    @cached_property
    def _moments(self) -> dict[torch.device, Tensor]:
        return {}


class ImageDomain(Domain):
    """Loader processes give `read_stored`'s uint8 pixels, and `to_input` finishes whole batches on the device."""

    def __init__(
        self,
        files: DomainFiles,
        preprocessing: Preprocessing,
        augment: bool,
        resize_first: bool = False,
        batched: bool = False,
    ):
        self.files, self.preprocessing = files, preprocessing
        self.targets, self.sample_groups = files.labels, files.groups
        self.augments_batches = augment and batched
        self.reads_alike = batched or not augment  # `read_stored` draws nothing
        self.pixels: Tensor | None = None  # all that `read_stored` gives, where a cache holds it
        self._steps: list[Callable[[Image.Image], Image.Image]] = []
        if resize_first or self.reads_alike:
            self._steps.append(preprocessing.resized)
        if not self.reads_alike:
            from torchvision import transforms

            self._steps += [
                transforms.RandomResizedCrop(preprocessing.size, scale=CROP_SCALE),
                transforms.RandomHorizontalFlip(),
                transforms.ColorJitter(JITTER, JITTER, JITTER, JITTER),
                transforms.RandomGrayscale(GREY_CHANCE),
            ]

    def __len__(self) -> int:
        return len(self.targets)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        stored, label = self.read_stored(index)
        pixels = torch.from_numpy(stored)
        if self.augments_batches:
            pixels = Augmentation.drawn(int(torch.randint(2**62, ())), 0, 1).apply(pixels[None])[0]
        return self.to_input(pixels), label

    def read_stored(self, index: int) -> tuple[np.ndarray, int]:
        return self._read(index, self._steps)

    def read_unaugmented(self, index: int) -> tuple[np.ndarray, int]:
        return self.read_stored(index) if self.reads_alike else self._read(index, [self.preprocessing.resized])

    def _read(self, index: int, steps: Sequence[Callable[[Image.Image], Image.Image]]) -> tuple[np.ndarray, int]:
        image = decode(self.files.paths[index], self.preprocessing.as_viewed)
        for step in steps:
            image = step(image)
        return channels_first(image), int(self.targets[index])

    def in_memory(self) -> Batch | None:
        return None if self.pixels is None else (self.pixels, torch.from_numpy(self.targets))

    def labels_at(self, indices: np.ndarray) -> np.ndarray:
        return self.targets[indices]

    def to_input(self, pixels: Tensor) -> Tensor:
        return self.preprocessing.normalised(pixels)


class ImageDataset(MultipleDomainDataset):
    """Subclasses say where the files are, in `list_images`. Source domains are augmented in all their splits."""

    INPUT_KIND = IMAGES.name
    AS_VIEWED: ClassVar[bool] = False
    RESIZE_FIRST: ClassVar[bool] = False

    def __init__(self, root: str, test_envs: Sequence[int], hparams: Mapping[str, Any]):
        index = self.list_images(str(root))
        size = hparams.get("image_size", IMAGE_SIZE)
        preprocessing = Preprocessing(size, *Backbone.of(hparams).normalization(), self.AS_VIEWED)
        augment, batched = hparams.get("data_augmentation", True), hparams.get("batched_augmentation", False)
        self.input_shape, self.num_classes, self.classes = (3, size, size), len(index.classes), index.classes
        self.datasets = [
            ImageDomain(files, preprocessing, augment and domain not in test_envs, self.RESIZE_FIRST, batched)
            for domain, files in enumerate(index.domains)
        ]

    @classmethod
    def list_images(cls, root: str) -> ImageIndex:
        raise NotImplementedError(f"{cls.__name__} has no list_images")

    @classmethod
    def identify_copy(cls, root: str, cache_dir: Path) -> DataCopy | None:
        try:
            return DataCopy(index_digest(cls.list_images(root), cache_dir))
        except NotImplementedError:  # a plugin that finds its files in __init__
            return None

    @classmethod
    def find_leaks(cls, root: str, cache_dir: Path) -> list[str]:
        try:
            pairs = [f"{one} = {other}" for one, other in shared_images(cls.list_images(root), cache_dir)]
        except NotImplementedError:
            return []
        if not pairs:
            return []
        count = counted(len(pairs), "image")
        return [f"two domains share {count}, so training would see test images: {abridged(pairs)}"]
