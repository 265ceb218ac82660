"""Datasets, and the parts that new ones are made of."""

from collections.abc import Mapping
from typing import Any

from domainbed_drm.core.lazy import lazy_names
from domainbed_drm.core.registry import DATASETS, dataset_class

_parts = lazy_names(__name__, {"base": ["Domain", "MultipleDomainDataset", "TensorDomain"]})


def get_dataset_class(dataset_name: str, options: Mapping[str, Any] | None = None) -> Any:
    """The class of a registered name, or of your own data, such as `folder:PATH`, under its dataset options."""
    return dataset_class(dataset_name, options)


def __getattr__(name: str) -> Any:
    return DATASETS[name] if name in DATASETS.builtins else _parts(name)
