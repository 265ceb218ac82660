"""The Python interface. Nothing here prompts or exits; bad input raises InputError."""

import os
import re
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from domainbed_drm.core.console import say, showing_warnings
from domainbed_drm.core.errors import InputError
from domainbed_drm.core.plugins.loading import load_plugins
from domainbed_drm.core.registry import (
    ADAPTERS,
    ALGORITHMS,
    DATASETS,
    HOOKS,
    Registry,
    register_adapter,
    register_algorithm,
    register_dataset,
    register_hook,
)
from domainbed_drm.core.spec.options import accepted
from domainbed_drm.core.spec.run_spec import RUN_OPTIONS, RunSpec
from domainbed_drm.core.warm import keep_warm
from domainbed_drm.results.dataframes import Results

if TYPE_CHECKING:
    from domainbed_drm.serving.model import Model
    from domainbed_drm.sweep.launch import Launch

_REGISTERED = {
    **dict.fromkeys(["algorithm", "algorithms"], ALGORITHMS),
    **dict.fromkeys(["dataset", "datasets"], DATASETS),
    "hooks": HOOKS,
    "adapters": ADAPTERS,
}


def run_sweep(**options: Any) -> Results:
    """Run a sweep's unfinished jobs. The arguments are a recipe's keys, or `recipe=FILE` and overrides.

    A class may stand wherever a name does. Raises Unfinished if a job failed or was stopped; the same call goes on.
    """
    from domainbed_drm.sweep.launch import Launch
    from domainbed_drm.sweep.settling import load_sources, sweep_options

    with showing_warnings(), keep_warm():
        recipe, _ = load_sources(options)
        given = {name: value for name, value in options.items() if value is not None}
        with _data_stored((recipe.content if recipe else {}) | given) as stored:
            planned = Launch(sweep_options(_with_names(options | {key: stored[key] for key in stored.keys() & given})))
            _carry_out(planned)
    return Results([planned.sweep.path])


def evaluate_sweep(output_dir: str | os.PathLike[str], **options: Any) -> Results:
    """Score a finished sweep's models, with no training. The arguments are the flags of `sweep evaluate`."""
    from domainbed_drm.sweep.finished.evaluate import Evaluate

    with showing_warnings(), keep_warm():
        load_plugins(accepted({"plugin": options.get("plugin")}, RUN_OPTIONS).get("plugin", ()))
        planned = Evaluate(_with_names(options) | {"output_dir": output_dir})
        _carry_out(planned)
    return Results([planned.scored.path])


def _carry_out(planned: "Launch") -> None:
    if planned.options.dry_run:
        sys.stdout.writelines(planned.listing())
    elif counts := planned.run():
        counts.raise_if_unfinished()


def train_run(**options: Any) -> Results:
    """Do or resume one run in this process. The arguments are the flags of `train`."""
    from domainbed_drm.training.foreground import train_here

    with showing_warnings(), keep_warm(), _data_stored(options) as stored:
        spec = RunSpec(**accepted(_with_names(options | stored), RUN_OPTIONS))
        train_here(spec, say)
    return Results([spec.output_dir])


def fit_model(**options: Any) -> "Model":
    """Train on all domains, write the model's file and return the model. The arguments are the flags of `fit`."""
    from domainbed_drm.serving.model_file import load_model
    from domainbed_drm.sweep.finished.fit import fit

    with (
        showing_warnings(),
        keep_warm(),
        tempfile.TemporaryDirectory() as folder,
        _data_stored(options, folder) as stored,
    ):
        try:
            return load_model(fit(_with_names(options | stored)))
        except InputError as error:  # the caller gave a DataFrame, and knows of no such file
            error.args = (re.sub(rf"^in {re.escape(folder)}\S*, ", "", str(error)),)
            raise


def load_results(*inputs: str | os.PathLike[str], include_incomplete: bool = False) -> Results:
    """The records in these sweep folders, run folders and packs, ours or DomainBed's."""
    if not inputs or not all(isinstance(given, str | os.PathLike) for given in inputs):
        raise InputError('load_results takes one or more folders or packs, as in load_results("out", "other.pack")')
    return Results(inputs, include_incomplete).load()


@contextmanager
def _data_stored(options: Mapping[str, Any], folder: str | None = None) -> Iterator[dict[str, Any]]:
    """A DataFrame, or a dict of arrays, becomes a file in the output folder, since later commands read it again.

    `options` must have all that says which columns to leave out, and that includes a recipe's.
    """
    import pandas as pd

    from domainbed_drm.datasets.tables.in_memory import stored_reference

    def stored(given: Any) -> Any:
        if not isinstance(given, pd.DataFrame | Mapping):
            return given
        own = accepted({name: options.get(name) for name in ("output_dir", "dataset_options")}, RUN_OPTIONS)
        dry_run = bool(options.get("dry_run"))
        if not (home := folder or own.get("output_dir") or "." * dry_run):
            raise InputError("a DataFrame or arrays need an output_dir, where a copy of them is kept")
        place = Path(home, ".data").absolute()
        return stack.enter_context(stored_reference(given, own.get("dataset_options", {}), place, dry_run=dry_run))

    with ExitStack() as stack:
        changed = {}
        for key in options.keys() & {"dataset", "datasets"}:
            value = options[key]
            changed[key] = list(map(stored, value)) if isinstance(value, list | tuple) else stored(value)
        yield changed


def _with_names(options: Mapping[str, Any]) -> dict[str, Any]:
    named = dict(options)
    for key, value in options.items():
        if key in _REGISTERED and isinstance(value, list | tuple):
            _refuse_namesakes(value)
            named[key] = [_name_in(_REGISTERED[key], item) for item in value]
        elif key in _REGISTERED:
            named[key] = _name_in(_REGISTERED[key], value)
    return named


def _refuse_namesakes(given: Sequence[Any]) -> None:
    names = Counter(cls.__name__ for cls in {item for item in given if isinstance(item, type)})
    for name, count in names.items():
        if count > 1:
            raise InputError(f"{count} different classes are named {name}; give each a __name__ of its own")


def _name_in(registry: Registry, given: Any) -> Any:
    """A class that isn't registered yet goes by its own name."""
    if not isinstance(given, type):
        return given
    for name in registry:
        if registry[name] is given:
            return name
    name = given.__name__
    register: dict[Registry, Any] = {ALGORITHMS: register_algorithm, DATASETS: register_dataset}
    register |= {HOOKS: register_hook(name), ADAPTERS: register_adapter(name)}
    register[registry](given)
    return name
