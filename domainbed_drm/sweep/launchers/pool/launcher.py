"""What the launchers that run a pool of workers share."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from domainbed_drm.core.processes import usable_cores
from domainbed_drm.core.spec.options import Value, option, whole
from domainbed_drm.sweep.launchers.base import JobEnd, Launcher
from domainbed_drm.sweep.launchers.pool.fork_server import start_server
from domainbed_drm.sweep.launchers.pool.messages import pack_classes
from domainbed_drm.sweep.launchers.pool.scheduler import Pool
from domainbed_drm.sweep.planning.halving import Halving
from domainbed_drm.sweep.planning.jobs import Job
from domainbed_drm.sweep.planning.sweep_options import SweepOptions

MOST_PACKED = 8
_JOBS_PER_GPU = Value(
    lambda text: text if text == "auto" else int(text),
    "auto or a whole number from 1 to 64",
    lambda value: value in ("auto", *range(1, 65)),
    "N|auto",
)


_SECONDS = Value(float, "a number of seconds above 0", lambda value: 0 < value < 1e9, "S")


@dataclass(frozen=True, kw_only=True)
class PoolOptions(SweepOptions):
    workers: int | None = option(None, whole(1, 1024), "jobs at a time; on a CPU, by default the cores, up to 8")
    jobs_per_gpu: int | str = option(1, _JOBS_PER_GPU, "jobs that share a GPU; auto packs by measured memory")
    retries: int = option(1, whole(0, 100), "further attempts at a failed job")
    job_timeout: float | None = option(None, _SECONDS, "seconds after which an attempt at a job is stopped as failed")

    @property
    def packs_by_memory(self) -> bool:
        return self.jobs_per_gpu == "auto"

    def slots_on(self, gpus: Sequence[str]) -> list[str]:
        """A GPU for each job that may run at once. With auto, each job needs a core to feed its GPU."""
        if isinstance(self.jobs_per_gpu, int):
            return (list(gpus) * self.jobs_per_gpu)[: self.workers]
        each = max(1, min(MOST_PACKED, usable_cores() // max(1, len(gpus))))
        return (list(gpus) * each)[: self.workers]


class PoolLauncher(Launcher):
    OPTIONS = PoolOptions
    options: PoolOptions

    def warm_up(self) -> None:
        start_server()

    def check_classes(self, classes: Mapping[tuple[str, str], type]) -> None:
        pack_classes(classes)

    def run(self, jobs: Sequence[Job]) -> Iterator[JobEnd]:
        return self.new_pool().run(jobs)

    def run_halving(self, halving: Halving) -> Iterator[JobEnd]:
        """The workers stay warm from rung to rung, and no cell waits for another."""
        if type(self).run is not PoolLauncher.run:  # a plugin's subclass
            return super().run_halving(halving)
        return self.new_pool().run(halving.jobs, halving)

    def new_pool(self) -> Pool:
        raise NotImplementedError
