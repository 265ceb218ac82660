"""The pool over this machine's GPUs."""

import os
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import takewhile

from domainbed_drm.core.errors import InputError, counted
from domainbed_drm.core.processes import exit_reason
from domainbed_drm.sweep.launchers.pool import Pool
from domainbed_drm.sweep.launchers.pooled import PoolLauncher

SECONDS_TO_PROBE = 300  # torch may be imported from a slow, shared disk


def visible_gpus() -> list[str]:
    """Indices or UUIDs."""
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if listed is None:
        import torch

        return [str(index) for index in range(torch.cuda.device_count())]
    entries = filter(None, (entry.strip() for entry in listed.split(",")))
    # As CUDA does, stop at the first entry that names no device, such as -1.
    return list(takewhile(lambda entry: entry.isdigit() or entry.startswith(("GPU-", "MIG-")), entries))


def on_each_gpu(module: str, gpus: Sequence[str]) -> list[subprocess.CompletedProcess[str]]:
    """Runs the module once for each, all at once, in processes that see only their GPU. So this one starts no CUDA."""

    def run(gpu: str) -> subprocess.CompletedProcess[str]:
        environment = os.environ | {"CUDA_VISIBLE_DEVICES": gpu, "PYTHONPATH": os.pathsep.join(sys.path)}
        command = [sys.executable, "-m", module]
        try:
            return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=SECONDS_TO_PROBE)
        except subprocess.TimeoutExpired:
            return subprocess.CompletedProcess(command, 1, "", f"it gave no answer in {SECONDS_TO_PROBE} s")

    with ThreadPoolExecutor(len(gpus) or 1) as threads:
        return list(threads.map(run, gpus))


def last_words(ended: subprocess.CompletedProcess[str]) -> str:
    return ended.stderr.strip().rpartition("\n")[2] or f"its process {exit_reason(ended.returncode)}"


def refuse_unusable(gpus: Sequence[str]) -> None:
    """That a GPU is listed proves nothing, so each runs a small kernel."""
    for gpu, ended in zip(gpus, on_each_gpu("domainbed_drm.runtime.gpu", gpus), strict=True):
        if ended.returncode:
            raise InputError(f"GPU {gpu} doesn't work: {last_words(ended)}")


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
        refuse_unusable(list(dict.fromkeys(slots)))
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
