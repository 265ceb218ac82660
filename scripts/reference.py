"""python scripts/reference.py

Writes docs/flags.md and docs/api.md from the code. A test fails while they are out of date.
"""

import argparse
import ast
import inspect
import io
import re
import textwrap
from collections.abc import Iterator
from contextlib import redirect_stdout, suppress
from pathlib import Path
from unittest.mock import patch

import domainbed_drm
from domainbed_drm.algorithms.drm.model import DRM
from domainbed_drm.cli.main import main
from domainbed_drm.cli.parsing import Parser
from domainbed_drm.results.frames import Results

DOCS = Path(__file__).parent.parent / "docs"
FIRST = ["sweep launch", "collect_results", "train"]
FLAGS_OPENING = """# Flags

This page lists each command's flags, as `--help` does. `scripts/reference.py` writes it from the code.
[Commands](commands.md) says what the commands are for.

    python -m domainbed_drm sweep launch --help"""
API_OPENING = """# Python reference

This page lists the names that `domainbed_drm` offers. `scripts/reference.py` writes it from the code. [The
guide](python.md) shows them in use. The keyword `options` of a function are the [flags](flags.md) of its command,
without their dashes.

    import domainbed_drm as dg"""


def parsers(*words: str) -> Iterator[tuple[str, Parser]]:
    """Of this command, or of each command below it."""
    helping = patch.object(Parser, "print_help", autospec=True)
    with helping as print_help, redirect_stdout(io.StringIO()) as listing, suppress(SystemExit):
        main([*words, "--help"])
    if print_help.called:
        yield " ".join(words), print_help.call_args.args[0]
    for name in re.findall(r"^  (\w+)", listing.getvalue(), re.MULTILINE):
        yield from parsers(*words, name)


def flag_row(action: argparse.Action) -> str:
    value = action.metavar or ("|".join(action.choices) if action.choices else "")
    usage = " ".join([*action.option_strings[:1], *([value] if isinstance(value, str) else value)]).strip()
    usage = (usage or action.dest.upper()) + " …" * (action.nargs in ("+", "*"))
    meaning = re.sub(r"[*<\[]", r"\\\g<0>", (action.help or "").replace("%%", "%"))
    return f"| `{usage.replace('|', ', ')}` | {meaning} |"


def flags_page() -> str:
    found, blocks = dict(parsers()), [FLAGS_OPENING]
    described_under: dict[str, str] = {}
    for command in dict.fromkeys([*FIRST, *found]):
        rows, shared = [], {}
        for action in found[command].actions:
            if action.help == argparse.SUPPRESS or action.dest == "help":
                continue
            owner = described_under.setdefault(flag_row(action), command)
            if owner == command or not action.option_strings:
                rows.append(flag_row(action))
            else:
                shared.setdefault(owner, []).append(f"`{action.option_strings[0]}`")
        blocks += [f"## `{command}`", textwrap.fill(found[command].description or "", 120)]
        if rows:
            blocks.append("\n".join(["| Flag | Meaning |", "| --- | --- |", *rows]))
        for owner, flags in shared.items():
            blocks.append(textwrap.fill(f"As for `{owner}`: {', '.join(flags)}.", 120, break_on_hyphens=False))
    return "\n\n".join(blocks) + "\n"


def signature(function: ast.FunctionDef) -> str:
    if any("property" in ast.unparse(decorator) for decorator in function.decorator_list):
        return f"{function.name}: {ast.unparse(function.returns)}"
    arguments = re.sub(r"^(self|cls)(, |$)", "", ast.unparse(function.args))
    return f"{function.name}({arguments}) -> {ast.unparse(function.returns)}"


def definition(thing: object) -> ast.FunctionDef | ast.ClassDef:
    return ast.parse(inspect.getsource(thing)).body[0]


def members(cls: type, names: str) -> Iterator[str]:
    own = [base for base in reversed(cls.__mro__) if base.__module__.startswith("domainbed_drm")]
    for member in (member for base in own for member in definition(base).body):
        if isinstance(member, ast.AnnAssign) and re.fullmatch(names, member.target.id):
            if len(ast.unparse(member)) > 100:
                member.value = None
            yield f"- `{ast.unparse(member)}`"
        elif isinstance(member, ast.FunctionDef) and re.fullmatch(names, member.name):
            yield f"- `{signature(member)}` {' '.join((ast.get_docstring(member) or '').split())}".rstrip()


def described(thing: object, names: str = "[^_].*") -> list[str]:
    node = definition(thing)
    about = ast.get_docstring(node) or ""
    parts = [about, "\n".join(members(thing, names))] if inspect.isclass(thing) else [f"    {signature(node)}", about]
    return [f"## `{node.name}`", *filter(None, parts)]


def api_page() -> str:
    things = sorted((getattr(domainbed_drm, name) for name in domainbed_drm.__all__), key=inspect.isclass)
    blocks = [block for thing in (*things, Results) for block in described(thing)]
    return "\n\n".join([API_OPENING, *blocks, *described(DRM, names="adapt|head_logits")]) + "\n"


PAGES = {"flags.md": flags_page, "api.md": api_page}

if __name__ == "__main__":
    for name, page in PAGES.items():
        (DOCS / name).write_text(page(), encoding="utf-8")
