"""Find out in a minute whether a sweep will work on this machine. The output is fit for a bug report."""

import glob
import os
import platform
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from domainbed_drm import __version__
from domainbed_drm.cli.check.command import print_verdicts
from domainbed_drm.cli.parsing import Parser
from domainbed_drm.core.processes import usable_cores
from domainbed_drm.core.spec.options import PATH
from domainbed_drm.core.spec.run_spec import cache_path
from domainbed_drm.sweep.launchers.multi_gpu import on_each_gpu, visible_gpus


def check_machine(argv: Sequence[str]) -> int:
    parser = Parser("python -m domainbed_drm check machine", __doc__)
    parser.add_argument(
        "--output_dir", type=PATH, default=".", metavar="DIR", help="where sweeps will go (default: here)"
    )
    parser.add_run_options("cache_dir")
    options = parser.read(argv)

    import torch

    from domainbed_drm.testing.machine import check_device, check_folders

    build = f"CUDA {torch.version.cuda}" if torch.version.cuda else "no CUDA"
    print(f"domainbed_drm {__version__}, torch {torch.__version__} ({build}), Python {platform.python_version()}")
    print(f"{platform.platform()}, {usable_cores()} usable cores")
    failed = print_verdicts("Folders", check_folders(Path(options.output_dir), cache_path(options.cache_dir)))
    gpus = visible_gpus()
    if not gpus and "CUDA_VISIBLE_DEVICES" not in os.environ and glob.glob("/dev/nvidia[0-9]*"):
        gpus = ["0"]  # there is a card that torch doesn't see, and the check says why
    if not gpus:
        failed |= print_verdicts("CPU (no GPU is visible)", check_device("cpu"))
    for gpu, answer in zip(gpus, on_each_gpu(partial(check_device, "cuda"), gpus), strict=True):
        findings = [("starts", answer.error)] if answer.error else answer.value
        failed |= print_verdicts(f"GPU {gpu}", findings)
    print("A sweep would not work here." if failed else "A sweep should work here.")
    return int(failed)
