"""`launch --halving`: which jobs are due, and how far. It follows from the records alone, so it survives any kill."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

from domainbed_drm.core.best_step import source_validation
from domainbed_drm.core.registry import ALGORITHMS
from domainbed_drm.core.store.records import read_records
from domainbed_drm.core.variants import variants_of
from domainbed_drm.sweep.planning.jobs import Job
from domainbed_drm.sweep.planning.rungs import Contenders, halved, rung_steps

Curves = dict[int, dict[str, float]]  # source validation, by step and variant


def cell_of(job: Job) -> object:
    """What the jobs have in common among whose draws a table selects."""
    return job.dataset, job.algorithm, repr(job.shared.hparams), job.test_envs, job.trial_seed


def cells_of(jobs: Iterable[Job]) -> list[list[Job]]:
    cells = defaultdict(list)
    for job in jobs:
        cells[cell_of(job)].append(job)
    return list(cells.values())


class Halving:
    """A cell goes on to its next rung once all its jobs have reached this one. So a failed job holds up its cell."""

    def __init__(self, jobs: Sequence[Job]):
        """`jobs` has whole cells, with their finished jobs too."""
        self.jobs = jobs
        self._cells = {cell_of(cell[0]): cell for cell in cells_of(jobs)}
        self._under_way: dict[object, set[str]] = defaultdict(set)
        self._handed_out: set[tuple[str, int | None]] = set()
        self._newly_stopped = 0

    def first_jobs(self) -> list[Job]:
        due = {job.id: job for key in self._cells for job in self._advance(key)}
        return [due[job.id] for job in self.jobs if job.id in due]

    def jobs_after(self, ended: Job) -> list[Job]:
        """Those that are due, now that this one has reached its rung or its end."""
        under_way = self._under_way[cell_of(ended)]
        under_way.discard(ended.id)
        return [] if under_way else self._advance(cell_of(ended))

    def take_stopped_count(self) -> int:
        """Of the draws that were stopped since the last call."""
        count, self._newly_stopped = self._newly_stopped, 0
        return count

    def _advance(self, key: object) -> list[Job]:
        # A job that a launcher reported as ended, without doing it, isn't handed out for ever.
        due = [job for job in self._due(self._cells[key]) if (job.id, job.shared.pause_at) not in self._handed_out]
        self._handed_out.update((job.id, job.shared.pause_at) for job in due)
        self._under_way[key].update(job.id for job in due)
        for job in due:
            job.folder.revive()  # with more draws than before, a stopped one may be needed again
        return due

    def _due(self, cell: Sequence[Job]) -> list[Job]:
        shared, running = cell[0].shared, list(cell)
        can_pause = len(cell) > 1 and getattr(ALGORITHMS[shared.algorithm], "RESUMABLE", True)
        curves = {job.id: _curves_of(job) for job in cell} if can_pause else {}
        contenders: Contenders = {}
        for rung in rung_steps(shared.steps, shared.checkpoint_freq) if can_pause else ():
            if len(running) == 1:
                break
            if behind := [job for job in running if rung not in curves[job.id]]:
                pausing = replace(shared, pause_at=rung)
                return [replace(job, shared=pausing) for job in behind]
            best = {job.hparams_seed: _best_until(curves[job.id], rung) for job in running}
            contenders = halved(contenders, best, {job.hparams_seed for job in running if _is_unproven(job, rung)})
            needed = set().union(*contenders.values())
            for job in running:
                if job.hparams_seed not in needed and not job.folder.has_ended():
                    job.folder.mark_stopped()
                    self._newly_stopped += 1
            running = [job for job in running if job.hparams_seed in needed]
        return [job for job in running if not job.folder.is_done()]


def _curves_of(job: Job) -> Curves:
    """Of the algorithm's own prediction, and of the variants that the default table shows. No test score is read."""
    curves: Curves = {}
    sources = job.spec.sources
    for record in read_records(job.folder.results) if job.folder.results.exists() else ():
        shown = {variant.name for variant in variants_of(record, len(sources)) if variant.shown}
        scores = {"": record} | {name: own for name, own in record["variants"].items() if name in shown}
        curves[record["step"]] = {name: source_validation(own, sources) for name, own in scores.items()}
    return curves


def _best_until(curves: Curves, rung: int) -> dict[str, float]:
    best: dict[str, float] = {}
    for step, scores in curves.items():
        for variant, validation in scores.items() if step <= rung else ():
            best[variant] = max(validation, best.get(variant, validation))
    return best


def _is_unproven(job: Job, rung: int) -> bool:
    """Until its penalty is raised, a draw of IRM is little more than one of ERM."""
    begins_at = getattr(ALGORITHMS[job.algorithm], "begins_at", None)
    if begins_at is None:
        return False
    return rung <= begins_at(job.shared.space().for_run(job.hparams_seed, job.trial_seed)) < job.shared.steps
