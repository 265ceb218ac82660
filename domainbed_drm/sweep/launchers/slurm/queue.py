"""Which of a sweep's jobs Slurm holds. Uses squeue alone, since many clusters have no working sacct.

Each array gets a random job name, and its list of jobs is written under that name before it is submitted. So no
submission is forgotten, and a reused job number is never taken for ours.
"""

import os
import secrets
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Self

from domainbed_drm.core.store.files import read_json, write_json
from domainbed_drm.core.store.records import FORMAT_VERSION, SWEEP_FILES, check_version
from domainbed_drm.sweep.launchers.base import QueueUnavailable

_ENDED = {
    *("BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL"),
    *("OUT_OF_MEMORY", "PREEMPTED", "REVOKED", "TIMEOUT"),
}


class SlurmUnavailable(QueueUnavailable):
    pass


class LiveTask(NamedTuple):
    array: str  # Slurm's number for the whole array
    job_ids: list[str]
    submitted: float


def slurm_command(*words: str) -> str:
    # These variables would act as further filters.
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("SQUEUE_", "SCANCEL_"))}
    try:
        ended = subprocess.run(words, capture_output=True, text=True, timeout=120, env=environment, check=False)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise SlurmUnavailable(f"can't run Slurm's {words[0]}: {error}") from error
    if ended.returncode:
        reason = (ended.stderr or ended.stdout).strip().rpartition("\n")[2]
        raise SlurmUnavailable(f"Slurm's {words[0]} failed: {reason}")
    return ended.stdout


class SlurmQueue:
    def __init__(self, folder: Path):
        self.folder = folder

    @classmethod
    def of(cls, output_dir: Path) -> Self:
        return cls(output_dir / SWEEP_FILES / "slurm")

    def held_since(self) -> dict[str, float]:
        return {job_id: task.submitted for task in self.live_tasks() for job_id in task.job_ids}

    def new_array(self, tasks: Sequence[Sequence[str]]) -> str:
        """Note the job ids of each task, and return the name to submit the array under."""
        name = f"drm-{secrets.token_hex(6)}"
        self.folder.mkdir(parents=True, exist_ok=True)
        write_json(self.folder / f"{name}.json", {"format_version": FORMAT_VERSION, "tasks": tasks})
        return name

    def forget_refused(self, name: str) -> None:
        """The array's note, and the files that submitit hasn't renamed after a job. The caller holds the lock."""
        (self.folder / f"{name}.json").unlink()
        for file in (*self.folder.glob("*.pkl"), *self.folder.glob(".submission_file_*.sh")):
            if not file.is_symlink() and ("_" not in file.name or file.suffix == ".sh"):
                file.unlink()

    def live_tasks(self) -> list[LiveTask]:
        files = {file.stem: file for file in self.folder.glob("drm-*.json")}
        if not files:
            return []
        listing = slurm_command("squeue", "-h", "-r", "-a", "-t", "all", "-o", "%j %F %K %T", "-n", ",".join(files))
        arrays: dict[str, tuple[list[list[str]], float]] = {}
        live = []
        for name, array, index, state in (line.split() for line in listing.splitlines() if len(line.split()) == 4):
            if name not in files or state in _ENDED:
                continue
            if name not in arrays:
                stored = read_json(files[name]) or {"tasks": []}
                check_version(stored, files[name])
                arrays[name] = stored["tasks"], files[name].stat().st_mtime
            tasks, submitted = arrays[name]
            position = int(index) if index.isdigit() else 0  # submitit sends a lone task as a plain job
            live.append(LiveTask(array, tasks[position] if position < len(tasks) else [], submitted))
        return live
