"""The pool over this machine's GPUs."""

import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from itertools import takewhile

from domainbed_drm.core.errors import InputError, counted
from domainbed_drm.core.processes import usable_cores
from domainbed_drm.sweep.launchers.pool.launcher import PoolLauncher
from domainbed_drm.sweep.launchers.pool.messages import Answer
from domainbed_drm.sweep.launchers.pool.scheduler import Pool
from domainbed_drm.sweep.launchers.pool.worker_handle import WorkerProcess

SECONDS_TO_PROBE = 300  # CUDA's libraries may come from a slow, shared disk


def visible_gpus() -> list[str]:
    """Indices or UUIDs."""
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if listed is None:
        import torch

        return [str(index) for index in range(torch.cuda.device_count())]
    entries = filter(None, (entry.strip() for entry in listed.split(",")))
    # As CUDA does, stop at the first entry that names no device, such as -1.
    return list(takewhile(lambda entry: entry.isdigit() or entry.startswith(("GPU-", "MIG-")), entries))


def on_each_gpu(question: Callable[[], object], gpus: Sequence[str]) -> list[Answer]:
    """Calls it once for each, all at once, in workers that see only their GPU. So this process starts no CUDA."""
    cores = max(1, usable_cores() // max(1, len(gpus)))
    with ExitStack() as stack:
        workers = [stack.enter_context(closing(WorkerProcess(gpu, cores))) for gpu in gpus]
        for worker in workers:
            worker.start(question)
        return [worker.wait_for_answer(SECONDS_TO_PROBE) for worker in workers]


def probe_gpus(gpus: Sequence[str]) -> bool:
    """That a GPU is listed proves nothing, so each runs a small kernel. Returns whether all have bf16."""
    from domainbed_drm.runtime.gpu import probe_gpu

    answers = on_each_gpu(probe_gpu, gpus)
    for gpu, answer in zip(gpus, answers, strict=True):
        if answer.error:
            raise InputError(f"GPU {gpu} doesn't work: {answer.error}")
    return all(answer.value for answer in answers)


def refuse_numbered_device(device: str) -> None:
    if device.startswith("cuda:") and device != "cuda:0":
        raise InputError(f"--device {device} can't be used here, since each worker sees one GPU of its own")


class MultiGpuLauncher(PoolLauncher):
    """A pool of workers over the GPUs in CUDA_VISIBLE_DEVICES, or all of them. Each worker sees one."""

    def check(self) -> str:
        refuse_numbered_device(self.options.run.device)
        slots = self._slots()
        at_once = f"up to {len(slots)}" if self.options.packs_by_memory else len(slots)
        if self.options.run.device == "cpu":
            return f"on the CPU, as --device says, {at_once} at a time"
        self.has_bf16 = probe_gpus(list(dict.fromkeys(slots)))
        return f"on {counted(len(set(slots)), 'GPU')}, {at_once} at a time"

    def new_pool(self) -> Pool:
        options = self.options
        return Pool(self._slots(), options.retries, options.packs_by_memory, options.job_timeout)

    def _slots(self) -> list[str]:
        gpus = visible_gpus()
        if not gpus:
            listed = os.environ.get("CUDA_VISIBLE_DEVICES")
            why = "torch sees none" if listed is None else f"CUDA_VISIBLE_DEVICES is {listed!r}"
            raise InputError(f"multi_gpu found no GPU ({why}). For the CPU, use --command_launcher local")
        return self.options.slots_on(gpus)
