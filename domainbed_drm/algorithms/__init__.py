"""The built-in algorithms, and the parts that new ones are made of."""

from typing import TYPE_CHECKING, Any

from domainbed_drm.core.lazy import lazy_names
from domainbed_drm.core.registry import ALGORITHMS

if TYPE_CHECKING:
    from domainbed_drm.algorithms.alignment import CORAL
    from domainbed_drm.algorithms.base import Algorithm, Prediction, SplitRule
    from domainbed_drm.algorithms.drm import DRM
    from domainbed_drm.algorithms.drm.selectors import Selector
    from domainbed_drm.algorithms.erm import ERM
    from domainbed_drm.algorithms.invariance import IRM

__all__ = ["CORAL", "DRM", "ERM", "IRM", "Algorithm", "Prediction", "Selector", "SplitRule", "get_algorithm_class"]

_parts = lazy_names(__name__, {"base": ["Algorithm", "Prediction", "SplitRule"], "drm.selectors": ["Selector"]})


def get_algorithm_class(algorithm_name: str) -> "type[Algorithm]":
    return ALGORITHMS[algorithm_name]


def __getattr__(name: str) -> Any:
    return ALGORITHMS[name] if name in ALGORITHMS.builtins else _parts(name)
