"""The names that sweeps and tables use. Built-ins are listed by module path, so listing imports no torch."""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

from domainbed_drm.errors import InputError, unknown
from domainbed_drm.lazy import load

T = TypeVar("T")


class Registry:
    def __init__(self, kind: str, builtins: Mapping[str, str], sources: Mapping[str, str] | None = None):
        """`builtins` maps names, and `sources` the prefixes of `prefix:Name`, to `module:attribute`."""
        self.kind = kind
        self.builtins = dict(builtins)
        self._sources = dict(sources or {})
        self._added: dict[str, Any] = {}

    def __iter__(self) -> Iterator[str]:
        """Built-ins in their fixed order, then the others by name, whichever plugin was loaded first."""
        return iter([*self.builtins, *sorted(self._added)])

    def __contains__(self, name: object) -> bool:
        return name in self.builtins or name in self._added

    def __getitem__(self, name: str) -> Any:
        prefix, colon, rest = name.partition(":")
        if colon and prefix in self._sources:
            return load(self._sources[prefix])(rest)
        if name in self._added:
            return self._added[name]
        if name in self.builtins:
            return load(self.builtins[name])
        raise unknown(self.kind, name, self)

    def add(self, name: str, entry: T) -> T:
        if name in self:
            owner = "built in" if name in self.builtins else f"from {self._added[name].__module__}"
            raise InputError(f"the {self.kind} name {name!r} is already registered ({owner}); choose another")
        self._added[name] = entry
        return entry

    def remove(self, name: str) -> None:
        del self._added[name]

    def rank(self, name: str) -> tuple[int, str]:
        """A sort key that needs no plugin."""
        order = list(self.builtins)
        return (order.index(name) if name in self.builtins else len(order), name)


ALGORITHMS = Registry(
    "algorithm",
    {
        "ERM": "algorithms.erm:ERM",
        "IRM": "algorithms.invariance:IRM",
        "GroupDRO": "algorithms.group_dro:GroupDRO",
        "Mixup": "algorithms.mixup:Mixup",
        "CORAL": "algorithms.alignment:CORAL",
        "MMD": "algorithms.alignment:MMD",
        "DANN": "algorithms.adversarial:DANN",
        "CDANN": "algorithms.adversarial:CDANN",
        "VREx": "algorithms.invariance:VREx",
        "DRM": "algorithms.drm:DRM",
        "DRM_CORAL": "algorithms.drm:DRM_CORAL",
        "DRM_Separate": "algorithms.drm:DRM_Separate",
        "DRM_Pooled": "algorithms.drm:DRM_Pooled",
        "ERM_Gray": "algorithms.erm:ERM_Gray",
    },
    sources={"domainbed": "compat.borrowed:borrowed_algorithm"},
)
DATASETS = Registry(
    "dataset",
    {
        "Debug28": "datasets.debug:Debug28",
        "Debug224": "datasets.debug:Debug224",
        "ColoredDigits": "datasets.digits:ColoredDigits",
        "ColoredMNIST": "datasets.mnist:ColoredMNIST",
        "RotatedMNIST": "datasets.mnist:RotatedMNIST",
        "VLCS": "datasets.images:VLCS",
        "PACS": "datasets.images:PACS",
        "OfficeHome": "datasets.images:OfficeHome",
        "TerraIncognita": "datasets.images:TerraIncognita",
        "DomainNet": "datasets.images:DomainNet",
        "WILDSCamelyon": "datasets.wilds:WILDSCamelyon",
        "WILDSFMoW": "datasets.wilds:WILDSFMoW",
    },
)
# The order settles ties between variants in the collector's auto-* rows.
SELECTORS = Registry(
    "selector",
    {
        "pem": "algorithms.selectors:PredictionEntropy",
        "csm": "algorithms.selectors:CosineDistance",
        "l2sm": "algorithms.selectors:EuclideanDistance",
        "nnm": "algorithms.selectors:DomainDiscriminator",
    },
)
LAUNCHERS = Registry(
    "launcher",
    {
        "local": "sweep.launchers.local:LocalLauncher",
        "multi_gpu": "sweep.launchers.multi_gpu:MultiGpuLauncher",
        "slurm": "sweep.launchers.slurm:SlurmLauncher",
        "dummy": "sweep.launchers.dummy:DummyLauncher",
    },
)
REGISTRIES = {"algorithms": ALGORITHMS, "datasets": DATASETS, "selectors": SELECTORS, "launchers": LAUNCHERS}


def register_algorithm(cls: type[T]) -> type[T]:
    """Class decorator. The class's name is its name in sweeps and tables."""
    _require(cls, "register_algorithm", "update", "predict")
    return ALGORITHMS.add(cls.__name__, cls)


def register_dataset(cls: type[T]) -> type[T]:
    """Class decorator, for a class built as `cls(root, test_envs, hparams)`."""
    _require(cls, "register_dataset", "ENVIRONMENTS", "__getitem__")
    return DATASETS.add(cls.__name__, cls)


def register_selector(name: str) -> Callable[[type[T]], type[T]]:
    """Class decorator, for a subclass of `domainbed_drm.algorithms.Selector`."""
    _require_name(name, "register_selector", r"(?!auto$)[A-Za-z]\w*", "letters, digits and _, and not 'auto'")

    def register(cls: type[T]) -> type[T]:
        _require(cls, "register_selector", "forward")
        return SELECTORS.add(name, cls)

    return register


def register_launcher(name: str) -> Callable[[type[T]], type[T]]:
    """Class decorator, for a subclass of `domainbed_drm.sweep.Launcher`."""
    _require_name(name, "register_launcher", r"\w[\w.-]*", "letters, digits, _, . and -")

    def register(cls: type[T]) -> type[T]:
        _require(cls, "register_launcher", "check", "run")
        return LAUNCHERS.add(name, cls)

    return register


def _require(cls: object, decorator: str, *attributes: str) -> None:
    if not isinstance(cls, type):
        raise InputError(f"@{decorator} goes on a class, not on {cls!r}")
    for attribute in attributes:
        if getattr(cls, attribute, None) is None:
            raise InputError(f"@{decorator}: {cls.__name__} has no {attribute}")


def _require_name(name: object, decorator: str, pattern: str, rule: str) -> None:
    if not isinstance(name, str) or not re.fullmatch(pattern, name):
        raise InputError(f'write @{decorator}("name"), with a name of {rule}; got {name!r}')
