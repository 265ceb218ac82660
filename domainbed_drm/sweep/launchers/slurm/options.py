"""The Slurm launcher's options."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from domainbed_drm.core.spec.options import SWITCH, Several, Value, matching, option, whole
from domainbed_drm.sweep.launchers.pool.launcher import PoolOptions


def _minutes(text: str) -> int:
    """A time limit in any of sbatch's forms, rounded up as sbatch does."""
    match = re.fullmatch(r"(?:(\d+)-)?(\d+)(?::(\d+))?(?::(\d+))?", text)
    if not match:
        raise ValueError(text)
    days, first, second, third = (int(number or 0) for number in match.groups())
    if match[1] or match[4]:
        return (days * 24 + first) * 60 + second + -(-third // 60)
    return first + -(-second // 60)


_WORD = matching(r"\S+", "one word", "NAME")
# Slurm may send its warning a minute early, so a shorter limit could leave no time to work.
_TIME = Value(_minutes, "minutes, H:MM:SS or D-HH:MM, and at least 3 minutes", lambda minutes: minutes >= 3, "TIME")
_SIZE = matching(r"(?i)\d+([KMGT]B?)?", "a size such as 32G", "SIZE")
_SBATCH_OPTION = matching(r"(--)?[a-z][\w-]*(=.*)?", "NAME or NAME=VALUE, on one line", "NAME[=VALUE]")


@dataclass(frozen=True, kw_only=True)
class SlurmOptions(PoolOptions):
    wait: bool = option(False, SWITCH, "slurm: follow the jobs to their end")
    slurm_partition: str | None = option(None, _WORD, "the partition to queue in")
    slurm_account: str | None = option(None, _WORD, "the account to charge")
    slurm_time: int = option(240, _TIME, "a task's limit, at which it saves and requeues")
    slurm_gpus: int = option(1, whole(0, 64), "for each task")
    slurm_cpus: int | None = option(None, whole(1, 1024), "for each task")
    slurm_mem: str | None = option(None, _SIZE, "for each task, such as 32G")
    slurm_max_parallel: int | None = option(None, whole(1), "tasks of this sweep at once; by default no limit")
    slurm_runs_per_task: int = option(1, whole(1), "short runs that share one task")
    slurm_option: Sequence[str] = option((), Several(_SBATCH_OPTION), "any further sbatch option")

    @property
    def warning_seconds(self) -> int:
        """How long before its time limit a task is told to save."""
        return min(90, 20 * self.slurm_time)
