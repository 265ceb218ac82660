"""What an algorithm, a hook, an adapter or a selector is, in one line: the first of its class's docstring."""

import ast
import inspect
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import domainbed_drm
from domainbed_drm.core.registry import ADAPTERS, ALGORITHMS, HOOKS, SELECTORS, Registry
from domainbed_drm.core.store.records import Record


def summary_of(entry: object) -> str:
    return inspect.cleandoc(entry.__doc__ or "").partition("\n")[0]


def plugin_summaries(algorithm: str, hooks: Sequence[str], adapters: Sequence[str]) -> Record:
    """The field in which a record holds those of plugins, since a report is built without them."""
    used = {ALGORITHMS: [algorithm], HOOKS: hooks, ADAPTERS: adapters, SELECTORS: list(SELECTORS)}
    summaries = {
        f"{registry.kind}:{name}": summary_of(entry)
        for registry, names in used.items()
        for name, entry in registry.added().items()
        if name in names and entry.__doc__
    }
    return {"summaries": summaries} if summaries else {}


@cache
def built_in_summary(registry: Registry, name: str) -> str:
    """Read from the source, whose import would need torch. Empty for any other name."""
    if name not in registry.builtins:
        return ""
    module, _, cls = registry.builtins[name].partition(":")
    source = Path(domainbed_drm.__file__).parent.joinpath(*module.split(".")).with_suffix(".py").read_bytes()
    (definition,) = (node for node in ast.parse(source).body if isinstance(node, ast.ClassDef) and node.name == cls)
    return (ast.get_docstring(definition) or "").partition("\n")[0]
