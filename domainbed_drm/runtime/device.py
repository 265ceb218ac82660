"""Where a run computes, and torch's process-wide settings for it."""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch

from domainbed_drm.core.errors import InputError, describe

_CONTEXT_BYTES = 2**30  # allowed for a process's CUDA context and libraries, which torch doesn't count


def choose_device(name: str) -> torch.device:
    if name == "auto":
        return torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
    if name == "cpu":
        return torch.device("cpu")
    refuse_mps(name)
    match = re.fullmatch(r"cuda(?::(\d+))?", name)
    if not match:
        raise InputError(f"--device must be auto, cpu, cuda or cuda:N, not {name!r}")
    index, count = int(match[1] or 0), torch.cuda.device_count()
    if index >= count:
        raise InputError(f"--device {name}: torch sees {count or 'no'} CUDA device{'s' * (count != 1)}")
    return torch.device("cuda", index)


def cpu_has_bf16() -> bool:
    """Without instructions of its own for it, a CPU is slower in bfloat16 than in float32."""
    capabilities = torch.cpu.get_capabilities()
    return any(capabilities.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))


def refuse_mps(device: str | torch.device) -> None:
    if str(device).startswith("mps"):
        raise InputError("Apple's GPU (mps) has no float64, in which losses and entropies are summed; use the CPU")


@contextmanager
def torch_settings(device: torch.device) -> Iterator[None]:
    """DomainBed's settings. Whatever a job changes of these, the next job in this process finds as they were."""
    cudnn = torch.backends.cudnn
    threads, dtype, gradients = torch.get_num_threads(), torch.get_default_dtype(), torch.is_grad_enabled()
    strict = torch.are_deterministic_algorithms_enabled()
    cudnn_flags = cudnn.deterministic, cudnn.benchmark
    cudnn.deterministic, cudnn.benchmark = True, False
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.cuda.reset_peak_memory_stats(device)
    try:
        with _float32_settings_kept():
            yield
    finally:
        torch.set_num_threads(threads)
        torch.set_default_dtype(dtype)
        torch.set_grad_enabled(gradients)
        cudnn.deterministic, cudnn.benchmark = cudnn_flags
        if torch.are_deterministic_algorithms_enabled() != strict:
            torch.use_deterministic_algorithms(strict)


@contextmanager
def _float32_settings_kept() -> Iterator[None]:
    """torch has an old and a new interface for TF32, and refuses to read the old once they disagree."""
    backends: Any = torch.backends
    holders = [backends, backends.cuda.matmul, backends.cudnn, backends.cudnn.conv, backends.cudnn.rnn]
    holders += [backends.mkldnn, backends.mkldnn.matmul, backends.mkldnn.conv, backends.mkldnn.rnn]
    with ExitStack() as restoring:  # last in, first out: the old interface, and then the new from the top down
        for holder in reversed(holders):
            restoring.callback(setattr, holder, "fp32_precision", holder.fp32_precision)
        with suppress(RuntimeError):
            restoring.callback(setattr, backends.cudnn, "allow_tf32", backends.cudnn.allow_tf32)
        with suppress(RuntimeError):
            restoring.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        yield


def peak_memory_gb(device: torch.device) -> float:
    return torch.cuda.max_memory_allocated(device) / 2**30 if device.type == "cuda" else 0.0


def memory_share(device: torch.device) -> float:
    """The share of the GPU's memory that this job has needed at most."""
    if device.type != "cuda":
        return 0.0
    needed = torch.cuda.max_memory_reserved(device) + _CONTEXT_BYTES
    return needed / torch.cuda.get_device_properties(device).total_memory


def wait_for(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


# cuBLAS and cuDNN raise plain RuntimeErrors, which only their text tells apart.
def is_out_of_gpu_memory(error: BaseException) -> bool:
    return bool(re.search(r"(CUDA|HIP).*out of memory|_ALLOC(ATION)?_FAILED|^OutOfMemoryError", describe(error)))


def is_machine_fault(error: BaseException) -> bool:
    """After such an error, the process's device or heap can't be trusted."""
    pattern = r"CUDA|HIP|CUBLAS|(?i:cudnn)|MemoryError|AcceleratorError|can't allocate memory"
    return bool(re.search(pattern, describe(error)))
