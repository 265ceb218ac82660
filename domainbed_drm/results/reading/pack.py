"""A sweep's records as one file: JSON Lines under xz, a header and then a line for each run. See docs/records.md."""

import json
import lzma
from collections.abc import Iterable, Iterator
from pathlib import Path

from domainbed_drm.core.errors import InputError
from domainbed_drm.core.store.files import atomic_writer
from domainbed_drm.core.store.portable import portable
from domainbed_drm.core.store.records import FORMAT_VERSION, StoredRun, check_version, is_record, strict

FORMAT = "domainbed_drm.pack"
MAX_RUN_MB = 256


def write_pack(path: Path, runs: Iterable[StoredRun], *, sort: bool = False) -> None:
    """Runs that are alike compress better side by side. Sorting them holds all their lines in memory."""
    lines = ((_kind_of(run), _line_of(run)) for run in map(portable, runs))
    with atomic_writer(path) as file, lzma.LZMAFile(file, "w") as packed:
        packed.write(json.dumps({"format": FORMAT, "format_version": FORMAT_VERSION}).encode() + b"\n")
        for _, line in sorted(lines) if sort else lines:
            packed.write(line)


def _kind_of(run: StoredRun) -> list[str]:
    """A trial's runs have the same splits, and so many of the same accuracies."""
    args = run.records[0]["args"] if run.records else {}
    return [str(args.get(name)) for name in ("dataset", "trial_seed", "algorithm", "test_envs")]


def _line_of(run: StoredRun) -> bytes:
    entry = {"name": Path(run.path).name, "done": run.done, "damaged": run.damaged, "records": run.records}
    entry |= {"stopped": True} if run.stopped else {}
    line = json.dumps(strict(entry), separators=(",", ":"))
    if len(line) >= MAX_RUN_MB * 2**20:
        raise InputError(f"can't pack {run.path}: its records pass the limit of {MAX_RUN_MB} MB for a run")
    return line.encode() + b"\n"


def read_pack(path: Path) -> Iterator[StoredRun]:
    try:
        with lzma.LZMAFile(path) as file:
            _check_header(path, file)
            while line := file.readline(MAX_RUN_MB * 2**20):
                if not line.endswith(b"\n"):
                    raise ValueError(f"a run is cut short, or passes the limit of {MAX_RUN_MB} MB")
                entry = json.loads(line)
                if not all(is_record(record, path) for record in entry["records"]):
                    raise ValueError("it holds something other than records")
                state = entry["done"], entry["damaged"], entry.get("stopped", False)
                yield StoredRun(f"{path}/{entry['name']}", entry["records"], *state)
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"can't read {path}: {error.strerror}") from error
    except (lzma.LZMAError, EOFError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise InputError(f"the pack {path} is damaged ({error}); copy or write it again") from error


def _check_header(path: Path, file: lzma.LZMAFile) -> None:
    try:
        header = json.loads(file.readline(1000))
    except (lzma.LZMAError, EOFError, ValueError):
        header = None
    if not isinstance(header, dict) or header.get("format") != FORMAT:
        raise InputError(f"the input {path} is neither a folder nor a whole file that --pack wrote")
    check_version(header, path)
