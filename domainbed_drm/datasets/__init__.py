"""Datasets, and the parts that new ones are made of."""

from typing import Any

from domainbed_drm.core.lazy import lazy_names
from domainbed_drm.core.registry import DATASETS

_parts = lazy_names(__name__, {"base": ["Domain", "MultipleDomainDataset", "TensorDomain"]})


def get_dataset_class(dataset_name: str) -> Any:
    """The class of a registered name, of `folder:PATH` or of `manifest:FILE`."""
    return DATASETS[dataset_name]


def __getattr__(name: str) -> Any:
    return DATASETS[name] if name in DATASETS.builtins else _parts(name)
