"""Jobs in the caller's own process."""

from bdb import BdbQuit
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from traceback import format_exc

from domainbed_drm.core.errors import describe, kind_of
from domainbed_drm.core.processes import StopRequest
from domainbed_drm.sweep.launchers.base import JobEnd, Launcher
from domainbed_drm.sweep.planning.halving import Halving
from domainbed_drm.sweep.planning.jobs import Job


class InlineLauncher(Launcher):
    """One job at a time in this process, where a debugger can stop in it."""

    def check(self) -> str:
        from domainbed_drm.runtime.device import choose_device

        choose_device(self.options.run.device)
        return "one at a time in this process"

    def check_classes(self, classes: Mapping[tuple[str, str], type]) -> None:
        """The jobs know whatever this process knows."""

    def run(self, jobs: Sequence[Job]) -> Iterator[JobEnd]:
        return _run_in_turn(jobs, lambda ended: ())

    def run_halving(self, halving: Halving) -> Iterator[JobEnd]:
        if type(self).run is not InlineLauncher.run:  # a plugin's subclass
            return super().run_halving(halving)
        return _run_in_turn(halving.first_jobs(), halving.jobs_after)


def _run_in_turn(jobs: Sequence[Job], jobs_after: Callable[[Job], Sequence[Job]]) -> Iterator[JobEnd]:
    queue, stop = deque(jobs), StopRequest()
    while queue and not stop:
        job = queue.popleft()
        try:
            _work(job, stop)
        except BdbQuit:  # the debugger's quit is meant for the launch, and is no failure of the job
            return
        except (Exception, SystemExit) as error:
            job.folder.write_failure(describe(error), format_exc(), kind_of(error))
            yield JobEnd(job, describe(error))
            continue
        if not stop:
            queue.extend(jobs_after(job))
            yield JobEnd(job)


def _work(job: Job, stop: StopRequest) -> None:
    from domainbed_drm.runtime.randomness import side_stream
    from domainbed_drm.training.job_kinds import open_job

    spec, folder = job.spec, job.folder
    folder.path.mkdir(exist_ok=True)
    with folder.claim(wait=-1), side_stream(0):  # the caller's random streams stay as they are
        if folder.is_done():  # by another launcher
            return
        folder.refuse_other_run(spec.args())
        with open_job(spec) as opened, stop.on_signals(insist=True):
            opened.work(stop, at_full_size=lambda: None)
