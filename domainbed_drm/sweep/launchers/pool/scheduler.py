"""A queue of jobs over a set of warm worker processes."""

import math
import signal
import time
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from multiprocessing.connection import wait

from domainbed_drm.core.console import say
from domainbed_drm.core.errors import log
from domainbed_drm.core.plugins.loading import live_classes
from domainbed_drm.core.processes import StopRequest, usable_cores
from domainbed_drm.sweep.launchers.base import JobEnd
from domainbed_drm.sweep.launchers.pool.gpu_sharing import Packing
from domainbed_drm.sweep.launchers.pool.messages import (
    Assignment,
    End,
    Logged,
    MemoryShare,
    Outcome,
    Pulse,
    pack_classes,
)
from domainbed_drm.sweep.launchers.pool.worker_handle import WorkerProcess
from domainbed_drm.sweep.planning.halving import Halving
from domainbed_drm.sweep.planning.jobs import Job, distinct_specs

EARLY_FAILURES = 5
SECONDS_TO_SAVE = 120
SECONDS_TO_ANSWER = 7  # a job that takes longer to notice a request to stop hangs, unless it has been as slow before


@dataclass(eq=False)
class _Ticket:
    job: Job
    failures: int = 0
    alone: bool = False


@dataclass(eq=False)
class _Slot:
    gpu: str | None
    worker: WorkerProcess | None = None
    ticket: _Ticket | None = None
    started: float = 0.0
    pulse: Pulse = Pulse(0.0, False)  # noqa: RUF009 - it is a tuple
    asked_to_stop: float | None = None  # when
    is_overdue: bool = False

    def ask_to_stop(self) -> None:
        if self.worker and self.asked_to_stop is None:
            self.asked_to_stop = time.monotonic()
            self.worker.ask_to_stop()

    def has_had_its_time(self, seconds_to_save: float) -> bool:
        """To stop, since it was asked to."""
        patience = math.inf if self.pulse.is_saving else max(SECONDS_TO_ANSWER, 3 * self.pulse.longest_pause)
        return self.asked_to_stop is not None and time.monotonic() - self.asked_to_stop > min(patience, seconds_to_save)

    def retire_worker(self) -> None:
        if self.worker:
            self.worker.close()
        self.worker = None


class Pool:
    def __init__(self, gpus: Sequence[str | None], retries: int, by_memory: bool = False, timeout: float | None = None):
        """One slot for each entry of `gpus`. With None, a worker sees what this process sees.

        With `by_memory`, a slot stays empty while the next job wouldn't fit beside those on its device.
        """
        self.packing = Packing() if by_memory else None
        self.slots = [_Slot(gpu) for gpu in gpus]
        self.retries, self.timeout = retries, timeout
        self.needs_gpu = any(gpus)  # then a job fails rather than train on the CPU
        self.seconds_to_save: float = SECONDS_TO_SAVE
        self.stop = StopRequest()
        self._queue: deque[_Ticket] = deque()
        self._elsewhere: list[_Ticket] = []  # claimed by another launcher
        self._reserved: dict[str | None, _Ticket] = {}  # devices that are being emptied for one job

    def run(self, jobs: Sequence[Job], halving: Halving | None = None) -> Iterator[JobEnd]:
        """Yields each job's end. Returns early when told to stop, or when the first jobs all fail alike.

        With `halving`, that decides which of the jobs run and how far, and a job ends once for each rung.
        """
        self._classes = pack_classes(live_classes(distinct_specs(jobs)))
        jobs = halving.first_jobs() if halving else jobs
        self._queue.extend(map(_Ticket, jobs))
        first = jobs[: max(EARLY_FAILURES, len({(job.dataset, job.algorithm) for job in jobs}))]
        early_failures: list[str] = []
        with self.stop.on_signals():
            try:
                while not self.stop and (self._queue or self._elsewhere or self._reserved or self._busy()):
                    for end in [*self._fill(), *self._listen()]:
                        if end.error and end.job in first:
                            early_failures.append(end.job.folder.failure_kind())
                        if halving and not end.error:
                            self._queue.extend(map(_Ticket, halving.jobs_after(end.job)))
                        yield end
                    if self._queue and len(early_failures) == len(first) and len(set(early_failures)) == 1:
                        log.warning("stopping, since the first %d jobs all failed in the same way", len(first))
                        self.stop.request(signal.SIGABRT)  # not SIGTERM, after which a Slurm task waits
                yield from self._wind_down()
            finally:
                for slot in self.slots:
                    slot.retire_worker()

    def _busy(self) -> list[_Slot]:
        return [slot for slot in self.slots if slot.ticket]

    def _on_same_device(self, slot: _Slot) -> list[_Slot]:
        return [other for other in self.slots if other.gpu == slot.gpu]

    def _fill(self) -> Iterator[JobEnd]:
        released = [ticket for ticket in self._elsewhere if not ticket.job.folder.is_running()]
        self._elsewhere = [ticket for ticket in self._elsewhere if ticket not in released]
        self._queue.extendleft(released)
        for slot in self.slots:
            sharing = [other.ticket for other in self._on_same_device(slot) if other.ticket]
            if slot.ticket or any(ticket.alone for ticket in sharing):
                continue
            if slot.gpu in self._reserved:
                if not sharing:
                    for other in self._on_same_device(slot):
                        other.retire_worker()  # even an idle one holds memory
                    self._start(slot, self._reserved.pop(slot.gpu))
                continue
            while self._queue and not slot.ticket and slot.gpu not in self._reserved:
                ticket = self._queue.popleft()
                if ticket.job.folder.is_done():
                    yield JobEnd(ticket.job)
                elif ticket.job.folder.is_running():
                    self._elsewhere.append(ticket)
                elif ticket.alone:
                    self._reserved[slot.gpu] = ticket
                elif self.packing and not self.packing.fits(ticket.job, [other.job for other in sharing]):
                    self._queue.appendleft(ticket)
                    break
                else:
                    self._start(slot, ticket)

    def _start(self, slot: _Slot, ticket: _Ticket) -> None:
        at_once = len(self.slots)
        if self.packing:
            at_once = min(at_once, len({other.gpu for other in self.slots}) * self.packing.how_many_like(ticket.job))
        cores = max(1, usable_cores() // at_once)
        if not (slot.worker and slot.worker.is_alive):
            slot.retire_worker()
            slot.worker = WorkerProcess(slot.gpu, cores)
        slot.ticket, slot.started, slot.pulse = ticket, time.monotonic(), _Slot.pulse
        slot.asked_to_stop, slot.is_overdue = None, False
        slot.worker.start(Assignment(ticket.job.spec, cores, self._classes, self.needs_gpu))

    def _listen(self) -> Iterator[JobEnd]:
        workers = {slot: slot.worker for slot in self._busy() if slot.worker}
        if workers or self._elsewhere:
            wait([worker.connection for worker in workers.values()], timeout=0.2)
        for slot, worker in workers.items():
            for message in worker.messages():
                if isinstance(message, Logged):
                    log.log(message.level, "%s", message.text)
                elif isinstance(message, MemoryShare) and self.packing and slot.ticket:
                    self.packing.measured(slot.ticket.job, message.share)
                elif isinstance(message, Pulse):
                    slot.pulse = message
                elif isinstance(message, Outcome):
                    yield from self._settle(slot, message)
                    break
        yield from self._enforce_limits()

    def _enforce_limits(self) -> Iterator[JobEnd]:
        for slot in self._busy():
            if self.timeout and time.monotonic() - slot.started > self.timeout and slot.asked_to_stop is None:
                slot.is_overdue = True
                slot.ask_to_stop()
            if slot.ticket and slot.has_had_its_time(self.seconds_to_save):
                log.warning("%s didn't stop, and was killed. It loses the steps since it last saved", slot.ticket.job)
                yield from self._settle(slot, Outcome(End.STOPPED, poisoned=True))

    def _settle(self, slot: _Slot, outcome: Outcome) -> Iterator[JobEnd]:
        ticket, slot.ticket = slot.ticket, None
        assert ticket
        if outcome.poisoned or slot.is_overdue:  # the request to stop may still be on its way to the worker
            slot.retire_worker()
        if slot.is_overdue and (outcome.end is End.STOPPED or outcome.died):
            outcome = Outcome(End.FAILED, f"it ran for longer than --job_timeout, {self.timeout:g} s")
        if outcome.end in (End.DONE, End.PAUSED) or ticket.job.folder.is_done():
            yield JobEnd(ticket.job)
        elif outcome.end is End.BUSY:
            self._elsewhere.append(ticket)
        elif outcome.end is End.STOPPED or (self.stop and outcome.died):
            self._queue.appendleft(ticket)
        elif outcome.out_of_memory and not ticket.alone and len(self._on_same_device(slot)) > 1:
            log.warning("%s ran out of GPU memory while sharing, and will be tried alone", ticket.job)
            ticket.alone = True
            self._queue.appendleft(ticket)
        else:
            ticket.failures += 1
            ticket.job.folder.write_failure(outcome.cause, outcome.details, outcome.kind)
            if ticket.failures > self.retries:
                yield JobEnd(ticket.job, outcome.cause)
            else:
                log.warning("%s failed, and will be tried again: %s", ticket.job, outcome.cause)
                self._queue.appendleft(ticket)

    def _wind_down(self) -> Iterator[JobEnd]:
        if self._busy():
            say("Saving the running jobs. Ctrl-C again stops them at once.")
        for slot in self._busy():
            slot.ask_to_stop()
        while self._busy() and signal.SIGINT not in self.stop.signals[1:]:
            yield from self._listen()
