"""The pool over this machine's GPUs."""

import os
from collections.abc import Iterator, Sequence
from itertools import takewhile

from domainbed_drm.core.errors import InputError, counted
from domainbed_drm.sweep.jobs import Job
from domainbed_drm.sweep.launchers.base import JobEnd
from domainbed_drm.sweep.launchers.pool import Pool
from domainbed_drm.sweep.launchers.pooled import PoolLauncher


def visible_gpus() -> list[str]:
    """Indices or UUIDs."""
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if listed is None:
        import torch

        return [str(index) for index in range(torch.cuda.device_count())]
    entries = filter(None, (entry.strip() for entry in listed.split(",")))
    # As CUDA does, stop at the first entry that names no device, such as -1.
    return list(takewhile(lambda entry: entry.isdigit() or entry.startswith(("GPU-", "MIG-")), entries))


def refuse_numbered_device(device: str) -> None:
    if device.startswith("cuda:") and device != "cuda:0":
        raise InputError(f"--device {device} can't be used here, since each worker sees one GPU of its own")


class MultiGpuLauncher(PoolLauncher):
    """A pool of workers over the GPUs in CUDA_VISIBLE_DEVICES, or all of them. Each worker sees one."""

    def check(self) -> str:
        refuse_numbered_device(self.options.run.device)
        slots = self._slots()
        at_once = f"up to {len(slots)}" if self.options.packs_by_memory else len(slots)
        return f"on {counted(len(set(slots)), 'GPU')}, {at_once} at a time"

    def run(self, jobs: Sequence[Job]) -> Iterator[JobEnd]:
        options = self.options
        return Pool(self._slots(), options.retries, options.packs_by_memory, options.job_timeout).run(jobs)

    def _slots(self) -> list[str]:
        gpus = visible_gpus()
        if not gpus:
            listed = os.environ.get("CUDA_VISIBLE_DEVICES")
            why = "torch sees none" if listed is None else f"CUDA_VISIBLE_DEVICES is {listed!r}"
            raise InputError(f"multi_gpu found no GPU ({why}). For the CPU, use --command_launcher local")
        return self.options.slots_on(gpus)
