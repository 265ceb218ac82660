"""Datasets, and the parts that new ones are made of."""

from typing import Any

from domainbed_drm.datasets.catalogue import is_own_data
from domainbed_drm.lazy import lazy_names, load
from domainbed_drm.registry import DATASETS

_parts = lazy_names(__name__, {"base": ["MultipleDomainDataset", "TensorDomain"]})


def get_dataset_class(dataset_name: str) -> Any:
    """The class of a registered name, of `folder:PATH` or of `manifest:FILE`."""
    if is_own_data(dataset_name):
        return load("datasets.images:own_dataset_class")(dataset_name)
    return DATASETS[dataset_name]


def __getattr__(name: str) -> Any:
    return DATASETS[name] if name in DATASETS.builtins else _parts(name)
