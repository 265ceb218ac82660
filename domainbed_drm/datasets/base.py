"""What a dataset is."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.utils.data import Dataset

from domainbed_drm.datasets.catalogue import CATALOGUE, DatasetInfo
from domainbed_drm.hparams import Hparam


class MultipleDomainDataset:
    """Built as `cls(root, test_envs, hparams)`, which sets `datasets`, `input_shape` and `num_classes`."""

    NAME: ClassVar[str]  # in the catalogue, for built-ins and their subclasses
    ENVIRONMENTS: ClassVar[Sequence[str]]
    N_STEPS: ClassVar[int] = DatasetInfo.steps
    CHECKPOINT_FREQ: ClassVar[int] = DatasetInfo.checkpoint_freq
    SMALL_IMAGES: ClassVar[bool] = False
    HPARAMS: ClassVar[dict[str, Hparam]] = {}

    datasets: Sequence[Any]
    input_shape: tuple[int, ...]
    num_classes: int
    classes: Sequence[str] = ()  # their names, where they have any

    def __init_subclass__(cls, catalogued: bool = False) -> None:
        if catalogued:
            cls.NAME = cls.__name__
            info = CATALOGUE[cls.NAME]
            cls.ENVIRONMENTS, cls.SMALL_IMAGES, cls.HPARAMS = (
                list(info.domains),
                info.small_images,
                dict(info.hparams),
            )
            cls.N_STEPS, cls.CHECKPOINT_FREQ = info.steps, info.checkpoint_freq

    def __getitem__(self, index: int) -> Any:
        return self.datasets[index]

    def __len__(self) -> int:
        return len(self.datasets)


class TensorDomain(Dataset[tuple[Tensor, Tensor]]):
    """A domain that is held in memory. uint8 inputs stay so until a batch is made, and are then scaled to [0, 1]."""

    def __init__(self, inputs: Tensor, labels: Tensor):
        self.inputs = inputs
        self.labels = labels

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        return self.to_input(self.inputs[index]), self.labels[index]

    @staticmethod
    def to_input(stored: Tensor) -> Tensor:
        return stored.float().div_(255) if stored.dtype == torch.uint8 else stored
