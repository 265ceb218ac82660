"""Whether a GPU really computes."""

import re
import warnings

import torch

from domainbed_drm.core.errors import InputError, describe
from domainbed_drm.runtime.device import is_out_of_gpu_memory

_BUILDS = "see https://pytorch.org/get-started/locally"


def require_gpu(index: int = 0) -> None:
    with warnings.catch_warnings(record=True) as said:  # torch gives its reason, such as an old driver, as a warning
        warnings.simplefilter("always")
        is_available = torch.cuda.is_available()
    if not is_available and not (torch.version.cuda or torch.version.hip):
        raise InputError(f"this torch ({torch.__version__}) is built for CPUs only. Install one for CUDA; {_BUILDS}")
    if not is_available:
        reason = describe(said[0].message) if said and isinstance(said[0].message, Warning) else "it finds none"
        raise InputError(
            f"torch can't use a GPU ({reason}). It is built for CUDA {torch.version.cuda}; if nvidia-smi shows an "
            f"earlier version, install a build for that one; {_BUILDS}"
        )
    try:
        torch.ones(2, device=f"cuda:{index}").sum().item()
    except RuntimeError as error:
        if is_out_of_gpu_memory(error):
            raise
        raise InputError(f"the GPU can't run a kernel ({describe(error)}){_advice_on_build(index)}") from error


def probe_gpu() -> bool:
    """Raise InputError unless the GPU computes. Returns whether it has bf16."""
    require_gpu()
    return torch.cuda.is_bf16_supported(including_emulation=False)


def _advice_on_build(index: int) -> str:
    major, minor = torch.cuda.get_device_capability(index)
    built_for = [int(number) for name in torch.cuda.get_arch_list() for number in re.findall(r"^sm_(\d+)", name)]
    if not built_for or min(built_for) <= 10 * major + minor <= max(built_for):
        return ""
    other = "an earlier CUDA, such as 12.6" if 10 * major + minor < min(built_for) else "a later CUDA"
    return (
        f". It is an sm_{major}{minor}, and this torch is built for sm_{min(built_for)} to sm_{max(built_for)}. "
        f"Install a build for {other}; {_BUILDS}"
    )
