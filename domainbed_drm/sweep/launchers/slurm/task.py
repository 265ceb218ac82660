"""What runs inside one Slurm task: the same pool as on a workstation."""

import os
import signal
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from domainbed_drm.core.console import say, showing_warnings
from domainbed_drm.core.plugins.loading import load_plugins
from domainbed_drm.core.warm import keep_warm
from domainbed_drm.sweep.launchers.multi_gpu import visible_gpus
from domainbed_drm.sweep.launchers.pool.scheduler import Pool
from domainbed_drm.sweep.launchers.slurm.options import SlurmOptions
from domainbed_drm.sweep.launchers.slurm.queue import SlurmUnavailable, slurm_command
from domainbed_drm.sweep.planning.halving import Halving
from domainbed_drm.sweep.planning.jobs import Job


@dataclass
class SlurmTask:
    jobs: Sequence[Job]
    options: SlurmOptions

    def __call__(self) -> None:
        with showing_warnings(), keep_warm():
            if self._run():
                raise SystemExit(1)

    def checkpoint(self) -> Any:
        """submitit's hook for requeueing. The runs' own checkpoints hold the progress, so the task is as it was."""
        from submitit.helpers import DelayedSubmission

        return DelayedSubmission(self)

    def _run(self) -> int:
        options = self.options
        gpus = options.slots_on(visible_gpus()) if options.slurm_gpus else []
        by_memory = bool(gpus) and options.packs_by_memory
        pool = Pool(gpus or [None] * (options.workers or 1), options.retries, by_memory, options.job_timeout)
        pool.needs_gpu = bool(options.slurm_gpus)
        pool.seconds_to_save = 0.6 * options.warning_seconds  # the rest is for the requeue
        start, before = time.monotonic(), self._progress()
        load_plugins(options.run.plugin if options.halving else ())  # halving asks the algorithms' classes
        for end in pool.run(self.jobs, Halving(self.jobs) if options.halving else None):
            say(f"{end.job}: {end.error or ('done' if end.job.folder.is_done() else 'paused')}")
        unfinished = [job for job in self.jobs if not job.folder.has_ended()]
        if unfinished and signal.SIGUSR2 in pool.stop.signals:
            if self._progress() == before and time.monotonic() - start > options.slurm_time * 60 / 2:
                unfinished[0].folder.write_failure("no progress within one time limit; raise --slurm_time")
            else:
                signal.raise_signal(signal.SIGUSR2)  # the runs are saved, and submitit's handler may now requeue
        elif unfinished and signal.SIGTERM in pool.stop.signals:
            _wait_for_slurm()
        return 1 if unfinished else 0

    def _progress(self) -> list[object]:
        return [(job.folder.progress()["steps"], job.folder.is_done()) for job in self.jobs]


def _wait_for_slurm() -> None:
    """SIGTERM means a cancellation or a preemption. Before Slurm 24.05, a preempted task that exits isn't requeued."""
    say("Saved, and waiting for Slurm to end or requeue this task.")
    pause = 1.0
    while job := os.environ.get("SLURM_JOB_ID"):
        with suppress(SlurmUnavailable):
            if f"{job} RUNNING" not in slurm_command("squeue", "-h", "-j", job, "-o", "%A %T").splitlines():
                return
        time.sleep(pause)
        pause = min(30, 1.5 * pause)
