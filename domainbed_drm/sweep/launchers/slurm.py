"""Slurm job arrays, through submitit."""

import os
import re
import shutil
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from domainbed_drm.core.console import say
from domainbed_drm.core.errors import InputError, counted, import_extra, log
from domainbed_drm.core.locks import claim
from domainbed_drm.sweep.jobs import Job
from domainbed_drm.sweep.launchers.base import JobEnd, Launcher, refuse_live_classes
from domainbed_drm.sweep.launchers.multi_gpu import refuse_numbered_device
from domainbed_drm.sweep.launchers.slurm_options import SlurmOptions
from domainbed_drm.sweep.launchers.slurm_queue import SlurmQueue, SlurmUnavailable, slurm_command
from domainbed_drm.sweep.launchers.slurm_task import SlurmTask

MOST_REQUEUES = 1000
_SECONDS_TO_LEAVE_QUEUE = 120
# Following and requeueing the tasks depends on these.
_OUR_OPTIONS = {"array", "error", "job-name", "no-requeue", "nodes", "ntasks", "output", "signal", "time", "wait"}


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
        self._further_options()
        self._array_limit()
        return f"on Slurm, {counted(options.slurm_runs_per_task, 'run')} in each task"

    def check_classes(self, classes: Mapping[tuple[str, str], type]) -> None:
        refuse_live_classes("slurm", classes)

    def run(self, jobs: Sequence[Job]) -> Iterator[JobEnd]:
        queue = SlurmQueue.of(Path(self.options.output_dir))
        with claim(queue.folder.with_name("submit.lock")):
            self._submit(queue, jobs)
        if self.waits:
            yield from self._follow(queue, jobs)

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

    def _submit(self, queue: SlurmQueue, jobs: Sequence[Job]) -> None:
        import submitit

        options = self.options
        live = queue.live_tasks()
        held = {job_id for task in live for job_id in task.job_ids}
        new = [job for job in jobs if not (job.id in held or job.folder.is_running() or job.folder.is_done())]
        tasks = _chunks(new, options.slurm_runs_per_task)
        earlier = sorted({task.array for task in live})
        submitted = 0
        for array in _chunks(tasks, self._array_limit()):
            name = queue.new_array([[job.id for job in task] for task in array])
            executor = submitit.AutoExecutor(queue.folder, cluster="slurm", slurm_max_num_timeout=MOST_REQUEUES)
            executor.update_parameters(**self._parameters(name, len(array), earlier))
            try:
                handles = executor.submit_array([SlurmTask(task, options) for task in array])
            except submitit.core.utils.FailedJobError as error:
                reason = "; ".join(re.findall(r"sbatch: (?:error: )?(.*)", str(error))) or str(error)
                rest = f". {counted(submitted, 'job')} got into the queue; launch again for the rest" * bool(submitted)
                raise InputError(f"sbatch refused the jobs: {reason}{rest}") from error
            earlier = [handles[0].job_id.partition("_")[0]]
            submitted += sum(map(len, array))
        already = f"; {len(jobs) - len(new):,} were queued or running already" * (len(new) < len(jobs))
        say(f"Submitted {counted(submitted, 'job')} in {counted(len(tasks), 'Slurm task')}{already}.")

    def _parameters(self, name: str, size: int, earlier: Sequence[str]) -> dict[str, Any]:
        options = self.options
        further = self._further_options()
        if options.slurm_max_parallel and earlier:
            # Slurm's limit is for one array, so for it to bind the sweep, arrays run one after another.
            conditions = [f"afterany:{':'.join(earlier)}", further.get("dependency")]
            further["dependency"] = ",".join(filter(None, conditions))
        asks_for_gpus = any(option.startswith(("gres", "gpus")) for option in further)
        parameters = {
            "name": name,
            "timeout_min": options.slurm_time,
            "slurm_signal_delay_s": min(90, 20 * options.slurm_time),
            "slurm_partition": options.slurm_partition,
            "slurm_account": options.slurm_account,
            "slurm_gres": f"gpu:{options.slurm_gpus}" if options.slurm_gpus and not asks_for_gpus else None,
            "slurm_cpus_per_task": options.slurm_cpus,
            # Since Slurm 22.05, srun doesn't always inherit it.
            "slurm_srun_args": [f"--cpus-per-task={options.slurm_cpus}"] if options.slurm_cpus else None,
            "slurm_mem": options.slurm_mem,
            "slurm_array_parallelism": options.slurm_max_parallel or size,
            "slurm_stderr_to_stdout": True,
            "slurm_additional_parameters": {"requeue": True, "ntasks": 1} | further,
        }
        return {key: value for key, value in parameters.items() if value is not None} | {"slurm_wckey": None}

    def _further_options(self) -> dict[str, Any]:
        further: dict[str, Any] = {}
        for option in self.options.slurm_option:
            name, has_value, value = option.removeprefix("--").partition("=")
            name = name.replace("_", "-")
            if name in _OUR_OPTIONS:
                hint = "; use --slurm_time" * (name == "time")
                raise InputError(f"--slurm_option can't set sbatch's --{name}, which the launcher sets{hint}")
            further[name] = value if has_value else True
        return further

    @staticmethod
    def _array_limit() -> int:
        config = slurm_command("scontrol", "show", "config")
        limits = re.findall(r"(?:^MaxArraySize\s*=\s*|max_array_tasks=)(\d+)", config, re.MULTILINE)
        return max(1, min(map(int, limits), default=1001))  # 0 means no arrays, and a lone task needs none

    @staticmethod
    def _follow(queue: SlurmQueue, jobs: Sequence[Job]) -> Iterator[JobEnd]:
        say("Following them. Ctrl-C stops following, and leaves them in Slurm.")
        waiting, pause = list(jobs), 0.5
        while waiting:
            time.sleep(pause)
            pause = min(30, pause * 1.1)  # the controller is shared
            try:
                held = queue.held_since()
            except SlurmUnavailable as error:
                log.warning("%s; still following", error)
                continue
            still_waiting = []
            for job in waiting:
                is_alive = job.id in held or job.folder.is_running()
                if job.folder.is_done():
                    yield JobEnd(job)
                elif is_alive:
                    still_waiting.append(job)
                else:
                    yield JobEnd(job, job.folder.failure() or f"its Slurm task ended first; see {queue.folder}")
            waiting = still_waiting


def _chunks(items: Sequence[Any], size: int) -> list[Sequence[Any]]:
    return [items[start : start + size] for start in range(0, len(items), size)]
