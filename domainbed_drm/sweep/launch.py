"""Run a sweep's unfinished jobs, and print its table."""

import shlex
import sys
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

from domainbed_drm.cli.parsing import confirm, say
from domainbed_drm.errors import InputError, counted, kind_of_failure, log
from domainbed_drm.files import check_writable, make_folder
from domainbed_drm.locks import check_locking
from domainbed_drm.plugins import load_plugins
from domainbed_drm.progress import Progress
from domainbed_drm.registry import LAUNCHERS
from domainbed_drm.sweep.jobs import Job, make_jobs
from domainbed_drm.sweep.launchers.base import Launcher
from domainbed_drm.sweep.options import LaunchOptions, read_options
from domainbed_drm.sweep.preflight import Preflight, refuse_renamed_data, warn_of_finished_runs
from domainbed_drm.sweep.state import State, SweepFolder

T = TypeVar("T")


def with_plugins(options: LaunchOptions) -> LaunchOptions:
    return replace(options, run=replace(options.run, plugin=load_plugins(options.run.plugin)))


def launch(argv: Sequence[str]) -> int:
    options = with_plugins(read_options("launch", __doc__, argv))
    launcher: Launcher = LAUNCHERS[options.command_launcher](options)
    sweep = SweepFolder(options.output_dir)

    def checked(check: Callable[[], T]) -> T | None:
        try:
            return check()
        except InputError as error:
            if not options.dry_run:
                raise
            log.warning("%s", error)
            return None

    checked(lambda: check_writable(sweep.path))
    jobs = make_jobs(options, skip_missing_data=options.dry_run)
    refuse_renamed_data(sweep, jobs)
    states = sweep.states(job.id for job in jobs)
    finished = [job for job in jobs if states[job.id] == State.DONE]
    # Jobs that failed before go last, so that they can't pass for a sweep whose first jobs all fail.
    pending = sorted((j for j in jobs if states[j.id] != State.DONE), key=lambda j: states[j.id] == State.FAILED)

    where = checked(launcher.check) if pending else None
    preflight = Preflight(pending, fetch_weights=not options.dry_run)
    for check in preflight.checks():
        checked(check)
    warn_of_finished_runs(finished)
    say(_overview(options, jobs, states))
    if pending:
        verb = "Would run" if options.dry_run else "About to run"
        what = ", ".join(filter(None, [counted(len(pending), "job"), where]))
        say(f"{verb} {what}. {preflight.disk_note(sweep.path)}".strip())
    if options.dry_run:
        sys.stdout.writelines(f"{job.id}  {states[job.id]:<12}  {job}\n" for job in jobs)
        return 0
    if pending and not (options.skip_confirmation or confirm("Launch?")):
        say("Nothing was started.")
        return 0

    make_folder(sweep.path)
    check_locking(sweep.path)
    for job in finished:
        job.folder.checkpoint.unlink(missing_ok=True)  # left by a kill at the very end
    with sweep.announce(jobs):
        failed = _run(launcher, pending) if pending else set()
    if pending and not launcher.waits and not failed:
        say(f"To follow it: python -m domainbed_drm.sweep status --output_dir {shlex.quote(options.output_dir)}")
        return 0
    return _conclude(options, jobs, failed)


def _overview(options: LaunchOptions, jobs: Sequence[Job], states: Mapping[str, State]) -> str:
    counts = Counter(states.values())
    by_state = ", ".join(f"{counts[state]:,} {state.replace('_', ' ')}" for state in State if counts[state])
    algorithms = ", ".join(dict.fromkeys(options.algorithms))
    datasets = ", ".join(dict.fromkeys(job.dataset for job in jobs)) or "no dataset"
    draws = counted(options.n_hparams - options.n_hparams_from, "draw")
    grid = f"{algorithms} on {datasets}; {draws}, {counted(options.n_trials, 'trial')}."
    return f"{grid}\n{counted(len(jobs), 'job')} in {options.output_dir}: {by_state or 'none'}."


def _run(launcher: Launcher, jobs: Sequence[Job]) -> set[Job]:
    """Returns the jobs that failed."""
    failed = set()
    kinds_shown = set()
    with Progress(len(jobs), "job", visible=launcher.waits) as progress:
        for end in launcher.run(jobs) or ():
            progress.advance()
            if not end.error:
                continue
            failed.add(end.job)
            folder = end.job.folder
            if folder.failure() is None:
                folder.write_failure(end.error)
            say(f"failed: {end.job}: {end.error}\n  log: {folder.err_log}")
            if kind_of_failure(end.error) not in kinds_shown:
                kinds_shown.add(kind_of_failure(end.error))
                say("\n".join(f"  | {line}" for line in folder.error_tail().splitlines()))
    return failed


def _conclude(options: LaunchOptions, jobs: Sequence[Job], failed: set[Job]) -> int:
    unfinished = [job for job in jobs if not job.folder.is_done()]
    n_failed = sum(job in failed for job in unfinished)
    n_done, n_left = len(jobs) - len(unfinished), len(unfinished) - n_failed
    if n_done and not n_left:
        from domainbed_drm.results.collect import collect

        has_pairs = any(len(job.test_envs) == 2 for job in jobs) and not options.single_source
        rules = ["training_domain", *["leave_one_out"] * has_pairs, "oracle"]
        print(
            collect([options.output_dir], rules=rules, table="single_source" if options.single_source else "benchmark")
        )
    if unfinished:
        say(f"{n_done:,} done, {n_failed:,} failed, {n_left:,} left. Run the same command again to go on from here.")
    return 1 if unfinished else 0
