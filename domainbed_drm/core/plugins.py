"""Loading the user's algorithms, hooks, adapters, datasets, selectors, metrics, backbones and launchers."""

import hashlib
import importlib
import re
import sys
import traceback
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from importlib.machinery import SourceFileLoader
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import CodeType, ModuleType
from typing import NamedTuple

from domainbed_drm.core.code_digest import code_digest
from domainbed_drm.core.errors import InputError, describe
from domainbed_drm.core.registry import REGISTRIES
from domainbed_drm.core.spec import RunSpec

ENTRY_POINT_GROUP = "domainbed_drm.plugins"


class Plugin(NamedTuple):
    name: str
    digest: str
    entries: set[tuple[str, str]]  # (registry, name)
    module: str = ""
    is_installed: bool = False  # through an entry point, so every process loads it


_loaded: dict[str, Plugin] = {}


def load_plugins(references: Iterable[str] = ()) -> tuple[str, ...]:
    """Load the installed plugins and then these files or modules, each once.

    Returns the references in a form that another process finds from any folder.
    """
    from importlib.metadata import entry_points

    for point in sorted(entry_points(group=ENTRY_POINT_GROUP), key=lambda point: point.name):
        _load(point.module, point.module, partial(importlib.import_module, point.module), is_installed=True)
    return tuple(dict.fromkeys(_load_reference(reference) for reference in references))


def loaded_references() -> tuple[str, ...]:
    """Of all plugins that this process was asked to load, so that its workers know what it knows."""
    return tuple(reference for reference, plugin in _loaded.items() if not plugin.is_installed)


def plugin_digests(spec: RunSpec) -> dict[str, str]:
    """The hash of the source of each plugin, and of each live class, that can affect this run."""
    # A plugin that registers nothing may patch anything.
    found = [p for p in _loaded.values() if not p.entries or any(spec.uses(*entry) for entry in p.entries)]
    found += [Plugin(name, code_digest(cls), set()) for (_, name), cls in live_classes([spec]).items()]
    digests: dict[str, str] = {}
    for plugin in sorted(found, key=lambda plugin: plugin.digest):
        earlier = digests.get(plugin.name)  # two files may share a name
        digests[plugin.name] = (
            hashlib.sha256((earlier + plugin.digest).encode()).hexdigest() if earlier else plugin.digest
        )
    return digests


def entry_digest(registry: str, name: str) -> str:
    """The hash of the plugin, or of the live class, that a registry's entry comes from. Empty for a built-in one."""
    added = REGISTRIES[registry].added()
    if name not in added:
        return ""
    return next((p.digest for p in _loaded.values() if (registry, name) in p.entries), None) or code_digest(added[name])


def live_classes(specs: Iterable[RunSpec]) -> dict[tuple[str, str], type]:
    """What these runs use that only this process knows: the entries of a script or a notebook, and not of a plugin."""
    loaded = {entry for plugin in _loaded.values() for entry in plugin.entries}
    modules = tuple(f"{plugin.module}." for plugin in _loaded.values())
    classes = {entry: REGISTRIES[entry[0]][entry[1]] for entry in sorted(_entries() - loaded)}
    live = {entry: cls for entry, cls in classes.items() if not f"{cls.__module__}.".startswith(modules)}
    return {entry: cls for spec in specs for entry, cls in live.items() if spec.uses(*entry)}


def adopt_classes(classes: Mapping[tuple[str, str], type]) -> None:
    """Register another process's live classes. Importing their module may have done so already."""
    for (registry, name), cls in classes.items():
        if name not in REGISTRIES[registry]:
            REGISTRIES[registry].add(name, cls)


def _load_reference(reference: str) -> str:
    path = Path(reference).expanduser()
    if path.is_file() or (path / "__init__.py").is_file():
        path = path.resolve()
        _load(str(path), path.name, partial(_import_file, path))
        return str(path)
    if reference.endswith(".py") or not re.fullmatch(r"\w+(\.\w+)*", reference):
        raise InputError(f"the plugin file {reference} doesn't exist")
    _load(reference, reference, partial(importlib.import_module, reference))
    return reference


def _load(key: str, name: str, do_import: Callable[[], ModuleType], is_installed: bool = False) -> None:
    if key in _loaded:
        return
    before = _entries()
    try:
        module = do_import()
    except (Exception, SystemExit) as error:
        for registry, entry in _entries() - before:
            REGISTRIES[registry].remove(entry)
        raise InputError(f"the plugin {key} failed to import{_place(error)}: {describe(error)}") from error
    _loaded[key] = Plugin(name, _source_digest(module), _entries() - before, module.__name__, is_installed)


def _entries() -> set[tuple[str, str]]:
    return {(kind, name) for kind, registry in REGISTRIES.items() for name in registry.added()}


class _UncachedLoader(SourceFileLoader):
    """Bytecode is dated to the second, so a quick edit could run old code under the new source's hash."""

    def get_code(self, fullname: str | None) -> CodeType:
        return compile(self.get_data(self.path), self.path, "exec", dont_inherit=True)


def _import_file(path: Path) -> ModuleType:
    file = path / "__init__.py" if path.is_dir() else path
    for module in list(sys.modules.values()):
        if isinstance(module, ModuleType) and vars(module).get("__file__") == str(file):
            return module
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # for its sibling modules; last, so that it shadows nothing
    name = f"domainbed_drm_plugin_{hashlib.sha256(bytes(path)).hexdigest()[:12]}"
    if path.suffix in (".py", "") and path.stem.isidentifier() and path.stem not in sys.modules:
        found = importlib.util.find_spec(path.stem)
        if found and found.origin == str(file):
            name = path.stem  # a sibling that imports it then gets this module, and registers nothing twice
    spec = spec_from_file_location(name, file, loader=_UncachedLoader(name, str(file)))
    assert spec and spec.loader
    sys.modules[name] = module = module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module


def _source_digest(module: ModuleType) -> str:
    folders = getattr(module, "__path__", [])
    files = sorted(file for folder in folders for file in Path(folder).rglob("*.py"))
    if not files and getattr(module, "__file__", None):
        files = [Path(str(module.__file__))]
    return hashlib.sha256(b"".join(file.read_bytes() for file in files if file.is_file())).hexdigest()


def _place(error: BaseException) -> str:
    """The first line outside this package and the import machinery: the plugin's own."""
    ours = str(Path(__file__).parents[1]) + "/"
    machinery = (ours, "<frozen", str(Path(importlib.__file__).parent))
    frames = [f for f in traceback.extract_tb(error.__traceback__) if not f.filename.startswith(machinery)]
    if frames:
        own = [frame for frame in frames if frame.filename == frames[0].filename][-1]
        return f" ({own.filename}, line {own.lineno})"
    return f" ({error.filename}, line {error.lineno})" if isinstance(error, SyntaxError) else ""
