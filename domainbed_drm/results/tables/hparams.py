"""Each cell's winning draw and step, with a command that runs it again."""

import json
import shlex
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from domainbed_drm.core.spec.identity import run_id
from domainbed_drm.core.spec.run_spec import RunSpec
from domainbed_drm.core.store.records import strict
from domainbed_drm.core.variants import Family
from domainbed_drm.results.reading.run_scores import RunScores
from domainbed_drm.results.selection.cells import Cell
from domainbed_drm.results.selection.experiments import Experiment, by_dataset
from domainbed_drm.results.selection.request import Request
from domainbed_drm.results.selection.rows import Row, all_rows
from domainbed_drm.results.tables.base import ROW_COLUMNS, Shown, TableSet

_COLUMNS = ("test_env", "trial", "draw", "step", "chosen_variant", "validation", "test", "hparams", "command", "run")
_HEADERS = ["Algorithm", "Held out", "Trial", "Draw", "Step", "Validation", "Test", "Drawn values", "Run"]
_NOTE = "Each command trains a whole run again, in a folder named as under Run. Its record at Step holds the figure."
_EVALUATED_NOTE = (
    "A row of sweep evaluate has the run, step and validation of the model that it was scored on, so evaluate that "
    "folder after the command. Ensembles have no single run, and are left out."
)
_NOT_REPEATED = ("output_dir", "cache_dir", "device", "loader_workers", "save_best_model")  # they decide no number
_DOMAINBED_FLAGS = (
    *("dataset", "algorithm", "test_envs", "hparams", "hparams_seed", "trial_seed", "seed", "steps"),
    *("checkpoint_freq", "holdout_fraction", "uda_holdout_fraction", "task", "data_dir"),
)


def hparams(experiments: Sequence[Experiment], request: Request) -> TableSet:
    built = TableSet(request=request, columns=(*ROW_COLUMNS, *_COLUMNS))
    for rule in request.rules:
        for group in by_dataset(experiments):
            every_row = [row for row in all_rows(group, rule) if row.described.family != Family.RUNS]
            notes = [_NOTE, *built.explain(group, rule, list(filter(request.shows, every_row)))]
            for experiment in group:
                drawn = _drawn_names(experiment)
                shown: list[Shown] = []
                commands: list[str] = []
                rows = [row for row in every_row if row.experiment is experiment]
                for row in rows:
                    entries, own_commands = _add_row(built, rule, row, drawn)
                    if request.shows(row):
                        shown += entries
                        commands += own_commands
                evaluated = [_EVALUATED_NOTE] * any(row.described.afterwards for row in rows)
                if shown:
                    table = built.add_table(experiment.name, rule, _HEADERS, shown, notes + evaluated)
                    table.commands = list(dict.fromkeys(commands))
    return built


def _drawn_names(experiment: Experiment) -> list[str]:
    values = defaultdict(set)
    for run in experiment.runs.values():
        for name, value in (run.details.last.get("hparams") or {}).items():
            values[name].add(repr(value))
    return [name for name, distinct in values.items() if len(distinct) > 1]


def _add_row(built: TableSet, rule: str, row: Row, drawn: Sequence[str]) -> tuple[list[Shown], list[str]]:
    entries = []
    commands = []
    for domain, by_trial in zip(row.experiment.target_names, row.by_domain, strict=True):
        for trial, chosen in by_trial.items():
            run, test = chosen.run, 100 * chosen.test
            validation = (100 if run.yardstick.select_by.higher_is_better else -100) * chosen.validation
            step, values = int(run.steps[chosen.step]), strict(run.details.last.get("hparams") or {})
            chosen_too = run.details.chosen.get((run.variants[chosen.variant], step), {})
            values |= chosen_too
            job_id = run_id(run.details.last["args"])
            name = job_id[:8]
            commands.append(rerun_command(run, f"rerun/{name}"))
            line = (domain, trial, run.draw, step, run.variants[chosen.variant], validation, test, values, commands[-1])
            built.add_line(rule, row, **dict(zip(_COLUMNS, (*line, job_id), strict=True)))
            listing = ", ".join(f"{key}={_short(values[key])}" for key in (*drawn, *chosen_too) if key in values) or "-"
            cells = [Cell(validation, None, 1), Cell(test, None, 1, chosen.diverged)]
            entries.append(Shown(row, [domain, str(trial), str(run.draw), str(step), *cells, listing, name]))
    return entries, commands


def rerun_command(run: RunScores, output_dir: str) -> str:
    args = run.details.last["args"]
    if "format_version" not in run.details.last:
        return _domainbed_command(args, output_dir)
    options = {name: value for name, value in args.items() if name not in _NOT_REPEATED}
    options |= {"dataset": args.get("dataset_source", run.dataset), "hparams": json.loads(args.get("hparams") or "{}")}
    _, *words = RunSpec.from_options(options | {"output_dir": output_dir}).command()
    return shlex.join(["python", *words])


def _domainbed_command(args: dict[str, Any], output_dir: str) -> str:
    """Only DomainBed's own script repeats one of its runs."""
    words = ["python", "-m", "domainbed_drm.compat", "train"]
    for name in _DOMAINBED_FLAGS:
        if (value := args.get(name)) is not None:
            text = json.dumps(value) if isinstance(value, dict) else str(value)
            words += [f"--{name}", *map(str, value)] if isinstance(value, list) else [f"--{name}={text}"]
    return shlex.join([*words, f"--output_dir={output_dir}"])


def _short(value: Any) -> str:
    return f"{value:.3g}" if isinstance(value, float) else str(value)
