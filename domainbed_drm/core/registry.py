"""The names that sweeps and tables use. Built-ins are listed by module path, so listing imports no torch."""

import os
import re
import sys
import unicodedata
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, TypeVar

from domainbed_drm.core.catalogue import CATALOGUE, DatasetInfo
from domainbed_drm.core.errors import InputError, log, unknown

T = TypeVar("T")
# A plugin for an earlier release may have taken these names.
_BUILT_IN_LATER = ("DRM_Residual", "MIRO", "DRM_MIRO", "GradientBoosting", "LogisticRegression")


def _imported(path: str) -> Any:
    """What `module:attribute` names within this package."""
    return resolve_name(f"domainbed_drm.{path}")


class Registry:
    def __init__(self, kind: str, builtins: Mapping[str, str], sources: Mapping[str, str] | None = None):
        """`builtins` maps names, and `sources` the prefixes of `prefix:Name`, to `module:attribute`."""
        self.kind = kind
        self.builtins = dict(builtins)
        self._sources = dict(sources or {})
        self._added: dict[str, Any] = {}

    def __iter__(self) -> Iterator[str]:
        """Built-ins in their fixed order, then the others by name, whichever plugin was loaded first."""
        return iter([*self.builtins, *sorted(self._added.keys() - self.builtins)])

    def __contains__(self, name: object) -> bool:
        return name in self.builtins or name in self._added

    def __getitem__(self, name: str) -> Any:
        prefix, colon, _ = name.partition(":")
        if colon and prefix in self._sources:
            return _imported(self._sources[prefix])(name)
        if name in self._added:
            return self._added[name]
        if name in self.builtins:
            return _imported(self.builtins[name])
        error = unknown(self.kind, name, self)
        kinds = [key for key, other in REGISTRIES.items() if other is not self and {name, name.lower()} & {*other}]
        raise InputError(f"{error} It is among the {kinds[0]}.") if kinds else error

    def added(self) -> dict[str, Any]:
        return dict(self._added)

    def add(self, name: str, entry: T) -> T:
        origin = self._added[name].__module__ if name in self._added else None
        if name in _BUILT_IN_LATER and self.kind == "algorithm" and not origin:
            log.warning("the %s of %s takes the place of the built-in one", name, getattr(entry, "__module__", ""))
        elif name in self and not (origin and _is_redefinition(entry, self._added[name])):
            owner = f"from {origin}" if origin else "built in"
            raise InputError(f"the {self.kind} name {name!r} is already registered ({owner}); choose another")
        self._added[name] = entry
        return entry

    def replace(self, name: str, entry: type) -> None:
        self._added[name] = entry

    def remove(self, name: str) -> None:
        del self._added[name]

    def rank(self, name: str) -> tuple[int, str]:
        """A sort key that needs no plugin."""
        order = list(self.builtins)
        return (order.index(name) if name in self.builtins else len(order), name)


def _is_redefinition(new: Any, old: type) -> bool:
    """As when a notebook's cell runs again, or a module is reloaded."""
    if new.__module__ != old.__module__:
        return False
    at_top_level = getattr(sys.modules.get(old.__module__), old.__qualname__, None) in (old, new)
    return old.__module__ == "__main__" or (at_top_level and new.__qualname__ == old.__qualname__)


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
        "MIRO": "algorithms.miro:MIRO",
        "DRM": "algorithms.drm.model:DRM",
        "DRM_CORAL": "algorithms.drm.model:DRM_CORAL",
        "DRM_MIRO": "algorithms.miro:DRM_MIRO",
        "DRM_Separate": "algorithms.drm.model:DRM_Separate",
        "DRM_Pooled": "algorithms.drm.model:DRM_Pooled",
        "DRM_Residual": "algorithms.drm.residual:DRM_Residual",
        "ERM_Gray": "algorithms.erm:ERM_Gray",
        "GradientBoosting": "algorithms.scikit_learn:GradientBoosting",
        "LogisticRegression": "algorithms.scikit_learn:LogisticRegression",
    },
    sources={"domainbed": "compat.borrowed:borrowed_algorithm"},
)
# For each kind of `KIND:PATH`: what opens it, and what makes its class. Both take the reference and its options.
OWN_DATA = {
    **dict.fromkeys(
        ["folder", "manifest"], ("datasets.images.own:open_own", "datasets.images.benchmarks:own_dataset_class")
    ),
    **dict.fromkeys(["table", "arrays"], ("datasets.tables.own:open_table", "datasets.tables.dataset:table_class")),
}
DATASETS = Registry(
    "dataset",
    {name: f"datasets.{info.module}:{name}" for name, info in CATALOGUE.items()},
    sources={kind: cls for kind, (_, cls) in OWN_DATA.items()},
)
HOOKS = Registry(
    "hook",
    {
        "sma": "hooks.sma:SimpleMovingAverage",
        "swad": "hooks.swad:SWAD",
        "tensorboard": "hooks.curves:TensorBoard",
        "wandb": "hooks.curves:WeightsAndBiases",
    },
)
LOGGING_HOOKS = ("tensorboard", "wandb")  # they add nothing to the records, and so nothing to a run's id
ADAPTERS = Registry(
    "adapter",
    {
        "t3a": "adapters.t3a:T3A",
        "tent": "adapters.batch_norm:Tent",
        "bn": "adapters.batch_norm:BatchStatistics",
        "retrain": "adapters.retrain:Retrain",
        "target_head": "adapters.heads.methods:TargetHead",
        "label_shift": "adapters.heads.methods:LabelShift",
        "recentre": "adapters.heads.methods:Recentre",
        "labels_only": "adapters.heads.methods:LabelsOnly",
        "refit": "adapters.heads.methods:Refit",
    },
)
# The order settles ties between variants in the collector's auto-* rows.
SELECTORS = Registry(
    "selector",
    {
        "pem": "algorithms.drm.selectors:PredictionEntropy",
        "csm": "algorithms.drm.selectors:CosineDistance",
        "l2sm": "algorithms.drm.selectors:EuclideanDistance",
        "nnm": "algorithms.drm.selectors:DomainDiscriminator",
    },
)
METRICS = Registry(
    "metric",
    {
        "accuracy": "core.metrics:Accuracy",
        "balanced_accuracy": "core.metrics:BalancedAccuracy",
        "macro_f1": "core.metrics:MacroF1",
        "worst_class": "core.metrics:WorstClass",
        "worst_group": "core.metrics:WorstGroup",
        "ece": "core.metrics:CalibrationError",
        "nll": "core.metrics:NegativeLogLikelihood",
        "auroc": "core.metrics:AreaUnderRoc",
        "auprc": "core.metrics:AveragePrecision",
    },
)
BACKBONES = Registry("backbone", {})
LAUNCHERS = Registry(
    "launcher",
    {
        "local": "sweep.launchers.local:LocalLauncher",
        "multi_gpu": "sweep.launchers.multi_gpu:MultiGpuLauncher",
        "slurm": "sweep.launchers.slurm.launcher:SlurmLauncher",
        "inline": "sweep.launchers.inline:InlineLauncher",
        "dummy": "sweep.launchers.dummy:DummyLauncher",
    },
)
REGISTRIES = {
    "algorithms": ALGORITHMS,
    "hooks": HOOKS,
    "adapters": ADAPTERS,
    "datasets": DATASETS,
    "selectors": SELECTORS,
    "metrics": METRICS,
    "backbones": BACKBONES,
    "launchers": LAUNCHERS,
}
_PLAIN_NAME = (r"\w[\w.-]*", "letters, digits, _, . and -")


def register_algorithm(cls: type[T]) -> type[T]:
    """Class decorator. The class's name is its name in sweeps and tables."""
    _require(cls, "register_algorithm", "update", "predict")
    return ALGORITHMS.add(cls.__name__, cls)


def register_dataset(cls: type[T]) -> type[T]:
    """Class decorator, for a class built as `cls(root, test_envs, hparams)`."""
    _require(cls, "register_dataset", "ENVIRONMENTS", "__getitem__")
    return DATASETS.add(cls.__name__, cls)


def register_hook(name: str) -> Callable[[type[T]], type[T]]:
    """Class decorator, for a subclass of `domainbed_drm.Hook`."""
    return _registering(HOOKS, name, _PLAIN_NAME, "after_step", "models", "on_record", "state_dict")


def register_adapter(name: str) -> Callable[[type[T]], type[T]]:
    """Class decorator, for a subclass of `domainbed_drm.Adapter`."""
    return _registering(ADAPTERS, name, _PLAIN_NAME, "observe_sources", "fit", "predict", "BATCH_SIZE")


def register_selector(name: str) -> Callable[[type[T]], type[T]]:
    """Class decorator, for a subclass of `domainbed_drm.algorithms.Selector`."""
    return _registering(SELECTORS, name, (r"(?!auto$)[A-Za-z]\w*", "letters, digits and _, and not 'auto'"), "forward")


def register_metric(name: str) -> Callable[[type[T]], type[T]]:
    """Class decorator, for a subclass of `domainbed_drm.Metric`."""
    return _registering(METRICS, name, _PLAIN_NAME, "compute", "HIGHER_IS_BETTER", "NEEDS_PROBABILITIES")


def register_backbone(name: str) -> Callable[[type[T]], type[T]]:
    """Class decorator, for a torch module that is built as `cls(input_shape)` and gives (samples, features)."""
    rule = (r"(?!(auto|cnn|mlp)$)\w[\w.-]*", "letters, digits, _, . and -, and not auto, cnn or mlp")
    return _registering(BACKBONES, name, rule, "forward", "state_dict")


def register_launcher(name: str) -> Callable[[type[T]], type[T]]:
    """Class decorator, for a subclass of `domainbed_drm.sweep.Launcher`."""
    return _registering(LAUNCHERS, name, _PLAIN_NAME, "check", "run")


def _registering(
    registry: Registry, name: object, rule: tuple[str, str], *attributes: str
) -> Callable[[type[T]], type[T]]:
    decorator = f"register_{registry.kind}"
    pattern, wanted = rule
    if not isinstance(name, str) or not re.fullmatch(pattern, name):
        raise InputError(f'write @{decorator}("name"), with a name of {wanted}; got {name!r}')

    def register(cls: type[T]) -> type[T]:
        _require(cls, decorator, *attributes)
        return registry.add(name, cls)

    return register


def _require(cls: object, decorator: str, *attributes: str) -> None:
    if not isinstance(cls, type):
        raise InputError(f"@{decorator} goes on a class, not on {cls!r}")
    for attribute in attributes:
        if getattr(cls, attribute, None) is None:
            raise InputError(f"@{decorator}: {cls.__name__} has no {attribute}")


def is_own_data(reference: str) -> bool:
    kind, colon, _ = reference.partition(":")
    return bool(colon) and kind in OWN_DATA


def absolute_reference(reference: str) -> str:
    """A reference that means the same in any working folder."""
    kind, _, path = reference.partition(":")
    return f"{kind}:{os.path.abspath(os.path.expanduser(path))}" if is_own_data(reference) and path else reference


def split_reference(reference: str) -> tuple[str, str]:
    """The kind and the absolute path of the user's own data."""
    kind, _, path = absolute_reference(reference).partition(":")
    if not path:
        raise InputError(f"{reference} needs a path after the colon")
    return kind, path


def dataset_name(reference: str) -> str:
    """In tables, the user's own data goes by its folder's name or its file's stem."""
    if not is_own_data(reference):
        return reference
    path = Path(split_reference(reference)[1])
    return unicodedata.normalize("NFC", path.name if path.is_dir() else path.stem)


def dataset_class(reference: str, options: Mapping[str, Any] | None = None) -> Any:
    if is_own_data(reference):
        return _imported(OWN_DATA[reference.partition(":")[0]][1])(reference, options)
    return DATASETS[reference]


def dataset_info(reference: str, options: Mapping[str, Any] | None = None) -> DatasetInfo:
    """The facts of a registered name, or of the user's own data under its `--dataset_options`."""
    if is_own_data(reference):
        return _imported(OWN_DATA[reference.partition(":")[0]][0])(reference, options)[0]
    if options and reference in DATASETS:
        raise InputError(f"{reference} takes no --dataset_options; they are for {', '.join(OWN_DATA)}")
    if reference in CATALOGUE:
        return CATALOGUE[reference]
    if reference not in DATASETS:
        if (os.sep in reference or "." in reference) and os.path.exists(reference):
            kinds = ["folder"] if os.path.isdir(reference) else ["manifest", "table", "arrays"]
            ways = " or ".join(f"{kind}:{reference}" for kind in kinds)
            raise InputError(f"unknown dataset {reference!r}. For your own data, write {ways}")
        raise unknown("dataset", reference, DATASETS)
    cls = DATASETS[reference]
    domains = tuple(str(name) for name in cls.ENVIRONMENTS)
    if len(set(domains)) < max(2, len(domains)):
        raise InputError(f"{reference}.ENVIRONMENTS must name at least two domains, each once")
    return DatasetInfo(
        reference,
        domains,
        small_images=getattr(cls, "SMALL_IMAGES", False),
        steps=getattr(cls, "N_STEPS", DatasetInfo.steps),
        checkpoint_freq=getattr(cls, "CHECKPOINT_FREQ", DatasetInfo.checkpoint_freq),
        hparams=getattr(cls, "HPARAMS", {}),
    )
