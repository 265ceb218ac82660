"""The built-in algorithms, and the parts that new ones are made of."""

from typing import Any

import lazy_loader

from domainbed_drm.core.registry import ALGORITHMS

_listed_in_stub, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)


def __getattr__(name: str) -> Any:
    return ALGORITHMS[name] if name in ALGORITHMS.builtins else _listed_in_stub(name)
