"""One launch of a sweep: everything is checked and announced first, and then the unfinished jobs run."""

import shlex
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

from domainbed_drm.core.console import progress_bar, say
from domainbed_drm.core.errors import InputError, Unfinished, abridged, counted, log
from domainbed_drm.core.plugins.loading import live_classes
from domainbed_drm.core.plugins.other_code import make_way, refuse_other_code
from domainbed_drm.core.registry import ALGORITHMS
from domainbed_drm.core.spec.identity import describe_setting
from domainbed_drm.core.store.files import check_writable, make_folder
from domainbed_drm.core.store.locks import check_locking
from domainbed_drm.sweep.launchers.base import JobEnd, launcher_class
from domainbed_drm.sweep.planning.halving import Halving, cell_of
from domainbed_drm.sweep.planning.jobs import Job, distinct_specs, make_jobs
from domainbed_drm.sweep.planning.rungs import rung_steps
from domainbed_drm.sweep.planning.sweep_options import SweepOptions
from domainbed_drm.sweep.preflight import (
    Preflight,
    refuse_other_copies,
    refuse_renamed_data,
    runs_of_other_code,
    warn_of_finished_runs,
)
from domainbed_drm.sweep.state.status import states_text
from domainbed_drm.sweep.state.sweep_folder import State, SweepFolder
from domainbed_drm.sweep.state.time_left import saying_time_left


class JobCounts(NamedTuple):
    done: int
    failed: int
    left: int
    first_error: str = ""

    def raise_if_unfinished(self) -> None:
        if self.failed or self.left:
            counts = f"{self.done:,} done, {self.failed:,} failed, {self.left:,} left"
            cause = f" The first failure: {self.first_error}" if self.first_error else ""
            raise Unfinished(f"{counts}. Run the same command again to go on from here.{cause}")


class Launch:
    """Making it changes nothing on disk. In a dry run, what would stop the launch is only a warning."""

    def __init__(self, options: SweepOptions):
        self.other_code = options.run.other_code
        self.options = options = replace(options, run=replace(options.run, other_code=None))  # no job may delete
        self.launcher = launcher_class(options.command_launcher)(options)
        if not options.dry_run:
            self.launcher.warm_up()
        self.sweep = SweepFolder(options.output_dir)
        with self._checking():
            check_writable(self.sweep.path)
        self.jobs = self._make_jobs()
        self.states = self.sweep.states(job.id for job in self.jobs)
        self.outdated = list(runs_of_other_code(self.sweep, self.jobs))
        if not self.other_code:
            with self._checking():
                refuse_other_code({folder: changes for folder, _, changes in self.outdated}, self.sweep.path)
        self.states |= {f.path.name: State.NOT_LAUNCHED for f, _, _ in self.outdated if f.path.name in self.states}
        done = [job for job in self.jobs if self.states[job.id] == State.DONE]
        self.cut = [job for job in done if not job.folder.has_all_records(job.shared.record_steps)]
        if self.cut:
            listed = abridged([job.output_dir for job in self.cut], 3)
            log.warning("records are missing from %s, which will run again: %s", counted(len(self.cut), "job"), listed)
        self.states |= {job.id: State.INTERRUPTED for job in self.cut}
        self.finished = [job for job in self.jobs if self.states[job.id] == State.DONE]
        ended = (State.DONE, State.STOPPED) if options.halving else (State.DONE,)
        self.pending = [job for job in self.jobs if self.states[job.id] not in ended]
        # Jobs that failed before go last, so that they can't pass for a sweep whose first jobs all fail.
        self.pending.sort(key=lambda job: self.states[job.id] == State.FAILED)

        intention = self._check_pending() if self.pending else ""
        self._warn_of_finished()
        say(f"{self._subject()}\n{self._standing()}{self._outdated_note()}\n{intention}".strip())

    def listing(self) -> Iterator[str]:
        grids = {spec.dataset: self.options.on(spec.dataset).grid for spec in distinct_specs(self.jobs)}
        for job in self.jobs:
            grid = grids[job.shared.dataset]
            varied = {name: job.shared.hparams[name] for name in grid if name in job.shared.hparams}
            point = f", {describe_setting(varied, list(varied))}" if varied else ""
            yield f"{job.id}  {self.states[job.id]:<12}  {job}{point}\n"

    def run(self) -> JobCounts | None:
        """None if the jobs were only handed on, as to Slurm."""
        make_folder(self.sweep.path)
        check_locking(self.sweep.path)
        for run, spec, _ in self.outdated if self.other_code else ():
            make_way(run, spec, self.other_code, in_sweep=True)
            if not run.header():
                self.sweep.delete_unfinished(run.path.name)  # which is empty by now
        for job in self.finished:
            job.folder.checkpoint.unlink(missing_ok=True)  # left by a kill at the very end
        for job in self.cut:
            job.folder.reopen(job.shared.record_steps)
        for job in self.pending:
            if self.states[job.id] == State.STOPPED and self.options.command_launcher != "dummy":
                job.folder.revive()
        with self.sweep.announce(self.jobs):
            errors = self._follow() if self.pending else {}
        if self.pending and not self.launcher.waits and not errors:
            folder = shlex.quote(self.options.output_dir)
            say(f"To follow it: python -m domainbed_drm.sweep status --output_dir {folder}")
            return None
        unfinished = [job for job in self.jobs if not job.folder.has_ended()]
        causes = [errors[job.id] for job in unfinished if job.id in errors]
        if causes and self.options.halving:
            log.warning("a failed draw holds up the others of its cell; without --halving they would go on")
        done = sum(job.folder.is_done() for job in self.jobs)
        return JobCounts(done, len(causes), len(unfinished) - len(causes), *causes[:1])

    @contextmanager
    def _checking(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            if not self.options.dry_run:
                raise
            log.warning("%s", error)

    def _check_pending(self) -> str:
        """Says what is about to happen."""
        what = counted(len(self.pending), "job")
        with self._checking():
            self.launcher.check_classes(live_classes(distinct_specs(self.pending)))
            if where := self.launcher.check():
                what += f", {where}"
        verb = "Would run" if self.options.dry_run else "About to run"
        return f"{verb} {what}. {self._halving_note()}{self._preflight()}"

    def _halving_note(self) -> str:
        specs = [spec for spec in distinct_specs(self.pending) if self.options.halving and not spec.fits_once]
        for spec in specs:
            if not getattr(ALGORITHMS[spec.algorithm], "RESUMABLE", True):
                log.warning("%s can't pause and resume, so halving stops none of its draws", spec.algorithm)
            if not rung_steps(spec.steps, spec.checkpoint_freq):
                raise InputError("--halving needs records in mid-run to decide by; lower --checkpoint_freq")
        rungs = dict.fromkeys(abridged(rung_steps(spec.steps, spec.checkpoint_freq)) for spec in specs)
        return f"Halving stops the worse draws at the steps {' or '.join(rungs)}. " if rungs else ""

    def _make_jobs(self) -> list[Job]:
        jobs = make_jobs(self.options, skip_missing_data=self.options.dry_run)
        refuse_renamed_data(self.sweep, jobs)
        refuse_other_copies(self.sweep, jobs)
        return jobs

    def _preflight(self) -> str:
        """Returns what the jobs will need."""
        preflight = Preflight(self.pending, fetch_weights=not self.options.dry_run)
        for check in preflight.checks():
            with self._checking():
                check()
        is_new = all(state == State.NOT_LAUNCHED for state in self.states.values())  # bf16 would give other ids
        advice = preflight.precision_note(self.launcher.has_bf16) if is_new else ""
        return preflight.disk_note(self.sweep.path, self.options.halving) + advice

    def _warn_of_finished(self) -> None:
        warn_of_finished_runs(self.finished)

    def _subject(self) -> str:
        options = self.options
        methods = ", ".join(dict.fromkeys(options.algorithms))
        if add_ons := ", ".join(dict.fromkeys([*options.run.hooks, *options.run.adapters])):
            methods += f" (with {add_ons})"
        datasets = ", ".join(dict.fromkeys(job.dataset for job in self.jobs)) or "no dataset"
        draws = counted(options.n_hparams - options.n_hparams_from, "draw")
        grid = f", a grid over {', '.join(options.grid)}" * bool(options.grid)
        return f"{methods} on {datasets}; {draws}, {counted(options.n_trials, 'trial')}{grid}."

    def _standing(self) -> str:
        by_state = states_text(Counter(self.states.values()))
        return f"{counted(len(self.jobs), 'job')} in {self.options.output_dir}: {by_state}."

    def _outdated_note(self) -> str:
        fate = {"keep": "kept as a row of their own", "redo": "deleted"}.get(self.other_code or "")
        return f" {counted(len(self.outdated), 'run')} of other code will be {fate}." if fate and self.outdated else ""

    def _ends(self) -> Iterator[tuple[JobEnd, int]]:
        """Each with the number of jobs that it settles."""
        if not self.options.halving:
            yield from ((JobEnd(*end), 1) for end in self.launcher.run(self.pending) or ())
            return
        unsettled = set(map(cell_of, self.pending))
        halving = Halving([job for job in self.jobs if cell_of(job) in unsettled])
        for end in self.launcher.run_halving(halving):
            yield end, bool(end.error or end.job.folder.is_done()) + halving.take_stopped_count()

    def _follow(self) -> dict[str, str]:
        """The cause of each failure, by job id."""
        errors = {}
        kinds_shown = set()
        job_ids = {job.id for job in self.jobs}
        with (
            progress_bar(len(self.pending), "job", visible=self.launcher.waits) as progress,
            saying_time_left(self.sweep, job_ids, " Halving will shorten that." * self.options.halving),
        ):
            for (job, error), settled in self._ends():
                progress.update(settled)
                if not error:
                    continue
                errors[job.id] = error
                if job.folder.failure() is None:
                    job.folder.write_failure(error)
                say(f"failed: {job}: {error}\n  log: {job.folder.err_log}")
                if (kind := job.folder.failure_kind()) not in kinds_shown:
                    kinds_shown.add(kind)
                    say("\n".join(f"  | {line}" for line in job.folder.error_tail().splitlines()))
        return errors
