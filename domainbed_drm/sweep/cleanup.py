"""Taking jobs back: deleting unfinished runs, and cancelling Slurm's."""

import secrets
import shutil
import time
from collections.abc import Sequence

from domainbed_drm.cli.parsing import Parser, confirm, path, say
from domainbed_drm.errors import counted, log
from domainbed_drm.locks import Busy
from domainbed_drm.sweep.jobs import make_jobs
from domainbed_drm.sweep.launch import with_plugins
from domainbed_drm.sweep.options import read_options
from domainbed_drm.sweep.slurm_queue import slurm_command
from domainbed_drm.sweep.state import State, SweepFolder

_SECONDS_TO_LEAVE_QUEUE = 120


def delete_incomplete(argv: Sequence[str]) -> int:
    about = "Remove the failed and interrupted runs of these jobs, or with only --output_dir, of every launch there."
    options = read_options("delete_incomplete", about, argv)
    sweep = SweepFolder.existing(options.output_dir)
    jobs = {job.id: job for job in make_jobs(with_plugins(options))} if options.names_jobs else sweep.planned_jobs()
    states = sweep.states(jobs)
    doomed = [job_id for job_id, state in states.items() if state in (State.FAILED, State.INTERRUPTED)]
    doomed = [job_id for job_id in doomed if sweep.holds_run(job_id)]
    for job_id in doomed:
        print(f"{sweep.run(job_id).path}  {states[job_id]:<11}  {jobs[job_id].algorithm} on {jobs[job_id].dataset}")
    if not doomed:
        say("There is no failed or interrupted run to delete.")
        return 0
    say(f"{counted(len(doomed), 'run')} to delete, with their checkpoints. A launch would resume them instead.")
    if options.dry_run or not (options.skip_confirmation or confirm("Delete?")):
        say("Nothing was deleted.")
        return 0
    say(f"Deleted {counted(sum(_delete(sweep, job_id) for job_id in doomed), 'run')}.")
    return 0


def _delete(sweep: SweepFolder, job_id: str) -> bool:
    run = sweep.run(job_id)
    discarded = sweep.path / f".deleted.{secrets.token_hex(8)}"
    try:
        with run.claim(wait=0.2):  # it may have been taken up while the question was open
            if run.is_done():
                return False
            run.path.rename(discarded)
    except Busy:
        return False
    shutil.rmtree(discarded)
    return True


def cancel(argv: Sequence[str]) -> int:
    parser = Parser(
        prog="python -m domainbed_drm.sweep cancel", description="Cancel this sweep's Slurm jobs, and no others."
    )
    parser.add_argument("--output_dir", type=path, required=True, metavar="DIR", help="the sweep's folder")
    parser.switch("skip_confirmation", "accepted as for launch; cancel never asks, since it loses no work")
    sweep = SweepFolder.existing(parser.read(argv).output_dir)
    tasks = sweep.slurm.live_tasks()
    if not tasks:
        say("Slurm holds no job of this sweep.")
        return 0
    # The latest first, so that the end of one array doesn't release the next.
    slurm_command("scancel", *sorted({task.array for task in tasks}, key=int, reverse=True))
    deadline = time.monotonic() + _SECONDS_TO_LEAVE_QUEUE
    while sweep.slurm.live_tasks():
        if time.monotonic() > deadline:
            log.warning("some tasks are still ending; a launch now would take them for running")
            break
        time.sleep(1)
    say(f"Cancelled {counted(len(tasks), 'Slurm task')}. The same launch will resume them.")
    return 0
