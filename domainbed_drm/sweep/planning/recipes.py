"""Recipes: TOML files whose keys are a sweep's options."""

import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from domainbed_drm.core.errors import InputError
from domainbed_drm.core.spec.options import Option, accepted
from domainbed_drm.core.spec.run_spec import RUN_OPTIONS
from domainbed_drm.core.store.files import read_text
from domainbed_drm.core.store.records import check_version

MAX_RECIPE_MB = 1


@dataclass(frozen=True)
class Recipe:
    file: Path
    content: dict[str, Any]

    @classmethod
    def read(cls, name: str) -> Self:
        packaged = Path(__file__).with_name("quickstart.toml")
        file = packaged if name == packaged.stem and not Path(name).is_file() else Path(name)
        try:
            written = tomllib.loads(read_text(file, "recipe", MAX_RECIPE_MB))
        except (tomllib.TOMLDecodeError, RecursionError) as error:
            raise InputError(f"the recipe {file} isn't valid TOML: {error}") from error
        check_version({"format_version": written.pop("format_version", 1)}, file)
        content = {}
        for spelling, value in written.items():
            key = spelling.replace("-", "_")
            if key in content:
                raise InputError(f"in the recipe {file}: {key} is given twice")
            content[key] = value
        if not content:
            raise InputError(f"the recipe {file} is empty; it needs at least datasets or algorithms")
        return cls(file, content)

    def values(self, known: Mapping[str, Option]) -> dict[str, Any]:
        try:
            return accepted(self.content, known, "key")
        except InputError as error:
            raise InputError(f"in the recipe {self.file}: {error}") from error

    def plugins(self) -> list[str]:
        """They come first, since a plugin's launcher may declare other keys. One may lie beside the recipe."""
        named = replace(self, content={"plugin": self.content.get("plugin", ())}).values(RUN_OPTIONS)["plugin"]
        found = []
        for plugin in named:
            beside = self.file.parent / plugin
            found.append(str(beside) if beside.is_file() and not Path(plugin).exists() else plugin)
        return found
