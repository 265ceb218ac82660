"""python -m domainbed_drm.sweep"""

import argparse
import json
import shlex
import sys
from collections.abc import Sequence
from functools import partial

from domainbed_drm.cli.parsing import Parser, confirm, dispatch, run_command
from domainbed_drm.core.console import say
from domainbed_drm.core.errors import counted
from domainbed_drm.core.plugins.loading import load_plugins
from domainbed_drm.core.spec.options import PATH
from domainbed_drm.core.store.records import EVALUATIONS
from domainbed_drm.sweep.launch import Launch
from domainbed_drm.sweep.launchers.base import launcher_classes
from domainbed_drm.sweep.planning.jobs import make_jobs
from domainbed_drm.sweep.planning.sweep_options import SweepOptions
from domainbed_drm.sweep.settling import RECIPE, known_options, load_sources, sweep_options
from domainbed_drm.sweep.state.status import status_text, summarise
from domainbed_drm.sweep.state.sweep_folder import SweepFolder

_PROG = "python -m domainbed_drm.sweep"
COMMANDS = {
    "launch": ("run a sweep's unfinished jobs, and print its table", "cli.sweep:launch"),
    "status": ("show where a sweep stands", "cli.sweep:status"),
    "evaluate": ("score a finished sweep's models in new ways, with no training", "cli.after_sweep:evaluate"),
    "trim": ("remove the models that no table selects", "cli.after_sweep:trim"),
    "delete_incomplete": ("remove the folders of failed and interrupted jobs", "cli.sweep:delete_incomplete"),
    "cancel": ("cancel a sweep's Slurm jobs", "cli.sweep:cancel"),
}


def main(argv: Sequence[str] | None = None) -> int:
    return run_command(partial(dispatch, _PROG, COMMANDS), argv)


def read_options(command: str, description: str | None, argv: Sequence[str]) -> SweepOptions:
    # A plugin's launcher may bring flags of its own, so plugins are loaded first.
    early = Parser(f"{_PROG} {command}", add_help=False)
    early.add_options(RECIPE)
    early.add_run_options("plugin")
    sources = vars(early.parse_known_args(argv)[0])
    if any(sources.values()) or not {"-h", "--help"} & set(argv):
        load_sources(sources)
    parser = Parser(f"{_PROG} {command}", description)
    parser.add_options(RECIPE | known_options())
    return sweep_options(vars(parser.read(argv)))


def launch(argv: Sequence[str]) -> int:
    options = read_options("launch", "Run a sweep's unfinished jobs, and print its table.", argv)
    planned = Launch(options)
    if options.dry_run:
        sys.stdout.writelines(planned.listing())
    elif (planned.pending or planned.outdated) and not (options.skip_confirmation or confirm("Launch?")):
        say("Nothing was started.")
    elif counts := planned.run():
        if counts.done and not counts.left:
            print(_closing_table(planned))
        counts.raise_if_unfinished()
    return 0


def _closing_table(planned: Launch) -> str:
    from domainbed_drm.results.collect import collect
    from domainbed_drm.results.selection.request import Request

    options, rules = planned.options, ["training_domain", "oracle"]
    if not options.single_source and any(len(job.test_envs) == 2 for job in planned.jobs):
        rules.insert(1, "leave_one_out")
    if any(job.folder.is_stopped() for job in planned.jobs):
        rules = rules[:1]  # the others need every draw
    table = "single_source" if options.single_source else options.table or "benchmark"
    if table == "gains" and Request.baseline not in options.algorithms:  # a launch of a part of a recipe
        table = "summary"
    if table == "summary":
        folder = shlex.quote(options.output_dir)
        say(f"For the full tables: python -m domainbed_drm.collect_results --input_dir {folder}\n")
    return collect([options.output_dir], Request(rules), table=table)


def status(argv: Sequence[str]) -> int:
    parser = _parser_for_folder("status", "Show where a sweep stands.")
    parser.add_argument("--format", choices=["text", "json"], default="text", help="json also lists each job")
    options = parser.read(argv)
    sweep = _folder_in(options)
    summary = summarise(sweep)
    if (evaluations := SweepFolder(sweep.path / EVALUATIONS)).planned_jobs():
        summary["evaluations"] = summarise(evaluations)
    print(json.dumps(summary) if options.format == "json" else status_text(summary))
    return 0


def delete_incomplete(argv: Sequence[str]) -> int:
    about = "Remove the failed and interrupted runs of these jobs, or with only --output_dir, of every launch there."
    options = read_options("delete_incomplete", about, argv)
    sweep = SweepFolder.existing(options.output_dir)
    jobs = {job.id: job for job in make_jobs(options)} if options.names_jobs else sweep.planned_jobs()
    doomed = sweep.unfinished_runs(jobs)
    for job_id, state in doomed.items():
        print(f"{sweep.run(job_id).path}  {state:<11}  {jobs[job_id].algorithm} on {jobs[job_id].dataset}")
    if not doomed:
        say("There is no failed or interrupted run to delete.")
        return 0
    say(f"{counted(len(doomed), 'run')} to delete, with their checkpoints. A launch would resume them instead.")
    if options.dry_run or not (options.skip_confirmation or confirm("Delete?")):
        say("Nothing was deleted.")
        return 0
    say(f"Deleted {counted(sum(map(sweep.delete_unfinished, doomed)), 'run')}.")
    return 0


def cancel(argv: Sequence[str]) -> int:
    parser = _parser_for_folder("cancel", "Cancel this sweep's Slurm jobs, and no others.")
    parser.switch("skip_confirmation", "accepted as for launch; cancel never asks, since it loses no work")
    sweep = _folder_in(parser.read(argv))
    folders = sweep.path, sweep.path / EVALUATIONS
    counts = {launcher: sum(map(launcher.cancel, folders)) for launcher in launcher_classes()}
    for launcher, count in counts.items():
        if count:
            tasks = counted(count, f"{launcher.__name__.removesuffix('Launcher')} task")
            say(f"Cancelled {tasks}. The same launch will resume them.")
    if not any(counts.values()):
        say("No queue holds a job of this sweep.")
    return 0


def _parser_for_folder(command: str, description: str) -> Parser:
    parser = Parser(f"{_PROG} {command}", description)
    parser.add_argument("--output_dir", type=PATH, required=True, metavar="DIR", help="the sweep's folder")
    parser.add_argument("--plugin", action="append", metavar="FILE_OR_MODULE", help="with a launcher that has a queue")
    return parser


def _folder_in(options: argparse.Namespace) -> SweepFolder:
    if options.plugin:  # else not even the installed ones, which would import torch
        load_plugins(options.plugin)
    return SweepFolder.existing(options.output_dir)
