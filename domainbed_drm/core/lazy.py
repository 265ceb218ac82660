"""Names that import their module on first use, so that reporting commands start without torch."""

from collections.abc import Callable, Iterable, Mapping
from importlib import import_module
from typing import Any


def load(path: str) -> Any:
    """What `module:attribute` names within this package."""
    module, attribute = path.split(":")
    return getattr(import_module(f"domainbed_drm.{module}"), attribute)


def lazy_names(package: str, names_by_module: Mapping[str, Iterable[str]]) -> Callable[[str], Any]:
    """A module-level `__getattr__` for `package`."""
    modules = {name: module for module, names in names_by_module.items() for name in names}

    def getter(name: str) -> Any:
        if name not in modules:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(import_module(f"{package}.{modules[name]}"), name)

    return getter
