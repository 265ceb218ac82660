"""What a dataset is, and what each of its domains is."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, TensorDataset

from domainbed_drm.core.catalogue import CATALOGUE, DatasetInfo
from domainbed_drm.core.errors import InputError
from domainbed_drm.core.hparams import Hparam
from domainbed_drm.core.spec.input_kinds import IMAGES, TEXTS, InputShape
from domainbed_drm.runtime.randomness import side_stream

if TYPE_CHECKING:
    from domainbed_drm.datasets.ties import Ties

Batch = tuple[Tensor, Tensor]


class DataCopy(NamedTuple):
    """What tells one copy of a dataset from another. Records hold it as `data`."""

    digest: str
    differences: Sequence[str] = ()  # from the published counts


class MultipleDomainDataset:
    """Built as `cls(root, test_envs, hparams)`, which sets `datasets`, `input_shape` and `num_classes`."""

    NAME: ClassVar[str]  # in the catalogue, for built-ins and their subclasses
    ENVIRONMENTS: ClassVar[Sequence[str]]
    N_STEPS: ClassVar[int] = DatasetInfo.steps
    CHECKPOINT_FREQ: ClassVar[int] = DatasetInfo.checkpoint_freq
    SMALL_IMAGES: ClassVar[bool] = False
    INPUT_KIND: ClassVar[str] = ""  # "images", "rows" or "series"; see InputShape for the default
    HPARAMS: ClassVar[dict[str, Hparam]] = {}
    TIES: ClassVar["Ties | None"] = None  # only of the user's own data: the benchmarks keep DomainBed's splits

    datasets: Sequence[Any]
    input_shape: tuple[int, ...]
    num_classes: int
    classes: Sequence[str] = ()  # their names, where they have any

    def __init_subclass__(cls, catalogued: bool = False) -> None:
        if catalogued:
            cls.NAME = cls.__name__
            info = CATALOGUE[cls.NAME]
            cls.ENVIRONMENTS, cls.SMALL_IMAGES = list(info.domains), info.small_images
            cls.HPARAMS = dict(info.hparams)
            cls.N_STEPS, cls.CHECKPOINT_FREQ = info.steps, info.checkpoint_freq

    @classmethod
    def identify_copy(cls, root: str, cache_dir: Path) -> DataCopy | None:
        """Of the data as it is on disk now. None if the code alone decides the data."""
        return None

    @classmethod
    def find_leaks(cls, root: str, cache_dir: Path) -> list[str]:
        """A sentence on each thing that would make a held-out domain's score too good."""
        return []

    def __getitem__(self, index: int) -> Any:
        return self.datasets[index]

    def __len__(self) -> int:
        return len(self.datasets)


class FittedDataset(MultipleDomainDataset):
    """Its inputs are prepared in a way that is learnt, and a run lets it learn from the training samples alone."""

    embed: Callable[[Sequence[str]], np.ndarray] | None = None  # a run sets one that keeps the vectors of texts

    def fit_inputs(self, training: Mapping[int, np.ndarray]) -> Any:
        """`training` has the samples of each source. Returns a dataclass of what was learnt, for the model's file."""
        raise NotImplementedError


class Domain(Dataset[Any]):
    """One domain's samples. They are read as they are stored, and `to_input` finishes whole batches on the device."""

    augments_batches = False
    sample_groups: Any = None  # a name or a number for each sample, for the metric worst_group

    def __len__(self) -> int:
        raise NotImplementedError

    def in_memory(self) -> Batch | None:
        """All stored inputs and labels, unless reading a sample runs code of its own."""
        return None

    def read_stored(self, index: int) -> tuple[Any, Any]:
        return self[index]

    def to_input(self, stored: Tensor) -> Tensor:
        return stored

    def labels_at(self, indices: np.ndarray) -> np.ndarray:
        if stored := self.in_memory():
            return stored[1].long().numpy()[indices]
        with side_stream(0):
            return np.array([int(self[index][1]) for index in indices.tolist()], dtype=int)


class TensorDomain(Domain):
    """A domain that is held in memory. uint8 inputs stay so until a batch is made, and are then scaled to [0, 1]."""

    def __init__(self, inputs: Tensor, labels: Tensor):
        self.inputs = inputs
        self.labels = labels

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        return self.to_input(self.inputs[index]), self.labels[index]

    def in_memory(self) -> Batch | None:
        return (self.inputs, self.labels) if type(self).__getitem__ is TensorDomain.__getitem__ else None

    @staticmethod
    def to_input(stored: Tensor) -> Tensor:
        return stored.float().div_(255) if stored.dtype == torch.uint8 else stored


class _TorchDomain(Domain):
    """Any torch dataset of (input, label) pairs."""

    def __init__(self, dataset: Any):
        self.dataset = dataset
        self.sample_groups = getattr(dataset, "sample_groups", None)

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> Any:
        return self.dataset[index]

    def in_memory(self) -> Batch | None:
        is_plain = type(self.dataset).__getitem__ is TensorDataset.__getitem__
        return self.dataset.tensors if is_plain and len(self.dataset.tensors) == 2 else None

    def labels_at(self, indices: np.ndarray) -> np.ndarray:
        targets = getattr(self.dataset, "targets", None)  # torchvision's name, which spares reading each sample
        return super().labels_at(indices) if targets is None else np.asarray(targets)[indices]


def input_shape_of(dataset: Any, domain: Domain) -> InputShape:
    """One sample of the domain shows whether the inputs are integers, such as the ids of tokens."""
    shape = InputShape(dataset.input_shape, getattr(dataset, "INPUT_KIND", ""))
    if shape.kind is TEXTS and not isinstance(dataset, FittedDataset):
        raise InputError('only a table has the INPUT_KIND "texts"; for the ids of tokens, write "rows"')
    if shape.kind is IMAGES:
        return shape
    with side_stream(0):
        dtype = np.asarray(domain[0][0]).dtype
    return InputShape(shape, shape.kind.name, dtype.name) if dtype.kind in "iub" else shape


def as_domain(dataset: Any) -> Domain:
    return dataset if isinstance(dataset, Domain) else _TorchDomain(dataset)
