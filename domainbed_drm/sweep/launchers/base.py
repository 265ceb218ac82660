"""What a launcher is."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import ClassVar, NamedTuple

from domainbed_drm.core.console import say
from domainbed_drm.core.errors import InputError, abridged, log
from domainbed_drm.core.registry import LAUNCHERS
from domainbed_drm.sweep.planning.halving import Halving
from domainbed_drm.sweep.planning.jobs import Job
from domainbed_drm.sweep.planning.sweep_options import SweepOptions


class QueueUnavailable(InputError):
    """A launcher's queue can't be asked just now."""


class JobEnd(NamedTuple):
    job: Job
    error: str = ""  # the cause, if it failed


class Launcher:
    """Runs a list of jobs, each by its `command` or its `spec`, and reports each one's end."""

    OPTIONS: ClassVar[type[SweepOptions] | None] = None  # None: those of all built-in launchers
    has_bf16: bool | None = None  # whether the jobs' hardware computes in bfloat16, if `check` has found that out

    def __init__(self, options: SweepOptions):
        self.options = options

    @property
    def waits(self) -> bool:
        """False if `run` only hands the jobs on, so that unfinished ones are no failure."""
        return True

    def warm_up(self) -> None:
        """Begin what takes long, in the background. It is called before the checks, so no job may follow."""

    def check(self) -> str:
        """Raise InputError if jobs can't be run here. Otherwise say where they will run."""
        return f"with the {self.options.command_launcher} launcher"

    def check_classes(self, classes: Mapping[tuple[str, str], type]) -> None:
        """Raise InputError if the jobs won't know these classes, which a script or a notebook has defined."""
        if not self.waits:
            refuse_live_classes(self.options.command_launcher, classes)
        elif classes:
            names = abridged([name for _, name in classes])
            log.warning("only this process knows %s, so a job that runs by its command will fail", names)

    def run(self, jobs: Sequence[Job]) -> Iterator[JobEnd]:
        raise NotImplementedError(f"{type(self).__name__} has no run")

    def run_halving(self, halving: Halving) -> Iterator[JobEnd]:
        """Calls `run` once for each rung. A launcher that only hands the jobs on does one rung in each launch."""
        jobs = halving.first_jobs()
        while jobs:
            reported = {end.job.id: end for end in map(JobEnd._make, self.run(jobs) or ())}
            if not self.waits:
                say("Once these jobs have run, launch again: halving then decides which of them go on.")
                return
            if 0 < len(reported) < len(jobs):  # it was interrupted
                yield from reported.values()
                return
            ends = [reported.get(job.id, JobEnd(job)) for job in jobs]
            jobs = [due for end in ends if not end.error for due in halving.jobs_after(end.job)]
            yield from ends

    @classmethod
    def queued(cls, output_dir: Path) -> dict[str, float]:
        """The ids of the sweep's jobs that were handed on and haven't ended, each with the time of that."""
        return {}

    @classmethod
    def cancel(cls, output_dir: Path) -> int:
        """Take back the jobs that were handed on. Returns the number of tasks that were cancelled."""
        return 0


def refuse_live_classes(launcher: str, classes: Mapping[tuple[str, str], type]) -> None:
    if classes:
        raise InputError(
            f"the {launcher} launcher's jobs would not know {abridged([name for _, name in classes])}, which only this "
            "process has defined. Put the class in a file, with its @register decorator, and name that file as a plugin"
        )


def launcher_class(name: str) -> type[Launcher]:
    cls = LAUNCHERS[name]
    if not issubclass(cls, Launcher):
        raise InputError(f"the launcher {name} must be a subclass of domainbed_drm.sweep.Launcher")
    return cls


def launcher_classes() -> list[type[Launcher]]:
    return [launcher_class(name) for name in LAUNCHERS]
