"""Finds the records in what `--input_dir` names: a folder of sweeps, a sweep, a run, a run's file or a pack."""

import os
from collections.abc import Iterator
from pathlib import Path

from domainbed_drm.core.errors import InputError, abridged, describe, log
from domainbed_drm.core.records import DONE, EVALUATIONS, RESULTS, STOPPED, StoredRun, read_records
from domainbed_drm.results.pack import read_pack

DEEPEST_SWEEP = 4  # levels below an input


def stored_runs(root: Path) -> Iterator[StoredRun]:
    if not os.path.isfile(root):
        yield from (_read(folder, RESULTS) for folder in run_folders(root))
    elif root.suffix.lower() == ".jsonl":
        yield _read(str(root.parent), root.name)
    else:
        yield from read_pack(root)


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
