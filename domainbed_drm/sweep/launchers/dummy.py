"""Runs nothing."""

from collections.abc import Iterator, Sequence

from domainbed_drm.sweep.launchers.base import JobEnd, Launcher
from domainbed_drm.sweep.planning.jobs import Job


class DummyLauncher(Launcher):
    """Prints each job's command, quoted for a shell."""

    @property
    def waits(self) -> bool:
        return False

    def check(self) -> str:
        return "only printing their commands"

    def run(self, jobs: Sequence[Job]) -> Iterator[JobEnd]:
        for job in jobs:
            print(job.spec.command_line())
        return iter(())
