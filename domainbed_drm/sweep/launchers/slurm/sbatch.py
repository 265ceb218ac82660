"""What we ask of sbatch: our options, the user's, and the environment that could override them."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from domainbed_drm.core.errors import InputError
from domainbed_drm.sweep.launchers.slurm.options import SlurmOptions

# Following and requeueing the tasks depends on these.
_OUR_OPTIONS = {"array", "error", "job-name", "no-requeue", "nodes", "ntasks", "output", "signal", "time", "wait"}
_GPU_OPTIONS = ("gpus", "gpus-per-node", "gpus-per-socket", "gpus-per-task")
# Where sbatch's variable isn't SBATCH_ and the option's name.
_VARIABLES = {"array": ["ARRAY_INX"], "time": ["TIMELIMIT"]}
_VARIABLES |= {name: ["MEM_PER_NODE", "MEM_PER_CPU", "MEM_PER_GPU"] for name in ("mem", "mem-per-cpu", "mem-per-gpu")}
_OF_AN_ALLOCATION = ("SLURM_", "SLURMD_", "SRUN_", "SUBMITIT_", "PMI_", "PMIX_", "CUDA_VISIBLE_DEVICES")
_TO_REACH_SLURM = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT")


def further_options(options: SlurmOptions) -> dict[str, Any]:
    """Those of --slurm_option, with the request for GPUs among them."""
    further: dict[str, Any] = {}
    for option in options.slurm_option:
        name, has_value, value = option.removeprefix("--").partition("=")
        name = name.replace("_", "-")
        if name in _OUR_OPTIONS:
            hint = "; use --slurm_time" * (name == "time")
            raise InputError(f"--slurm_option can't set sbatch's --{name}, which the launcher sets{hint}")
        further[name] = value if has_value else True
    # sbatch keeps only one --gres, so the GPUs join the user's.
    resources = list(filter(None, str(further.get("gres", os.environ.get("SBATCH_GRES", ""))).split(",")))
    gpus = [resource for resource in resources if re.match(r"(gres[/:])?gpu(:|$)", resource)]
    is_asked_for = any(name in further for name in _GPU_OPTIONS)
    if gpus and "gres" in further:
        return further
    resources = [resource for resource in resources if resource not in gpus]
    if options.slurm_gpus and not is_asked_for:
        kind = re.sub(r":\d+$", "", gpus[0]) if gpus else "gpu"  # the environment may give the type, but not the number
        resources.append(f"{kind}:{options.slurm_gpus}")
    return further | ({"gres": ",".join(resources)} if resources else {})


def parameters(options: SlurmOptions, name: str, size: int, earlier: Sequence[str]) -> dict[str, Any]:
    """submitit's, for an array of `size` tasks that follows the `earlier` ones."""
    further = further_options(options)
    if options.slurm_max_parallel and earlier:
        # Slurm's limit is for one array, so for it to bind the sweep, arrays run one after another.
        conditions = [f"afterany:{':'.join(earlier)}", further.get("dependency")]
        further["dependency"] = ",".join(filter(None, conditions))
    given = {
        "name": name,
        "timeout_min": options.slurm_time,
        "slurm_signal_delay_s": options.warning_seconds,
        "slurm_partition": options.slurm_partition,
        "slurm_account": options.slurm_account,
        "slurm_cpus_per_task": options.slurm_cpus,
        # Since Slurm 22.05, srun doesn't always inherit it.
        "slurm_srun_args": [f"--cpus-per-task={options.slurm_cpus}"] if options.slurm_cpus else None,
        "slurm_mem": options.slurm_mem,
        "slurm_array_parallelism": options.slurm_max_parallel or size,
        "slurm_stderr_to_stdout": True,
        "slurm_additional_parameters": {"requeue": True, "ntasks": 1} | further,
    }
    return {key: value for key, value in given.items() if value is not None} | {"slurm_wckey": None}


@contextmanager
def submitting_environment(submitted: Mapping[str, Any]) -> Iterator[None]:
    """Tasks inherit an allocation's variables, and SBATCH_* override the script. submitit takes no environment."""
    names = {key.removeprefix("slurm_") for key, value in submitted.items() if value is not None}
    names |= {*_OUR_OPTIONS, *_GPU_OPTIONS, "gres", "open-mode", *submitted["slurm_additional_parameters"]}
    dropped = {_variable_of(other) for name in names for other in _VARIABLES.get(name, [name])}
    if "SLURM_JOB_ID" in os.environ:
        dropped |= {name for name in os.environ if name.startswith(_OF_AN_ALLOCATION) and name not in _TO_REACH_SLURM}
    aside = {name: os.environ.pop(name) for name in dropped if name in os.environ}
    try:
        yield
    finally:
        os.environ.update(aside)


def _variable_of(option: str) -> str:
    return "SBATCH_" + option.upper().replace("-", "_")
