"""The pool on this machine's CPU, or on one device."""

from domainbed_drm.core.errors import log
from domainbed_drm.core.processes import usable_cores
from domainbed_drm.sweep.launchers.multi_gpu import probe_gpus, visible_gpus
from domainbed_drm.sweep.launchers.pool.launcher import PoolLauncher
from domainbed_drm.sweep.launchers.pool.scheduler import Pool

MOST_DEFAULT_WORKERS = 8


class LocalLauncher(PoolLauncher):
    """A pool of workers on this machine's CPU, or on one device."""

    def check(self) -> str:
        from domainbed_drm.runtime.device import cpu_has_bf16

        device, workers = self._place()
        if device.startswith("cuda"):
            self.has_bf16 = probe_gpus([visible_gpus()[int(device.partition(":")[2])]])
        else:
            self.has_bf16 = cpu_has_bf16()
            if self.options.run.device == "auto" and (gpus := visible_gpus()):
                log.warning("torch can't use GPU %s, so the jobs run on the CPU; see check machine", ", ".join(gpus))
        return f"on {device}, {workers} at a time"

    def new_pool(self) -> Pool:
        device, workers = self._place()
        by_memory = self.options.packs_by_memory and device.startswith("cuda")
        return Pool([None] * workers, self.options.retries, by_memory, self.options.job_timeout)

    def _place(self) -> tuple[str, int]:
        from domainbed_drm.runtime.device import choose_device

        device = choose_device(self.options.run.device)
        # Never fewer because few jobs are left: a job's share of the cores decides how its sums are rounded.
        on_cpu = min(usable_cores(), MOST_DEFAULT_WORKERS)
        if device.type == "cpu":
            return "the CPU", self.options.workers or on_cpu
        return str(device), self.options.workers or len(self.options.slots_on([str(device)]))
