"""A sweep's folder, and the state of its jobs. Nothing in it depends on where the folder is."""

import os
import secrets
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from enum import StrEnum
from pathlib import Path
from typing import Any, NamedTuple

from domainbed_drm.core.errors import InputError, log
from domainbed_drm.core.run_folder import RunFolder
from domainbed_drm.core.store.files import digest_of, read_json, write_json
from domainbed_drm.core.store.locks import Busy, claim, is_claimed
from domainbed_drm.core.store.records import DONE, FORMAT_VERSION, SWEEP_FILES, check_version
from domainbed_drm.sweep.launchers.base import QueueUnavailable, launcher_classes
from domainbed_drm.sweep.planning.jobs import Job


class State(StrEnum):
    DONE = "done"
    STOPPED = "stopped"  # by halving
    RUNNING = "running"
    QUEUED = "queued"
    FAILED = "failed"
    INTERRUPTED = "interrupted"
    NOT_LAUNCHED = "not_launched"


class PlannedJob(NamedTuple):
    id: str
    dataset: str
    algorithm: str
    test_envs: list[int]
    hparams_seed: int
    trial_seed: int
    steps: int


class SweepFolder:
    def __init__(self, path: str | Path):
        self.path = Path(path)
        self.own = self.path / SWEEP_FILES

    @classmethod
    def existing(cls, path: str) -> "SweepFolder":
        if not os.path.isdir(path):
            raise InputError(f"the sweep folder {path} doesn't exist")
        return cls(path)

    def run(self, job_id: str) -> RunFolder:
        return RunFolder(self.path / job_id)

    @contextmanager
    def announce(self, jobs: Sequence[Job]) -> Iterator[None]:
        """Record these jobs as the sweep's, and as queued for as long as this process is inside the block."""
        rows = [
            PlannedJob(
                j.id, j.dataset, j.algorithm, list(j.test_envs), j.hparams_seed, j.trial_seed, j.shared.steps or 1
            )
            for j in jobs
        ]
        datasets = {name: shared.info.digest for name, shared in {j.dataset: j.shared for j in jobs}.items()}
        name = digest_of(sorted(job.id for job in jobs))
        self.own.mkdir(exist_ok=True)
        write_json(
            self.own / f"plan.{name}.json", {"format_version": FORMAT_VERSION, "datasets": datasets, "jobs": rows}
        )
        lock = self.own / f"launcher.{name}.{secrets.token_hex(4)}.lock"
        try:
            with claim(lock):
                yield
        finally:
            lock.unlink(missing_ok=True)

    def planned_jobs(self) -> dict[str, PlannedJob]:
        """The jobs of every launch so far."""
        return {row[0]: PlannedJob(*row) for plan in self._plans("*") for row in plan["jobs"]}

    def dataset_digests(self) -> dict[str, str]:
        return {name: digest for plan in self._plans("*") for name, digest in plan["datasets"].items()}

    def states(self, job_ids: Iterable[str]) -> dict[str, State]:
        queued = self._queued_since()
        present = set(os.listdir(self.path)) if self.path.is_dir() else set()

        def state(job_id: str) -> State:
            if job_id not in present:
                return State.QUEUED if job_id in queued else State.NOT_LAUNCHED
            if os.path.exists(f"{self.path}/{job_id}/{DONE}"):
                return State.DONE
            run = self.run(job_id)
            if run.is_running():
                return State.RUNNING
            if run.is_done():  # it ended between the two looks
                return State.DONE
            if run.is_stopped():
                return State.STOPPED
            if run.failed_since(queued.get(job_id, 0)):
                return State.FAILED
            return State.QUEUED if job_id in queued else State.INTERRUPTED

        return {job_id: state(job_id) for job_id in job_ids}

    def unfinished_runs(self, job_ids: Iterable[str]) -> dict[str, State]:
        """The failed and interrupted ones."""
        states = self.states(filter(self._holds_run, job_ids))
        return {job_id: state for job_id, state in states.items() if state in (State.FAILED, State.INTERRUPTED)}

    def delete_unfinished(self, job_id: str) -> bool:
        run = self.run(job_id)
        discarded = self.path / f".deleted.{secrets.token_hex(8)}"
        try:
            with run.claim(wait=0.2):  # it may have been taken up while the question was open
                if run.is_done():
                    return False
                run.path.rename(discarded)
        except Busy:
            return False
        shutil.rmtree(discarded)
        return True

    def _holds_run(self, job_id: str) -> bool:
        """Whether the id names a real folder directly inside this one."""
        return job_id.isalnum() and (self.path / job_id).is_dir() and not (self.path / job_id).is_symlink()

    def _queued_since(self) -> dict[str, float]:
        """The jobs that a live launcher or a queue will get to, and when they were given to it."""
        queued: dict[str, float] = {}
        for launcher in launcher_classes():
            try:
                queued |= launcher.queued(self.path)
            except QueueUnavailable as error:
                log.warning("%s; jobs that wait in its queue can't be told from others", error)
        for lock in self.own.glob("launcher.*.lock"):
            try:
                since = lock.stat().st_mtime
            except FileNotFoundError:
                continue
            if is_claimed(lock):
                queued |= {row[0]: since for plan in self._plans(lock.name.split(".")[1]) for row in plan["jobs"]}
        return queued

    def _plans(self, name: str) -> Iterator[dict[str, Any]]:
        for file in sorted(self.own.glob(f"plan.{name}.json")):
            if (plan := read_json(file)) is None:
                log.warning("%s is damaged; the same launch will write it again", file)
            else:
                check_version(plan, file)
                yield plan
