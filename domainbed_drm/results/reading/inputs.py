"""Finds the records in what `--input_dir` names: a folder of sweeps, a sweep, a run, a run's file or a pack."""

import os
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path

from domainbed_drm.core.errors import InputError, abridged, describe, log
from domainbed_drm.core.store.files import read_json
from domainbed_drm.core.store.records import DONE, EVALUATIONS, RESULTS, STOPPED, SWEEP_FILES, StoredRun, read_records
from domainbed_drm.results.reading.pack import read_pack

DEEPEST_SWEEP = 4  # levels below an input
ASKED_DOMAINS = "asked_domains"


def stored_runs(root: Path) -> Iterator[StoredRun]:
    if not os.path.isfile(root):
        asked_in = cache(_asked_domains)
        for folder in run_folders(root):
            sweep = os.path.dirname(os.path.abspath(folder))
            yield _with_asked(_read(folder, RESULTS), asked_in(sweep))
    elif root.suffix.lower() == ".jsonl":
        yield _read(str(root.parent), root.name)
    else:
        yield from read_pack(root)


def _asked_domains(sweep: str) -> dict[str, set[int]]:
    """By dataset, those that the launches in this folder set out to hold out alone, whether or not their runs began."""
    asked = defaultdict(set)
    for file in Path(sweep, SWEEP_FILES).glob("plan.*.json"):
        for _, dataset, _, test_envs, *_ in (read_json(file) or {}).get("jobs", ()):
            if len(test_envs) == 1:
                asked[dataset].add(test_envs[0])
    return asked


def _with_asked(run: StoredRun, asked: Mapping[str, set[int]]) -> StoredRun:
    """They join the last record, so that a pack has them too."""
    for last in run.records[-1:]:
        domains = asked.get(str(last["args"].get("dataset")), ())
        if 0 < len(domains) < len(last.get("domains") or ()):
            last[ASKED_DOMAINS] = sorted(domains)
    return run


def _read(folder: str, name: str) -> StoredRun:
    # Before the records: a run that ends meanwhile must not pass for finished without its last one.
    done = os.path.exists(f"{folder}/{DONE}")
    damaged: list[int] = []
    try:
        records = list(read_records(f"{folder}/{name}", damaged))
    except OSError as error:
        records = []
        if not isinstance(error, FileNotFoundError):
            log.warning("%s/%s: skipped, since its records can't be read (%s)", folder, name, describe(error))
    return StoredRun(folder, records, done, bool(damaged), not done and os.path.exists(f"{folder}/{STOPPED}"))


def run_folders(root: Path, depth: int = DEEPEST_SWEEP) -> Iterator[str]:
    """As text, since making a Path takes longer than looking at the disk. A folder with runs in it is one sweep."""
    try:
        names = sorted(name for name in os.listdir(root) if not name.startswith("."))
    except OSError as error:
        raise InputError(f"can't read the input folder {root}: {error.strerror}") from error
    runs, others = [str(root)] * _holds_run(str(root)), []
    for name in names:
        if _holds_run(folder := f"{root}/{name}"):
            runs.append(folder)
        elif (depth > 0 or name == EVALUATIONS) and os.path.isdir(folder) and os.access(folder, os.R_OK | os.X_OK):
            others.append(Path(folder))
    yield from runs
    # In a sweep, further runs may be a backup or a rerun, and must not slip into its table.
    included = [folder for folder in others if not runs or folder.name == EVALUATIONS]
    for inner in included:
        yield from run_folders(inner, depth - 1)
    if passed := [folder for folder in others if folder not in included and any(folder.glob(f"*/{RESULTS}"))]:
        log.warning("left out the sweeps inside %s; to include them, name them as inputs: %s", root, abridged(passed))


def _holds_run(folder: str) -> bool:
    return os.path.isfile(f"{folder}/{RESULTS}") or os.path.isfile(f"{folder}/failure.json")
