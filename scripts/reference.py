"""python scripts/reference.py

Writes docs/api.md, and the flags in docs/commands.md, from the code. A test fails while they are out of date.
"""

import argparse
import ast
import inspect
import io
import re
import textwrap
from collections.abc import Iterable, Iterator
from contextlib import redirect_stdout, suppress
from pathlib import Path
from unittest.mock import patch

import domainbed_drm
from domainbed_drm.algorithms import DRM, FitsOnce, ScikitLearnClassifier
from domainbed_drm.cli.main import main
from domainbed_drm.cli.parsing import Parser

Flags = dict[str, argparse.Action]  # by the line that describes each

DOCS = Path(__file__).parent.parent / "docs"
FIRST = ["sweep launch", "collect_results", "train"]
MARK = "<!-- scripts/reference.py writes the rest -->"
INTERNAL = {"FITS_ONCE", "predict_with_weights", "meaning"}  # whatever the manual shows is promised
API_OPENING = """# Python reference

`scripts/reference.py` writes this page from the code, and [the guide](python.md) shows its names in use. A function's
`options` are the [flags](commands.md) of its command, without their dashes. All names are in `domainbed_drm`."""


def parsers(*words: str) -> Iterator[tuple[str, Parser]]:
    """Of this command, or of each command below it."""
    helping = patch.object(Parser, "print_help", autospec=True)
    with helping as print_help, redirect_stdout(io.StringIO()) as listing, suppress(SystemExit):
        main([*words, "--help"])
    if print_help.called:
        yield " ".join(words), print_help.call_args.args[0]
    for name in re.findall(r"^  (\w+)", listing.getvalue(), re.MULTILINE):
        yield from parsers(*words, name)


def flag_line(action: argparse.Action) -> str:
    value = action.metavar or ("|".join(action.choices) if action.choices else "")
    usage = " ".join([*action.option_strings[:1], *([value] if isinstance(value, str) else value)]).strip()
    usage = (usage or action.dest.upper()) + "…" * (action.nargs in ("+", "*"))
    meaning = re.sub(r"[*<\[]", r"\\\g<0>", (action.help or "").replace("%%", "%"))
    return f"- `{usage}`: {meaning}"


def flag_blocks(own: Flags, earlier: dict[str, Flags]) -> Iterator[str]:
    """A flag is described under the first command that has it."""
    references = []
    for command, theirs in earlier.items():
        if len(theirs) > 2 and theirs.keys() <= own.keys():
            references.append(f"It takes all flags of `{command}`.")
            own = {line: action for line, action in own.items() if line not in theirs}
    for command, theirs in earlier.items():
        shared = {line: action for line, action in own.items() if line in theirs and action.option_strings}
        if shared:
            names = ", ".join(f"`{action.option_strings[0]}`" for action in shared.values())
            references.append(f"As for `{command}`: {names}.")
            own = {line: action for line, action in own.items() if line not in shared}
    yield from filter(None, ["\n".join(own), textwrap.fill(" ".join(references), 120, break_on_hyphens=False)])


def commands_page() -> str:
    opening, mark, _ = (DOCS / "commands.md").read_text("utf-8").partition(MARK)
    found, blocks = dict(parsers()), [opening + mark]
    earlier: dict[str, Flags] = {}
    for command in dict.fromkeys([*FIRST, *found]):
        shown = [own for own in found[command].actions if own.help != argparse.SUPPRESS and own.dest != "help"]
        flags = {flag_line(action): action for action in shown}
        blocks += [f"## `{command}`", textwrap.fill(found[command].description or "", 120)]
        blocks += flag_blocks(flags, earlier)
        earlier[command] = flags
    return "\n\n".join(blocks) + "\n"


def signature(function: ast.FunctionDef) -> str:
    decorators = " ".join(map(ast.unparse, function.decorator_list))
    returned = ast.unparse(function.returns).strip("'")
    if "property" in decorators:
        return f"{function.name}: {returned}"
    arguments = re.sub(r"^(self|cls)(, |$)", "", ast.unparse(function.args))
    call = f"{function.name}({arguments})"
    if function.name.startswith("register_"):
        return f"@{call}" if arguments.startswith("name") else f"@{function.name}"
    return "classmethod " * ("classmethod" in decorators) + call + f" -> {returned}" * (returned != "None")


def attribute_line(attribute: ast.AnnAssign) -> str:
    """With its default if that is a plain value, and else with its type."""
    if isinstance(attribute.value, ast.Constant) and attribute.value.value is not None:
        return f"- `{attribute.target.id} = {ast.unparse(attribute.value)}`"
    kind = re.sub(r"^ClassVar\[(.*)]$", r"\1", ast.unparse(attribute.annotation).strip("'"))
    return f"- `{attribute.target.id}: {kind}`"


def definition(thing: object) -> ast.FunctionDef | ast.ClassDef:
    return ast.parse(inspect.getsource(thing)).body[0]


def function_line(function: ast.FunctionDef) -> str:
    return f"- `{signature(function)}` {' '.join((ast.get_docstring(function) or '').split())}".rstrip()


def members(cls: type) -> dict[str, str]:
    """A line for each public one, by name."""
    own = [base for base in reversed(cls.__mro__) if base.__module__.startswith("domainbed_drm")]
    lines = {}
    for member in (member for base in own for member in definition(base).body):
        if isinstance(member, ast.AnnAssign):
            lines[member.target.id] = attribute_line(member)
        elif isinstance(member, ast.FunctionDef) and not member.name.startswith("_"):
            lines[member.name] = function_line(member)
    return {name: line for name, line in lines.items() if not name.startswith("_") and name not in INTERNAL}


def class_blocks(title: str, cls: type, lines: Iterable[str]) -> list[str]:
    return [f"## `{title}`", *filter(None, [ast.get_docstring(definition(cls)), "\n".join(lines)])]


def api_page() -> str:
    things = {name: getattr(domainbed_drm, name) for name in domainbed_drm.__all__}
    functions = [function_line(definition(thing)) for thing in things.values() if not inspect.isclass(thing)]
    blocks = [API_OPENING, "## Functions", "\n".join(functions)]
    for name, thing in things.items():
        if inspect.isclass(thing):
            blocks += class_blocks(name, thing, members(thing).values())
    blocks += class_blocks("algorithms.DRM", DRM, [members(DRM)[name] for name in ("head_logits", "adapt")])
    for cls, names in {FitsOnce: ("fit", "features"), ScikitLearnClassifier: ("estimator", "TRUSTED")}.items():
        blocks += class_blocks(f"algorithms.{cls.__name__}", cls, [members(cls)[name] for name in names])
    return "\n\n".join(blocks) + "\n"


PAGES = {"commands.md": commands_page, "api.md": api_page}

if __name__ == "__main__":
    for name, page in PAGES.items():
        (DOCS / name).write_text(page(), encoding="utf-8")
