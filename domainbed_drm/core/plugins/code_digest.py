"""The digest of a class in memory, as in a notebook or a script: its source, and the values that it reads."""

import ast
import copyreg
import hashlib
import inspect
import linecache
import os
import secrets
import symtable
import sys
import textwrap
from collections.abc import Iterator
from contextlib import suppress
from enum import Enum
from functools import cache, cached_property, partialmethod
from pathlib import Path
from types import CodeType, FunctionType, MappingProxyType, ModuleType
from typing import Any, NamedTuple

from domainbed_drm.core.errors import log
from domainbed_drm.core.plugins.sources import digest, imported_files, is_local, syntax

Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
_IMMUTABLE_TYPE = 1 << 8  # the flag of a class that is written in C


class Outline(NamedTuple):
    digest: str
    modules: list[str]  # the local ones that it draws on
    imports: list[Path]  # the local files that its functions import when they run


def outline_of(cls: type) -> Outline:
    walk = _Walk(cls.__module__.partition(".")[0])
    return Outline(walk.outline(cls), sorted(walk.modules), walk.imports)


class _Walk:
    def __init__(self, package: str):
        self.package = package
        self.modules: set[str] = set()
        self.imports: list[Path] = []
        self._seen: dict[int, tuple[str, object]] = {}  # it holds each value, or its id could pass to another

    def outline(self, value: Any) -> str:
        if value is None or type(value) in (str, int, float, complex, bool):
            return ascii(value)
        if id(value) not in self._seen:
            self._seen[id(value)] = "itself", value
            self._seen[id(value)] = digest([*map(self.outline, self._parts(value))]), value
        return self._seen[id(value)][0]

    def _parts(self, value: Any) -> list[Any]:
        kind, torch = type(value), sys.modules.get("torch")
        if kind is bytes:
            return [hashlib.sha256(value).hexdigest()]
        if kind in (list, tuple):
            return [kind.__name__, *value]
        if kind in (dict, MappingProxyType):
            return [kind.__name__, *value, *value.values()]
        if kind in (set, frozenset):
            return sorted(map(self.outline, value))
        if torch and isinstance(value, torch.Tensor):  # its pickle holds an address
            flat = value.detach().cpu().to_dense().flatten().contiguous()
            return [str(value.dtype), tuple(value.shape), flat.view(torch.uint8).numpy()]
        match value:
            case type():
                return self._of_class(value)
            case FunctionType():
                return self._of_function(value)
            case ModuleType() if self._is_local(value.__name__):
                return [{name: own for name, own in sorted(vars(value).items()) if not name.startswith("__")}]
            case ModuleType():
                return [value.__name__]
            case classmethod() | staticmethod():
                return [kind, value.__func__]
            case property():
                return [value.fget, value.fset]
            case cached_property():
                return [value.func]
            case Enum():
                return [kind, value.name, value.value]
            case os.PathLike():
                return [os.fspath(value)]
        attributes = vars(value) if inspect.getattr_static(value, "__dict__", None) else {}
        if "__wrapped__" in attributes and not self._is_local(kind.__module__):
            return [kind, attributes["__wrapped__"]]
        try:  # as for a pickle, which is how it reaches the workers
            reduced = copyreg.dispatch_table[kind](value) if kind in copyreg.dispatch_table else value.__reduce_ex__(4)
        except Exception:  # a lock or an open file
            return [kind, attributes]
        return [reduced] if isinstance(reduced, str) else [*reduced[:3], *(list(own or ()) for own in reduced[3:5])]

    def _is_local(self, module: str) -> bool:
        """The class's own package counts wherever it is installed."""
        top, file = module.partition(".")[0], getattr(sys.modules.get(module), "__file__", None) or ""
        found = top not in sys.stdlib_module_names and is_local(module, "" if top == self.package else file)
        if found:
            self.modules.add(module)
        return found

    def _of_class(self, cls: type) -> list[Any]:
        is_listed = getattr(sys.modules.get(cls.__module__), cls.__qualname__, None) is cls
        if cls.__flags__ & _IMMUTABLE_TYPE or (not self._is_local(cls.__module__) and is_listed):
            return [cls.__qualname__]
        members = {name: own for name, own in sorted(vars(cls).items()) if self._is_written(cls, name, own)}
        factories = [field.default_factory for field in vars(cls).get("__dataclass_fields__", {}).values()]
        return [cls.__bases__, members, [*filter(callable, factories)], vars(cls).get("_member_map_")]

    def _is_written(self, cls: type, name: str, member: Any) -> bool:
        """And not added by Python, which each version does in its own way."""
        if not (name.startswith("__") or issubclass(cls, Enum | tuple)):
            return name != "_abc_impl"
        function = member.__func__ if isinstance(member, classmethod | staticmethod) else member
        if not isinstance(function, FunctionType):
            return isinstance(member, partialmethod | property)
        function = inspect.unwrap(function)
        is_generated = "__create_fn__" in function.__code__.co_qualname or name.startswith("__annotate")
        return not is_generated and "_tuple_new" not in function.__globals__ and self._is_own(function)

    def _is_own(self, function: FunctionType) -> bool:
        return self._is_local(function.__globals__.get("__name__", ""))

    def _of_function(self, function: FunctionType) -> list[Any]:
        code, cells = function.__code__, {}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # it has no value yet
                cells[name] = cell.cell_contents
        if not self._is_own(function):
            return [function.__qualname__, vars(function).get("__wrapped__", cells)]
        defaults = [function.__defaults__, function.__kwdefaults__, vars(function)]
        if not (node := _definition(code, id(code))):
            named = [function.__globals__.get(name) for own in _nested(code) for name in own.co_names]
            return [_token(code), *defaults, cells, named]
        self.imports += imported_files([node], Path(code.co_filename).resolve())
        scope = {name: function.__globals__[name] for name in _globals_of(node, code) & function.__globals__.keys()}
        body = node.body if isinstance(node.body, list) else [node.body]
        return [digest(syntax(node)), *defaults, *(v for own in body for v in self._read_in(own, scope | cells))]

    def _read_in(self, node: ast.AST, scope: dict[str, Any]) -> Iterator[Any]:
        """Of `cfg.sigma` that value alone, so that the other settings in `cfg` may change."""
        match node:
            case ast.Expr(ast.Call(ast.Attribute(ast.Name(name), "append")) as call) if type(scope.get(name)) is list:
                node = ast.Tuple(call.args)  # keeping a log is no reading
        try:
            yield self._value_of(node, scope)
        except Exception:  # whatever a property of the user's raises
            for child in ast.iter_child_nodes(node):
                yield from self._read_in(child, scope)

    def _value_of(self, node: ast.AST, scope: dict[str, Any]) -> Any:
        match node:
            case ast.Name(name):
                return scope[name]
            case ast.Attribute(owner, name):
                value = self._value_of(owner, scope)
                is_library = isinstance(value, ModuleType) and not self._is_local(value.__name__)
                return value if is_library else getattr(value, name)
            case ast.Subscript(owner, ast.Constant(key)):
                return self._value_of(owner, scope)[key]
        raise LookupError


@cache
def _definition(code: CodeType, _id: int) -> Definition | None:
    """The id keeps apart the code objects that compare equal."""
    file = code.co_filename
    linecache.checkcache(file)
    for text in sys.orig_argv if file == "<string>" else ["".join(linecache.getlines(file))]:
        with suppress(SyntaxError, ValueError):
            # A notebook's cell never changes, but a file may have been edited after it was run.
            is_cell = file != "<string>" and not os.path.isfile(file)
            if is_cell or code in _nested(compile(text, file, "exec", dont_inherit=True)):
                nodes = [node for node in ast.walk(ast.parse(text)) if isinstance(node, Definition)]
                return next((node for node in reversed(nodes) if _is_at(node, code)), None)
    return None


def _is_at(node: Definition, code: CodeType) -> bool:
    if not isinstance(node, ast.Lambda):
        return (node.name, [*node.decorator_list, node][0].lineno) == (code.co_name, code.co_firstlineno)
    if (code.co_name, code.co_firstlineno) != ("<lambda>", node.lineno):
        return False
    # Several may share a line. From Python 3.12 on, one that gives a constant has no position within it.
    start, end = (node.body.lineno, node.body.col_offset), (node.body.end_lineno, node.body.end_col_offset)
    places: list[Any] = [(line, first) for line, _, first, last in code.co_positions() if first != last]
    if not places:
        return ast.unparse(node.body) in map(repr, code.co_consts[-1:])
    return any(start <= place < end for place in places)


def _nested(code: CodeType) -> list[CodeType]:
    return [code, *(own for inner in code.co_consts if isinstance(inner, CodeType) for own in _nested(inner))]


def _globals_of(node: Definition, code: CodeType) -> set[str]:
    source = f"def _({', '.join(code.co_freevars)}):\n{textwrap.indent(ast.unparse(node), ' ')}"
    for table in (tables := [symtable.symtable(source, "", "exec")]):
        tables += table.get_children()
    return {symbol.get_name() for table in tables[1:] for symbol in table.get_symbols() if symbol.is_global()}


@cache
def _token(code: CodeType) -> str:
    """For a function that has no source. No other process has it, so none takes its runs for its own."""
    log.warning(
        "the source of %s can't be read, or was edited after it was imported, so no later process can go on with its "
        "runs. Put it in a file or a notebook's cell, or reload its module",
        code.co_qualname,
    )
    return secrets.token_hex(16)
