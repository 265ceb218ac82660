"""The record format: the only link between training and reporting. See docs/records.md."""

import codecs
import json
import math
import os
from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, TypeGuard

from domainbed_drm.core.errors import InputError, abridged, log

FORMAT_VERSION = 3
RESULTS = "results.jsonl"
DONE = "done"
STOPPED = "stopped"  # by halving
SWEEP_FILES = ".sweep"  # beside the jobs' folders: hidden, and with no records, so that collectors pass it by
EVALUATIONS = "evaluations"  # in a sweep's folder: the jobs of sweep evaluate, laid out as a sweep of their own

Record = dict[str, Any]


class StoredRun(NamedTuple):
    """What the collector reads of a run's folder."""

    path: str
    records: list[Record]
    done: bool
    damaged: bool  # whether any line had to be skipped
    stopped: bool = False


def split_key(domain: int, part: str) -> str:
    return f"env{domain}_{part}"


def accuracy_key(domain: int, part: str) -> str:
    return f"{split_key(domain, part)}_acc"


def with_metrics_by_name(record: Record) -> Record:
    """With each metric beside the accuracies, under a key such as `env0_in_macro_f1`, and not in compact lists."""
    named = {key: value for key, value in record.items() if key != "metrics"}
    stored = record.get("metrics")
    if not isinstance(stored, dict) or record.get("format_version", 1) == 1:
        return record
    named["variants"] = {name: dict(scores) for name, scores in record["variants"].items()}
    for variant, by_split in stored["values"].items():
        scores = named["variants"][variant] if variant else named
        for split, values in by_split.items():
            scores |= {f"{split}_{info['name']}": value for info, value in zip(stored["info"], values, strict=True)}
    return named


def outcome_of(last: Record) -> list[Any]:
    """Of a run's last record. It tells the run from an earlier one of the same id, made with other code or data."""
    return [last.get(key) for key in ("loss", accuracy_key(0, "out"), accuracy_key(1, "out"))]


@cache
def recorded_steps(steps: int, checkpoint_freq: int) -> tuple[int, ...]:
    """Those at which a whole run of ours has a record."""
    return tuple(sorted({*range(0, steps, checkpoint_freq), steps - 1}))


def check_version(stored: Mapping[str, Any], path: str | Path) -> None:
    """Every stored format of ours shares one version number. DomainBed's files have none."""
    version = stored.get("format_version", 0)
    if not isinstance(version, int) or version > FORMAT_VERSION:
        raise InputError(
            f"{path} has format version {version}, and this release reads up to {FORMAT_VERSION}; upgrade it"
        )


def strict(value: Any) -> Any:
    """`value` with null for each number that JSON can't hold."""
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, dict):
        return {key: strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [strict(item) for item in value]
    return value


def record_line(record: Record) -> bytes:
    return json.dumps(strict(record), sort_keys=True, allow_nan=False, separators=(",", ":")).encode() + b"\n"


def append_record(path: Path, record: Record) -> None:
    """Add a whole line or nothing."""
    line = record_line(record)
    with path.open("ab", buffering=0) as file:
        start = file.tell()
        try:
            while line:
                line = line[file.write(line) :]
            os.fsync(file.fileno())
        except OSError as error:
            file.truncate(start)
            error.filename = str(path)
            raise


def is_record(value: Any, path: str | Path) -> TypeGuard[Record]:
    if type(value) is not dict:
        return False
    if "format_version" in value:
        check_version(value, path)
    return type(value.get("args")) is dict and type(value.get("step")) is int


def read_records(path: str | Path, damaged: list[int] | None = None) -> Iterator[Record]:
    """A file's records. Lines that are none, such as a half-written one, are skipped with a warning.

    Their numbers are added to `damaged`.
    """
    import ujson  # it reads DomainBed's NaN, and file names that aren't UTF-8

    damaged = [] if damaged is None else damaged
    with open(path, "rb", buffering=0) as file:
        lines = file.read().removeprefix(codecs.BOM_UTF8).split(b"\n")
    for number, line in enumerate(lines, 1):
        try:
            record = ujson.loads(line) if line else None
        except ValueError:
            record = None
        if is_record(record, path):
            yield record
        elif line.strip():
            damaged.append(number)
    if damaged:
        log.warning("%s: skipped line %s, which is not a whole record", path, abridged(damaged))
