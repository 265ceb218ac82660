"""Deleting a sweep's unfinished runs."""

import secrets
import shutil
from collections.abc import Iterable

from domainbed_drm.core.locks import Busy
from domainbed_drm.sweep.state import State, SweepFolder


def unfinished_runs(sweep: SweepFolder, job_ids: Iterable[str]) -> dict[str, State]:
    states = sweep.states(job_ids)
    return {
        job_id: state
        for job_id, state in states.items()
        if state in (State.FAILED, State.INTERRUPTED) and sweep.holds_run(job_id)
    }


def delete_run(sweep: SweepFolder, job_id: str) -> bool:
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
