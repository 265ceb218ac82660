"""Slurm job arrays, through submitit."""

import os
import re
import shutil
import time
from collections.abc import Iterator, Mapping, Sequence, Set
from pathlib import Path
from typing import Any

from domainbed_drm.core.console import say
from domainbed_drm.core.errors import InputError, counted, import_extra, log
from domainbed_drm.core.store.locks import claim
from domainbed_drm.sweep.launchers.base import JobEnd, Launcher, refuse_live_classes
from domainbed_drm.sweep.launchers.multi_gpu import refuse_numbered_device
from domainbed_drm.sweep.launchers.slurm.options import SlurmOptions
from domainbed_drm.sweep.launchers.slurm.queue import SlurmQueue, SlurmUnavailable, slurm_command
from domainbed_drm.sweep.launchers.slurm.sbatch import further_options, parameters, submitting_environment
from domainbed_drm.sweep.launchers.slurm.task import SlurmTask
from domainbed_drm.sweep.planning.halving import Halving, cell_of, cells_of
from domainbed_drm.sweep.planning.jobs import Job

MOST_REQUEUES = 1000
_SECONDS_TO_LEAVE_QUEUE = 120
# The reasons that sbatch gives for the limits on queued jobs, against which each task of an array counts.
_SUBMIT_LIMIT = re.compile(r"(Max|Grp)SubmitJob")
Task = Sequence[Job]


class SlurmLauncher(Launcher):
    """Job arrays on a Slurm cluster. A task near its time limit saves and requeues."""

    OPTIONS = SlurmOptions
    options: SlurmOptions

    @property
    def waits(self) -> bool:
        return self.options.wait

    def check(self) -> str:
        options = self.options
        for program in ("sbatch", "srun", "squeue", "scontrol"):
            if not shutil.which(program):
                raise InputError(f"the slurm launcher needs {program}, which isn't on the PATH of this machine")
        import_extra("submitit", "slurm")
        refuse_numbered_device(options.run.device)
        if re.search(r"[%\\\n'\"]", os.path.realpath(options.output_dir)):
            raise InputError("Slurm would misread %, \\ and quotation marks in the path of --output_dir")
        further_options(options)
        self._array_limit()
        if options.halving:
            return "on Slurm, with all draws of a cell in one task"
        return f"on Slurm, {counted(options.slurm_runs_per_task, 'run')} in each task"

    def check_classes(self, classes: Mapping[tuple[str, str], type]) -> None:
        refuse_live_classes("slurm", classes)

    def run(self, jobs: Sequence[Job]) -> Iterator[JobEnd]:
        return self._run([[job] for job in jobs])

    def run_halving(self, halving: Halving) -> Iterator[JobEnd]:
        """A task halves its own cells, so nothing has to wait for a rung outside Slurm."""
        return self._run(cells_of(halving.jobs))

    def _run(self, units: Sequence[Task]) -> Iterator[JobEnd]:
        """The jobs of one unit stay together."""
        queue = SlurmQueue.of(Path(self.options.output_dir))
        left = self._submit(queue, units)
        if left and not self.waits:
            count = counted(sum(map(len, left)), "job")
            if not queue.live_tasks():
                raise InputError(
                    f"Slurm's limit on your queued jobs leaves no room; launch again later for the {count}"
                )
            log.warning("Slurm's limit on your queued jobs left out %s. Launch again later, or with --wait", count)
        if self.waits:
            yield from self._follow(queue, [job for unit in units for job in unit], left)

    @classmethod
    def queued(cls, output_dir: Path) -> dict[str, float]:
        return SlurmQueue.of(output_dir).held_since()

    @classmethod
    def cancel(cls, output_dir: Path) -> int:
        queue = SlurmQueue.of(output_dir)
        if not (tasks := queue.live_tasks()):
            return 0
        # The latest first, so that the end of one array doesn't release the next.
        slurm_command("scancel", *sorted({task.array for task in tasks}, key=int, reverse=True))
        deadline = time.monotonic() + _SECONDS_TO_LEAVE_QUEUE
        while queue.live_tasks():
            if time.monotonic() > deadline:
                log.warning("some tasks are still ending; a launch now would take them for running")
                break
            time.sleep(1)
        return len(tasks)

    def _submit(self, queue: SlurmQueue, units: Sequence[Task], *, feeding: bool = False) -> list[Task]:
        """Returns the units for which Slurm has no room now."""
        with claim(queue.folder.with_name("submit.lock")):
            live = queue.live_tasks()
            held = {job_id for task in live for job_id in task.job_ids}
            new = [unit for unit in units if _is_new(unit, held)]
            groups = _chunks(new, self.options.slurm_runs_per_task // max(map(len, new), default=1) or 1)
            tasks = [[job for unit in group for job in unit] for group in groups]
            earlier, limit, sent = sorted({task.array for task in live}), self._array_limit(), 0
            size = 1 if feeding else limit  # the queue was full a moment ago
            while size and (array := tasks[sent : sent + size]):
                if number := self._submit_array(queue, array, earlier, sum(map(len, tasks[:sent]))):
                    earlier, sent = [number], sent + len(array)
                    size = min(2 * size, limit) if feeding else size
                else:
                    size = len(array) // 2
        taken = sum(map(len, units)) - sum(map(len, new))
        if sent or not feeding:
            already = f"; {taken:,} were queued or running already" * bool(taken)
            say(f"Submitted {counted(sum(map(len, tasks[:sent])), 'job')} in {counted(sent, 'Slurm task')}{already}.")
        return [unit for group in groups[sent:] for unit in group]

    def _submit_array(self, queue: SlurmQueue, array: Sequence[Task], earlier: Sequence[str], before: int) -> str:
        """Slurm's number for it, or nothing if it doesn't fit under the limit on queued jobs."""
        import submitit

        name = queue.new_array([[job.id for job in task] for task in array])
        executor = submitit.AutoExecutor(queue.folder, cluster="slurm", slurm_max_num_timeout=MOST_REQUEUES)
        executor.update_parameters(**(given := parameters(self.options, name, len(array), earlier)))
        try:
            with submitting_environment(given):
                handles = executor.submit_array([SlurmTask(task, self.options) for task in array])
        except submitit.core.utils.FailedJobError as error:
            if _SUBMIT_LIMIT.search(str(error)):
                queue.forget_refused(name)
                return ""
            reason = "; ".join(re.findall(r"sbatch: (?:error: )?(.*)", str(error))) or str(error)
            rest = f". {counted(before, 'job')} got into the queue; launch again for the rest" * bool(before)
            raise InputError(f"sbatch refused the jobs: {reason}{rest}") from error
        return handles[0].job_id.partition("_")[0]

    @staticmethod
    def _array_limit() -> int:
        config = slurm_command("scontrol", "show", "config")
        limits = re.findall(r"(?:^MaxArraySize\s*=\s*|max_array_tasks=)(\d+)", config, re.MULTILINE)
        return max(1, min(map(int, limits), default=1001))  # 0 means no arrays, and a lone task needs none

    def _follow(self, queue: SlurmQueue, jobs: Sequence[Job], left: Sequence[Task]) -> Iterator[JobEnd]:
        """It also submits the units that are `left`, as room appears."""
        rest = f", but not the {counted(sum(map(len, left)), 'job')} for which it has no room yet" * bool(left)
        say(f"Following them. Ctrl-C stops following, and leaves them in Slurm{rest}.")
        waiting, pause = list(jobs), 0.5
        while waiting:
            time.sleep(pause)
            pause = min(30, pause * 1.1)  # the controller is shared
            try:
                left = self._submit(queue, left, feeding=True) if left else left
                held = queue.held_since().keys() | {job.id for unit in left for job in unit}
            except SlurmUnavailable as error:
                log.warning("%s; still following", error)
                continue
            still_waiting = []
            for job in waiting:
                is_alive = job.id in held or job.folder.is_running()
                if job.folder.is_done() or (job.folder.is_stopped() and not is_alive):
                    yield JobEnd(job)
                elif is_alive:
                    still_waiting.append(job)
                elif self._is_held_up(job, jobs):
                    yield JobEnd(job)
                else:
                    yield JobEnd(job, job.folder.failure() or f"its Slurm task ended first; see {queue.folder}")
            waiting = still_waiting

    def _is_held_up(self, job: Job, jobs: Sequence[Job]) -> bool:
        """Whether it waits at a rung for a draw that failed."""
        if not self.options.halving or job.folder.failure():
            return False
        return any(cell_of(other) == cell_of(job) and other.folder.failure() for other in jobs)


def _is_new(unit: Task, held: Set[str]) -> bool:
    is_taken = any(job.id in held or job.folder.is_running() for job in unit)
    return not is_taken and not all(job.folder.is_done() for job in unit)


def _chunks(items: Sequence[Any], size: int) -> list[Sequence[Any]]:
    return [items[start : start + size] for start in range(0, len(items), size)]
