"""Loading the user's algorithms, hooks, adapters, datasets, selectors, metrics, backbones and launchers."""

import hashlib
import importlib
import re
import sys
import traceback
from collections.abc import Collection, Iterable, Mapping
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from domainbed_drm.core.errors import InputError, describe
from domainbed_drm.core.plugins import sources
from domainbed_drm.core.plugins.code_digest import Outline, outline_of
from domainbed_drm.core.plugins.code_parts import PATCHES, has_only_files, part_name, recorded_code
from domainbed_drm.core.plugins.patches import has_patches
from domainbed_drm.core.plugins.sources import Texts, texts_digest, with_imports
from domainbed_drm.core.registry import REGISTRIES
from domainbed_drm.core.spec.run_spec import RunSpec
from domainbed_drm.core.warm import keep_warm, kept_warm

ENTRY_POINT_GROUP = "domainbed_drm.plugins"
Entries = Mapping[tuple[str, str], type]  # by registry and name


class Plugin(NamedTuple):
    name: str
    file_hash: str  # of its bytes, which is all that records of formats 1 and 2 know of it
    texts: Texts  # as they were run: its own, and then those of the local modules that it imports
    entries: Entries
    patches: bool
    is_installed: bool  # through an entry point, so every process loads it

    def digest(self, cls: type | None = None) -> str:
        """Of all its code but the other classes that it registers."""
        return texts_digest(self.texts, unless_named={own.__name__ for own in self.entries.values() if own is not cls})


_loaded: dict[str, Plugin] = {}
_adopted: dict[type, Outline] = {}


def load_plugins(references: Iterable[str] = ()) -> tuple[str, ...]:
    """Load the installed plugins and then these files or modules, each once, or again if it was edited.

    Returns the references in a form that another process finds from any folder.
    """
    from importlib.metadata import entry_points

    with keep_warm():
        _reload_edited()
        for point in sorted(entry_points(group=ENTRY_POINT_GROUP), key=lambda point: point.name):
            _load(point.module, is_installed=True)
        keys = tuple(dict.fromkeys(map(_key_of, references)))
        for key in keys:
            _load(key)
    # The caller may have imported a plugin too, and passed a class of that copy.
    for (registry, name), registered in _entries().items():
        for plugin in _loaded.values():
            if (cls := plugin.entries.get((registry, name))) and cls.__module__ == registered.__module__ != "__main__":
                REGISTRIES[registry].replace(name, cls)
    return keys


def loaded_references() -> tuple[str, ...]:
    """Of all plugins that this process was asked to load, so that its workers know what it knows."""
    return tuple(reference for reference, plugin in _loaded.items() if not plugin.is_installed)


def plugin_digests(spec: RunSpec) -> dict[str, str]:
    """The digest of each part of the user's code that this run uses, and the hash of each plugin's file."""
    digests: dict[str, str] = {}
    for plugin in sorted(_loaded.values(), key=lambda plugin: plugin.file_hash):
        if plugin.patches or any(spec.uses(*entry) for entry in plugin.entries):
            earlier = digests.get(plugin.name)  # two files may share a name
            joined = hashlib.sha256(f"{earlier}{plugin.file_hash}".encode()).hexdigest()
            digests[plugin.name] = joined if earlier else plugin.file_hash
    if patches := patches_digest():
        digests[PATCHES] = patches
    return digests | {part_name(*entry): entry_digest(*entry) for entry in sorted(_entries()) if spec.uses(*entry)}


def patches_digest() -> str:
    """Of the plugins that change other code, whatever they are called. Empty if there are none."""
    digests = sorted(plugin.digest() for plugin in _loaded.values() if plugin.patches)
    return sources.digest(digests) if digests else ""


def entry_digest(registry: str, name: str) -> str:
    """Of the code of a registry's entry. Empty for a built-in one."""
    cls = REGISTRIES[registry].added().get(name)
    return _class_digest(cls) if cls else ""


@kept_warm  # a class that counts its own steps keeps one digest for the length of a call
def _class_digest(cls: type) -> str:
    if plugin := _plugin_of(cls):
        return plugin.digest(cls)
    outline = _adopted.get(cls) or outline_of(cls)
    texts = with_imports(outline.imports)
    if texts and not has_patches(texts):  # what it imports as it runs must be what was read here
        paths = sources.module_paths()
        sources.drop_modules(_unshared(texts) - {paths.get(own.__module__) for own in _entries().values()})
    return sources.digest([outline.digest, texts_digest(texts)])


def has_changed_since(record: Mapping[str, Any]) -> bool:
    """Whether this process would build a record's model or data with other code than its run did."""
    then, args, backbone = recorded_code(record), record["args"], record["hparams"].get("backbone")
    named = [("algorithms", args["algorithm"]), ("datasets", args["dataset"]), ("backbones", backbone)]
    used = {entry: cls for entry, cls in _entries().items() if entry in named}
    if has_only_files(then):
        return any(own.file_hash not in then.values() for own in filter(None, map(_plugin_of, used.values())))
    is_patched_alike = then.get(PATCHES) in (None, patches_digest())
    return not is_patched_alike or any(then.get(part_name(*entry)) != entry_digest(*entry) for entry in used)


def _plugin_of(cls: type) -> Plugin | None:
    """If one plugin imports another, the inner one."""
    owners = (plugin for plugin in _loaded.values() if cls in plugin.entries.values())
    return min(owners, key=lambda plugin: len(plugin.texts), default=None)


def live_classes(specs: Iterable[RunSpec]) -> dict[tuple[str, str], type]:
    """What these runs use that only this process knows: the entries of a script or a notebook, and not of a plugin."""
    live = {entry: cls for entry, cls in sorted(_entries().items()) if not _plugin_of(cls)}
    return {entry: cls for spec in specs for entry, cls in live.items() if spec.uses(*entry)}


def adopt_classes(classes: Entries, outlines: Mapping[type, Outline]) -> None:
    """Register another process's live classes, whose source only that process has."""
    _adopted.update(outlines)
    for (registry, name), cls in classes.items():
        REGISTRIES[registry].replace(name, cls)


def _key_of(reference: str) -> str:
    path = Path(reference).expanduser()
    if path.is_file() or (path / "__init__.py").is_file():
        return str(path.resolve())
    if reference.endswith(".py") or not re.fullmatch(r"\w+(\.\w+)*", reference):
        raise InputError(f"the plugin file {reference} doesn't exist")
    return reference


@kept_warm  # a worker stays with the code that it began with
def _reload_edited() -> None:
    edited = {key: p for key, p in _loaded.items() if texts_digest(with_imports(p.texts)) != texts_digest(p.texts)}
    for key, plugin in edited.items():
        if has_patches(plugin.texts) or sources.module_paths().get("__main__") in plugin.texts:
            raise InputError(f"the plugin {key} was edited, and what it has done can't be undone; restart Python")
    for key in edited:
        del _loaded[key]
    for plugin in edited.values():
        _forget(plugin.texts, plugin.entries.values())
    for key, plugin in edited.items():
        if next(iter(plugin.texts)).exists():  # or it was moved
            _load(key, plugin.is_installed)


def _forget(files: Iterable[Path], classes: Collection[type] = ()) -> None:
    """So that importing these files runs them again, and registers their classes anew."""
    modules = sources.drop_modules(_unshared(files))
    for (registry, name), cls in _entries().items():
        if cls.__module__ in modules or (cls in classes and not _plugin_of(cls)):
            REGISTRIES[registry].remove(name)


def _unshared(files: Iterable[Path]) -> set[Path]:
    return set(files).difference(*(plugin.texts for plugin in _loaded.values()))


def _load(key: str, is_installed: bool = False) -> None:
    if key in _loaded:
        return
    path = Path(key)
    if path.is_absolute() and str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # for its sibling modules; last, so that it shadows nothing
    files = [path / "__init__.py" if path.is_dir() else path] if path.is_absolute() else sources.module_files(key)
    texts = with_imports(files)
    if not is_installed and not has_patches(texts):
        _forget(texts)  # the caller may have imported them before an edit
    before, modules_before = _entries(), set(sys.modules)
    try:
        module = _import_file(path, files[0]) if path.is_absolute() else importlib.import_module(key)
    except (Exception, SystemExit) as error:
        for registry, entry in _entries().keys() - before:
            REGISTRIES[registry].remove(entry)
        raise InputError(f"the plugin {key} failed to import{_place(error)}: {describe(error)}") from error
    # With those that only running it could find, as after a change to sys.path.
    imported = [(name, file) for name, file in sources.module_paths().items() if name not in modules_before]
    texts = with_imports([*with_imports(files), *(f for name, f in imported if sources.is_local(name, str(f)))])
    entries = {
        entry: cls
        for entry, cls in _entries().items()
        if entry not in before or f"{cls.__module__}.".startswith(f"{module.__name__}.")  # it was imported earlier
    }
    name = path.name if path.is_absolute() else key
    _loaded[key] = Plugin(name, _file_hash(module), texts, entries, not entries or has_patches(texts), is_installed)


def _entries() -> dict[tuple[str, str], type]:
    return {(kind, name): cls for kind, registry in REGISTRIES.items() for name, cls in registry.added().items()}


def _import_file(path: Path, file: Path) -> ModuleType:
    for name, loaded in sources.module_paths().items():
        if loaded == file:
            return sys.modules[name]
    name = f"domainbed_drm_plugin_{hashlib.sha256(bytes(path)).hexdigest()[:12]}"
    if path.suffix in (".py", "") and path.stem.isidentifier() and path.stem not in sys.modules:
        found = importlib.util.find_spec(path.stem)
        if found and found.origin == str(file):
            name = path.stem  # a sibling that imports it then gets this module, and registers nothing twice
    spec = spec_from_file_location(name, file, loader=sources.ReadOnce(name, str(file)))
    assert spec and spec.loader
    sys.modules[name] = module = module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module


def _file_hash(module: ModuleType) -> str:
    files = sorted(file for folder in getattr(module, "__path__", []) for file in Path(folder).rglob("*.py"))
    files = files or [Path(str(getattr(module, "__file__", "")))]
    return hashlib.sha256(b"".join(sources.read(file.resolve()) for file in files if file.is_file())).hexdigest()


def _place(error: BaseException) -> str:
    """The first line outside this package and the import machinery: the plugin's own."""
    ours = str(Path(__file__).parents[2]) + "/"
    machinery = (ours, "<frozen", str(Path(importlib.__file__).parent))
    frames = [f for f in traceback.extract_tb(error.__traceback__) if not f.filename.startswith(machinery)]
    if frames:
        own = [frame for frame in frames if frame.filename == frames[0].filename][-1]
        return f" ({own.filename}, line {own.lineno})"
    return f" ({error.filename}, line {error.lineno})" if isinstance(error, SyntaxError) else ""
