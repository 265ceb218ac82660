"""Datasets, and the parts that new ones are made of."""

from typing import Any

import lazy_loader

from domainbed_drm.core.registry import DATASETS

_listed_in_stub, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)


def __getattr__(name: str) -> Any:
    return DATASETS[name] if name in DATASETS.builtins else _listed_in_stub(name)
