"""Finds the records in what `--input_dir` names: a sweep's folder, a run's folder or a pack."""

import os
from collections.abc import Iterator
from pathlib import Path

from domainbed_drm.core.errors import InputError, describe, log
from domainbed_drm.core.records import DONE, EVALUATIONS, RESULTS, StoredRun, read_records
from domainbed_drm.results.pack import read_pack


def stored_runs(root: Path) -> Iterator[StoredRun]:
    if os.path.isfile(root):
        yield from read_pack(root)
        return
    for folder in run_folders(root):
        # Before the records: a run that ends meanwhile must not pass for finished without its last one.
        done = os.path.exists(f"{folder}/{DONE}")
        damaged: list[int] = []
        try:
            records = list(read_records(f"{folder}/{RESULTS}", damaged))
        except OSError as error:
            records = []
            if not isinstance(error, FileNotFoundError):
                log.warning("%s/%s: skipped, since its records can't be read (%s)", folder, RESULTS, describe(error))
        yield StoredRun(folder, records, done, bool(damaged))


def run_folders(root: Path) -> Iterator[str]:
    """As text, since making a Path takes longer than looking at the disk."""
    try:
        names = sorted(name for name in os.listdir(root) if not name.startswith("."))
    except OSError as error:
        raise InputError(f"can't read the input folder {root}: {error.strerror}") from error
    for folder in (str(root), *(f"{root}/{name}" for name in names)):
        if os.path.isfile(f"{folder}/{RESULTS}") or os.path.isfile(f"{folder}/failure.json"):
            yield folder
    if EVALUATIONS in names and os.path.isdir(root / EVALUATIONS) and not (root / EVALUATIONS / RESULTS).exists():
        yield from run_folders(root / EVALUATIONS)
