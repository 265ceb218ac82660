"""From a recipe, and flags or Python arguments that override it, to a sweep's typed options."""

from collections.abc import Mapping
from typing import Any

from domainbed_drm.core.errors import log
from domainbed_drm.core.options import PATH, Option, accepted, options_of
from domainbed_drm.core.plugins import load_plugins, loaded_references
from domainbed_drm.core.registry import LAUNCHERS
from domainbed_drm.core.spec import RUN_OPTIONS, RunSpec
from domainbed_drm.sweep.launchers.base import Launcher, launcher_classes
from domainbed_drm.sweep.launchers.slurm_options import SlurmOptions
from domainbed_drm.sweep.options import SHARED_RUN_OPTIONS, SweepOptions
from domainbed_drm.sweep.recipes import Recipe

RECIPE = {"recipe": Option(PATH, "a TOML file whose keys are these flags, or quickstart")}
_BY_HPARAM = ("hparams", "search", "grid")  # a flag overrides a recipe's one name at a time


def known_options() -> dict[str, Option]:
    """Every launcher's too, so that one recipe serves a laptop and a cluster."""
    known = options_of(SweepOptions) | SHARED_RUN_OPTIONS
    for launcher in launcher_classes():
        known |= options_of(_options_class(launcher))
    return known


def load_sources(given: Mapping[str, Any]) -> tuple[Recipe | None, tuple[str, ...]]:
    """Read the recipe and load the plugins, which decide what other options there are."""
    early = accepted({name: given.get(name) for name in ("recipe", "plugin")}, RECIPE | RUN_OPTIONS)
    recipe = Recipe.read(early["recipe"]) if "recipe" in early else None
    load_plugins(early.get("plugin", recipe.plugins() if recipe else ()))
    return recipe, loaded_references()


def sweep_options(given: Mapping[str, Any]) -> SweepOptions:
    recipe, plugins = load_sources(given)
    known = known_options()
    written = recipe.values(known) if recipe else {}
    overrides = accepted(given, RECIPE | known)
    values: dict[str, Any] = written | overrides | {"plugin": plugins}
    overridden = {name for table in _BY_HPARAM for name in overrides.get(table, {})}
    for table in _BY_HPARAM:
        kept = {name: value for name, value in written.get(table, {}).items() if name not in overridden}
        values[table] = kept | overrides.get(table, {})
    if values.pop("seed", 0):
        log.warning("--seed has no effect: as in DomainBed, each run's seed follows from its place in the sweep")

    cls = _options_class(LAUNCHERS[values.get("command_launcher", SweepOptions.command_launcher)])
    own = {name: values[name] for name in options_of(cls) if name in values}
    return cls(run=RunSpec.from_options(values), names_jobs="datasets" in values or "algorithms" in values, **own)


def _options_class(launcher: type) -> type[SweepOptions]:
    declared = launcher.OPTIONS if issubclass(launcher, Launcher) else None
    return declared or SlurmOptions
