"""Recipes: TOML files whose keys are the flags of `launch`."""

import argparse
import datetime
import json
import tomllib
from pathlib import Path
from typing import Any

from domainbed_drm.cli.parsing import Parser
from domainbed_drm.errors import InputError, unknown
from domainbed_drm.files import read_text
from domainbed_drm.records import check_version

MAX_RECIPE_MB = 1


def read_recipe(name: str, parser: Parser) -> dict[str, Any]:
    """The options that a recipe sets. Each goes through its flag, so both are checked alike."""
    packaged = Path(__file__).with_name("quickstart.toml")
    file = packaged if name == packaged.stem and not Path(name).is_file() else Path(name)
    text = read_text(file, "recipe", MAX_RECIPE_MB)
    actions = {a.dest: a for a in reversed(parser._actions) if a.dest not in ("help", "recipe")}
    try:
        content = tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(f"the recipe {file} isn't valid TOML: {error}") from error
    check_version({"format_version": content.pop("format_version", 1)}, file)

    options: dict[str, Any] = {}
    for spelling, value in content.items():
        key = spelling.replace("-", "_")
        try:
            if key not in actions:
                raise unknown("key", spelling, actions)
            if key in options:
                raise InputError(f"{key} is given twice")
            options[key] = getattr(parser.read(_as_flags(actions[key], value)), key)
        except InputError as error:
            raise InputError(f"in the recipe {file}: {error}") from error
    # A plugin usually travels with its recipe.
    options["plugin"] = [_beside(file, plugin) for plugin in options.get("plugin") or ()]
    return {key: value for key, value in options.items() if value is not None}


def _as_flags(action: argparse.Action, value: Any) -> list[str]:
    key = action.dest
    if action.nargs == 0:
        if not isinstance(value, bool):
            raise InputError(f"{key} must be true or false, not {value!r}")
        return [f"--{key}" if value else f"--no_{key}"]
    if key == "hparams" and isinstance(value, dict):
        return [f"--{key}={json.dumps(value, default=str)}"]
    items = value if isinstance(value, list) and isinstance(action, argparse._AppendAction) else [value]
    if not items and key in ("datasets", "algorithms"):
        raise InputError(f"{key} is empty")
    for item in items:
        is_number = isinstance(item, int | float) and not isinstance(item, bool)
        if not (is_number or isinstance(item, str | datetime.time)):
            raise InputError(f"{key} must be a number or a text, not {item!r}")
    return [f"--{key}={int(item) if isinstance(item, float) and item.is_integer() else item}" for item in items]


def _beside(recipe: Path, plugin: str) -> str:
    beside = recipe.parent / plugin
    return str(beside) if beside.is_file() and not Path(plugin).exists() else plugin
