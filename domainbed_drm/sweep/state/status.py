"""Where a sweep stands."""

import os
from collections import Counter, defaultdict
from collections.abc import Mapping
from statistics import fmean
from typing import Any, NamedTuple

from tabulate import tabulate

from domainbed_drm.core.errors import InputError, counted
from domainbed_drm.core.spec.identity import setting_of
from domainbed_drm.core.store.records import RESULTS, read_records
from domainbed_drm.sweep.state.sweep_folder import PlannedJob, State, SweepFolder

_RUNS_TO_TIME = 30  # of each dataset and algorithm
_MOST_KINDS_SHOWN = 10


class _Kind(NamedTuple):
    fits_once: bool
    dataset: str
    algorithm: str


def summarise(sweep: SweepFolder) -> dict[str, Any]:
    planned = sweep.planned_jobs()
    planned |= {
        name: job for name in os.listdir(sweep.path) if name not in planned and (job := _unplanned(sweep, name))
    }
    if not planned:
        raise InputError(f"{sweep.path} holds no sweep: nothing was launched there")
    return summary_of(sweep, planned)


def summary_of(sweep: SweepFolder, planned: Mapping[str, PlannedJob]) -> dict[str, Any]:
    jobs: list[dict[str, Any]] = []
    seconds_per_step: dict[_Kind, list[float]] = defaultdict(list)
    steps_left = Counter[_Kind]()
    for job_id, state in sweep.states(planned).items():
        job = planned[job_id]
        entry: dict[str, Any] = job._asdict()
        entry |= {"state": state, "output_dir": f"{sweep.path}/{job_id}", "steps_done": 0}
        kind = _Kind(job.steps <= 1, job.dataset, job.algorithm)
        timings = seconds_per_step[kind]
        if state != State.NOT_LAUNCHED and (state != State.DONE or len(timings) < _RUNS_TO_TIME):
            progress = sweep.run(job_id).progress()
            entry["steps_done"] = progress["steps"]
            if state != State.DONE and progress.get("pace"):
                timings.append(progress["pace"])
            elif progress["steps"] > 1 or (state == State.DONE and progress["steps"]):  # step 0 is mostly evaluation
                timings.append(progress["seconds"] / progress["steps"])
        if state == State.DONE:
            entry["steps_done"] = job.steps
        elif state == State.STOPPED:
            entry["steps"] = entry["steps_done"]
        elif state == State.FAILED:
            run = sweep.run(job_id)
            entry |= {"error": run.failure() or "unknown", "error_kind": run.failure_kind(), "log": str(run.err_log)}
        jobs.append(entry)
        steps_left[kind] += 0 if state == State.FAILED else entry["steps"] - entry["steps_done"]

    counts = Counter(job["state"] for job in jobs)
    work_left = _seconds_of(+steps_left, {kind: fmean(own) for kind, own in seconds_per_step.items() if own})
    return {state.value: counts[state] for state in State} | {
        "progress": sum(job["steps_done"] for job in jobs) / max(1, sum(job["steps"] for job in jobs)),
        "seconds_left": None if work_left is None else work_left / max(1, counts[State.RUNNING]),
        "jobs": jobs,
    }


def _seconds_of(steps: Mapping[_Kind, int], rates: Mapping[_Kind, float]) -> float | None:
    """A kind of job that is yet to be timed goes by those most like it. A whole fit says nothing about a step."""
    seconds = 0.0
    for kind, count in steps.items():
        alike = ([rate for other, rate in rates.items() if other[:shared] == kind[:shared]] for shared in (3, 2, 1))
        if closest := next(filter(None, alike), None):
            seconds += count * fmean(closest)
        elif not (rates and kind.fits_once):
            return None
    return seconds


def _unplanned(sweep: SweepFolder, name: str) -> PlannedJob | None:
    """A run that `train` or DomainBed put into the folder."""
    if name.startswith(".") or not os.path.isfile(sweep.path / name / RESULTS):
        return None
    run = sweep.run(name)
    try:
        args = (run.header() or next(read_records(run.results)))["args"]
        facts = (args[field] for field in PlannedJob._fields[1:-1])
        return PlannedJob(name, *facts, setting_of(args).get("steps", 1) or 0)  # type: ignore[call-arg]
    except (StopIteration, KeyError, OSError):
        return None


def status_text(summary: dict[str, Any]) -> str:
    groups: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    failures = defaultdict(list)
    for job in summary["jobs"]:
        groups[job["dataset"], job["algorithm"]][job["state"]] += 1
        if "error" in job:
            failures[job["error_kind"]].append(job)
    states = [state for state in State if state != State.STOPPED or summary[state]]
    rows = [[*key, *(counts[state] for state in states)] for key, counts in sorted(groups.items())]
    rows.append(["all", "", *(summary[state] for state in states)])
    lines = [
        tabulate(
            rows, ["dataset", "algorithm", *(state.replace("_", " ") for state in states)], disable_numparse=[0, 1]
        )
    ]

    total = counted(len(summary["jobs"]), "job")
    stopped = f", and {summary['stopped']:,} stopped by halving" * bool(summary["stopped"])
    progress = f"\n{summary['done']:,} of {total} done{stopped}; {summary['progress']:.1%} of the steps."
    if summary["done"] + summary["stopped"] + summary["failed"] == len(summary["jobs"]):
        lines.append(progress)
    else:
        lines.append(f"{progress} {time_left_text(summary)}")
    for failed in sorted(failures.values(), key=len, reverse=True)[:_MOST_KINDS_SHOWN]:
        lines.append(f"\n{counted(len(failed), 'job')} failed: {failed[0]['error']}\n  log: {failed[0]['log']}")
    if len(failures) > _MOST_KINDS_SHOWN:
        lines.append(f"\n--format json lists all {len(failures):,} causes.")
    if evaluations := summary.get("evaluations"):
        lines.append(f"\nThe jobs of sweep evaluate: {states_text(evaluations)}.")
    return "\n".join(lines)


def states_text(counts: Mapping[Any, int]) -> str:
    return ", ".join(f"{counts[state]:,} {state.replace('_', ' ')}" for state in State if counts[state]) or "none"


def time_left_text(summary: dict[str, Any]) -> str:
    if summary["seconds_left"] is None:
        return "Time left: not known yet."
    pace = f"with {summary['running']} running" if summary["running"] else "for one worker; none is running"
    return f"Time left: about {_duration(summary['seconds_left'])}, {pace}."


def _duration(seconds: float) -> str:
    for unit, length in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:,.0f} {unit}"
    return f"{seconds:.0f} s"
