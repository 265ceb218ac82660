"""Whether importing a plugin changes anything but its own objects, and so bears on every run of the process."""

import ast

from domainbed_drm.core.plugins.sources import Texts, statements

_HARMLESS = ("print(", "sys.path", "warnings.", "logging.", "log.", "logger.", "matplotlib.", "plt.", "os.makedirs(")
_HARMLESS_FUNCTIONS = ("register_", "manual_seed", "seed", "set_printoptions")


def has_patches(texts: Texts) -> bool:
    """A patch is a call that is made for its effect, or an assignment into an object that these files don't make."""
    nodes = _run_on_import([statement for text in texts.values() for statement in statements(text)])
    own = {node.name for node in nodes if isinstance(node, ast.ClassDef | ast.FunctionDef)}
    changed: list[ast.AST] = []
    for node in nodes:
        match node:
            case ast.Assign([ast.Name(name)], ast.Dict() | ast.List()):
                own.add(name)
            case ast.Assign([ast.Name(name)], ast.Call(function)) if _last_name(function)[:1].isupper():
                own.add(name)
            case ast.Expr(ast.Call(function)) if not _last_name(function).startswith(_HARMLESS_FUNCTIONS):
                changed.append(node)
            case ast.Call(ast.Name("setattr")):
                changed.append(node)
            case ast.Attribute(ctx=ast.Store() | ast.Del()) | ast.Subscript(ctx=ast.Store() | ast.Del()):
                changed.append(node)
    allowed = (*_HARMLESS, *(name + sign for name in own for sign in ".[("))
    return any(not ast.unparse(node).startswith(allowed) for node in changed)


def _run_on_import(body: list[ast.stmt]) -> list[ast.AST]:
    """All nodes, but for the bodies of the functions that none of them calls."""
    functions = {node.name: node for node in body if isinstance(node, ast.FunctionDef)}
    nodes: list[ast.AST] = [*body]
    for node in nodes:
        decorators = getattr(node, "decorator_list", [])
        nodes += decorators if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) else ast.iter_child_nodes(node)
        for called in [node.func] if isinstance(node, ast.Call) else decorators:
            if function := functions.pop(_last_name(called), None):
                nodes += function.body
    return nodes


def _last_name(node: ast.expr) -> str:
    if isinstance(node, ast.Call):  # as in register_hook("name")(cls)
        return _last_name(node.func)
    return ast.unparse(node).rpartition(".")[2]
