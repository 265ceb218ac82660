"""The user's source files: what they say, whatever their layout, and which others they import.

Within one call or command each file is read once, and imported from that text, so a digest is of the code that runs.
"""

import ast
import hashlib
import importlib
import site
import sys
import sysconfig
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cache
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import find_spec
from pathlib import Path
from types import CodeType
from typing import Any

from domainbed_drm.core.warm import kept_warm

Texts = Mapping[Path, bytes]

_LIBRARIES = (sysconfig.get_path("stdlib"), *site.getsitepackages(), "<frozen")
_FRAMEWORKS = ("domainbed_drm", "domainbed", "torch", "numpy")  # libraries even in a checkout: they can't be reloaded
_resolved = cache(Path.resolve)


def digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()


def syntax(node: Any) -> Any:
    """A tree without positions, docstrings, or the empty fields in which versions of Python differ."""
    match node:
        case ast.Pass() | ast.Expr(ast.Constant()):
            return None
        case ast.Constant(value):
            return ascii(value)
        case ast.JoinedStr(parts):
            return [syntax(part) for part in parts if getattr(part, "value", None) != ""]
        case ast.AST():
            return type(node).__name__, [(name, syntax(own)) for name, own in sorted(ast.iter_fields(node)) if own]
        case list():
            return [own for item in node if (own := syntax(item)) or item is None]
    return node


@cache
def statements(text: bytes) -> list[ast.stmt]:
    """Those that an import runs. A file that can't be parsed has none, and importing it says why."""
    try:
        body = ast.parse(text).body
    except (SyntaxError, ValueError):
        return []
    main = "__name__ == '__main__'"
    return [s for s in body if not (isinstance(s, ast.If) and not s.orelse and ast.unparse(s.test) == main)]


def texts_digest(texts: Texts, unless_named: Collection[str] = ()) -> str:
    """It leaves out the classes with these names, unless the rest mentions them."""
    found = [(getattr(s, "name", ""), syntax(s)) for text in texts.values() for s in statements(text)]
    left_out = set(unless_named)
    while True:
        kept = ascii([tree for name, tree in found if tree and name not in left_out])
        mentioned = {name for name in left_out if ascii(name) in kept}
        if not mentioned:
            return digest(kept)
        left_out -= mentioned


def is_local(module: str, file: str) -> bool:
    """Whether it is the user's code, and no library's."""
    is_installed = file.startswith(_LIBRARIES) or "site-packages" in file or "dist-packages" in file
    return not is_installed and module.partition(".")[0] not in _FRAMEWORKS


def with_imports(files: Iterable[Path]) -> dict[Path, bytes]:
    """These files and the local ones that they import, directly or not, in an order that no path affects."""
    texts: dict[Path, bytes] = {}
    queue = list(files)
    for file in queue:
        if file not in texts and file.is_file():
            texts[file] = read(file)
            queue += imported_files(statements(texts[file]), file)
    return texts


def imported_files(body: list[Any], importer: Path) -> Iterator[Path]:
    """Those that are local, or of the importer's own package. It imports none of them."""
    for name in _imported_names(body):
        parts = name.lstrip(".").split(".")
        if level := len(name) - len(name.lstrip(".")):
            yield from _files_along([*importer.parents][level - 1 : level], parts)
        else:
            places = [p for p in _places_of(parts[0]) if is_local(name, str(p)) or importer.is_relative_to(p)]
            yield from _files_along(places, parts[1:])


def module_files(name: str) -> list[Path]:
    """A module's file, and then those of the packages above it."""
    top, *rest = name.split(".")
    return [*_files_along(_places_of(top), rest)][::-1]


def _imported_names(body: list[Any]) -> Iterator[str]:
    for node in ast.walk(ast.Module(body, [])):
        match node:
            case ast.Import(aliases):
                yield from (alias.name for alias in aliases)
            case ast.ImportFrom(module, aliases, level):
                yield from ("." * level + (f"{module}." if module else "") + alias.name for alias in aliases)
            case ast.Call(function, [ast.Constant(str(name)), *_]):
                if ast.unparse(function).endswith(("import_module", "__import__")):
                    yield name


def _places_of(top: str) -> list[Path]:
    with suppress(ImportError, ValueError):
        if top != "__main__" and (spec := find_spec(top)) and spec.origin not in ("built-in", "frozen"):
            return [_resolved(Path(place)) for place in spec.submodule_search_locations or [str(spec.origin)]]
    return []


def _files_along(places: list[Path], parts: list[str]) -> Iterator[Path]:
    for place in places:
        for depth in range(len(parts) + 1):
            path = place.joinpath(*parts[:depth])
            yield from filter(Path.is_file, [(path / "__init__.py").resolve(), path.with_suffix(".py").resolve()])


@kept_warm
def _read_so_far() -> dict[Path, bytes]:
    return {}


def read(file: Path) -> bytes:
    return _read_so_far().get(file) or _read_so_far().setdefault(file, file.read_bytes())


class ReadOnce(SourceFileLoader):
    """Imports the text that `read` gives. Cached bytecode is dated to the second, and so can miss a quick edit."""

    def get_code(self, fullname: str | None) -> CodeType:
        return compile(read(Path(self.path).resolve()), self.path, "exec", dont_inherit=True)

    @classmethod
    def find_spec(cls, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        """It acts only within a call that has read some of the user's code."""
        spec = PathFinder.find_spec(name, path, target) if _read_so_far() else None
        file = spec.origin if spec and type(spec.loader) is SourceFileLoader else None
        if spec and file and (is_local(name, file) or _resolved(Path(file)) in _read_so_far()):
            spec.loader = cls(name, file)
        return spec


sys.meta_path.insert(sys.meta_path.index(PathFinder), ReadOnce)


def module_paths() -> dict[str, Path]:
    """The file of each module in memory."""
    files = {name: getattr(module, "__dict__", {}).get("__file__") for name, module in sys.modules.copy().items()}
    return {name: _resolved(Path(file)) for name, file in sorted(files.items()) if isinstance(file, str)}


def drop_modules(files: Collection[Path]) -> set[str]:
    """So that an import runs these files again. Returns the modules' names."""
    names = {name for name, file in module_paths().items() if file in files} - {"__main__"}
    for name in sorted(names, reverse=True):
        parent, _, child = name.rpartition(".")
        getattr(sys.modules.get(parent), "__dict__", {}).pop(child, None)
        del sys.modules[name]
    importlib.invalidate_caches()
    return names
