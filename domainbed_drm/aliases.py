"""Released import paths that have moved. Programs, and the pickles of queued Slurm tasks, still find them."""

import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

# A released module, and where its names are now. One that is gone is the very same object as the first of those.
MOVED = {
    "__main__": "cli.main",
    "algorithms.selectors": "algorithms.drm.selectors",
    "algorithms.weighting": "algorithms.drm.weighting",
    "cli.parsing": "core.options core.console",
    "datasets.augmentation": "datasets.images.augmentation",
    "datasets.catalogue": "core.catalogue core.registry",
    "datasets.decoding": "datasets.images.decoding",
    "datasets.folders": "datasets.images.folders",
    "datasets.images": "datasets.images.domain datasets.images.benchmarks",
    "datasets.index": "datasets.images.index",
    "datasets.layouts": "datasets.images.layouts core.catalogue",
    "datasets.manifest": "datasets.images.manifest",
    "datasets.own": "datasets.images.own",
    "download": "datasets.download",
    "download.arranging": "datasets.download.arranging",
    "download.command": "cli.download",
    "download.sources": "datasets.download.sources",
    "download.transfer": "datasets.download.transfer",
    "download.unpacking": "datasets.download.unpacking",
    "errors": "core.errors",
    "escaping": "results.escaping",
    "files": "core.files",
    "hparams": "core.hparams core.search",
    "lazy": "core.lazy",
    "locks": "core.locks",
    "plotting": "results.plotting",
    "plugins": "core.plugins",
    "processes": "core.processes",
    "randomness": "runtime.randomness",
    "records": "core.records",
    "registry": "core.registry",
    "results.bootstrap": "results.intervals",
    "results.rows": "results.notes",
    "run_folder": "core.run_folder",
    "seeding": "core.seeding",
    "settings": "core.identity",
    "spec": "core.spec",
    "studies.command": "cli.study",
    "sweep": "sweep.launchers.slurm_options",
    "sweep.__main__": "cli.sweep",
    "sweep.cleanup": "cli.sweep",
    "sweep.launch": "cli.sweep",
    "sweep.options": "sweep.launchers.slurm_options sweep.launchers.pooled cli.sweep",
    "sweep.pool": "sweep.launchers.pool",
    "sweep.slurm_queue": "sweep.launchers.slurm_queue",
    "sweep.slurm_task": "sweep.launchers.slurm_task",
    "sweep.status": "cli.sweep",
    "testing": "testing.bench",
    "training.cache": "datasets.images.content",
    "training.device": "runtime.device",
    "training.evaluation": "training.scorers training.scores training.reader",
    "training.features": "training.cached_domains",
    "training.image_cache": "training.cached_domains training.cache",
    "training.report": "training.run_log core.selection",
    "training.run": "training.opening",
    "training.state": "runtime.module_state",
    "training.tensor_files": "runtime.tensor_files",
    "variants": "core.variants core.variant_reading",
    "warm": "core.warm",
}
RENAMED = {"LaunchOptions": "SlurmOptions"}
_PREFIX = "domainbed_drm."


def install() -> None:
    sys.meta_path.insert(0, _Finder())


class _Finder:
    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        if not name.startswith(_PREFIX) or name.removeprefix(_PREFIX) not in MOVED:
            return None
        spec = PathFinder.find_spec(name, path)
        if spec and spec.origin and name.replace(".", "/") in spec.origin:  # and not a namesake in an alias's folder
            spec.loader = _RemainingModule(name, spec.origin)
            return spec
        return ModuleSpec(name, _GoneModule(name, ""))


class _RemainingModule(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        _fall_back(module, _homes(self.name))


class _GoneModule(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        first, *others = _homes(self.name)
        sys.modules[self.name] = import_module(first)
        if others:
            _fall_back(sys.modules[first], others)


def _homes(name: str) -> list[str]:
    return [_PREFIX + home for home in MOVED[name.removeprefix(_PREFIX)].split()]


def _fall_back(module: ModuleType, homes: Sequence[str]) -> None:
    lazy = vars(module).get("__getattr__")

    def find(name: str) -> Any:
        # Dunders and a package's own submodules are asked for in the course of an import, and must start no other.
        is_submodule = "__path__" in vars(module) and PathFinder.find_spec(name, module.__path__)
        for home in () if name.startswith("_") or is_submodule else homes:
            if (current := RENAMED.get(name, name)) in (names := vars(import_module(home))):
                return names[current]
        if lazy:
            return lazy(name)
        raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")

    vars(module)["__getattr__"] = find
