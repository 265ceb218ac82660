"""What a launcher is."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from domainbed_drm.sweep.jobs import Job
from domainbed_drm.sweep.options import LaunchOptions


class JobEnd(NamedTuple):
    job: Job
    error: str = ""  # the cause, if it failed


class Launcher:
    """Runs a list of jobs, each by its `command` or its `spec`, and reports each one's end."""

    def __init__(self, options: LaunchOptions):
        self.options = options

    @property
    def waits(self) -> bool:
        """False if `run` only hands the jobs on, so that unfinished ones are no failure."""
        return True

    def check(self) -> str:
        """Raise InputError if jobs can't be run here. Otherwise say where they will run."""
        return f"with the {self.options.command_launcher} launcher"

    def run(self, jobs: Sequence[Job]) -> Iterator[JobEnd]:
        raise NotImplementedError(f"{type(self).__name__} has no run")
