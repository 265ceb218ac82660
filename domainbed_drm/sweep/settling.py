"""From a recipe, and flags or Python arguments that override it, to a sweep's typed options."""

from collections.abc import Mapping
from typing import Any

from domainbed_drm.core.errors import InputError, log
from domainbed_drm.core.plugins.loading import load_plugins, loaded_references
from domainbed_drm.core.registry import absolute_reference, is_own_data
from domainbed_drm.core.spec.options import PATH, Option, accepted, options_of
from domainbed_drm.core.spec.run_spec import RUN_OPTIONS, RunSpec
from domainbed_drm.sweep.launchers.base import Launcher, launcher_class, launcher_classes
from domainbed_drm.sweep.launchers.slurm.options import SlurmOptions
from domainbed_drm.sweep.planning.recipes import Recipe
from domainbed_drm.sweep.planning.sweep_options import SHARED_RUN_OPTIONS, SweepOptions, dataset_overrides

RECIPE = {"recipe": Option(PATH, "a TOML file whose keys are these flags, or quickstart")}
_BY_HPARAM = ("hparams", "search", "grid")  # a flag overrides a recipe's one name at a time
_SAY_WHAT_TO_RUN = ["datasets", "algorithms", "n_hparams", "n_trials", "grid", "test_envs"]
_SAY_WHAT_TO_RUN += [name for name, declared in SHARED_RUN_OPTIONS.items() if declared.affects]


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
    if recipe and not any(values.get(name) for name in _SAY_WHAT_TO_RUN):
        raise InputError(f"the recipe {recipe.file} doesn't say what to run; give it datasets or algorithms")
    for table in _BY_HPARAM:
        values[table] = _kept(written, overrides).get(table, {}) | overrides.get(table, {})
    values["per_dataset"] = _kept_per_dataset(written, overrides) | overrides.get("per_dataset", {})
    if any(map(is_own_data, written.get("datasets", ()))) and not any(map(is_own_data, values["datasets"])):
        values["dataset_options"] = overrides.get("dataset_options", {})  # the recipe's were for the data left out
    if values.pop("seed", 0):
        log.warning("--seed has no effect: as in DomainBed, each run's seed follows from its place in the sweep")

    cls = _options_class(launcher_class(values.get("command_launcher", SweepOptions.command_launcher)))
    own = {name: values[name] for name in options_of(cls) if name in values}
    return cls(run=RunSpec.from_options(values), names_jobs="datasets" in values or "algorithms" in values, **own)


def _kept(written: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """What the flags leave of a recipe's values."""
    overridden = {name for table in _BY_HPARAM for name in overrides.get(table, {})}
    kept = {key: value for key, value in written.items() if key not in overrides}
    for table in written.keys() & _BY_HPARAM:
        kept[table] = {name: value for name, value in written[table].items() if name not in overridden}
    return kept


def _kept_per_dataset(written: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """--datasets may run a part of a recipe."""
    listed = written.get("datasets", ())
    left_out = {*map(absolute_reference, listed)} - {*map(absolute_reference, overrides.get("datasets", listed))}
    return {
        dataset: _kept(dataset_overrides(dataset, own), overrides)
        for dataset, own in written.get("per_dataset", {}).items()
        if absolute_reference(dataset) not in left_out
    }


def _options_class(launcher: type[Launcher]) -> type[SweepOptions]:
    return launcher.OPTIONS or SlurmOptions
