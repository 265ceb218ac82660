"""The files of one run, and what they say about its state."""

import os
import shutil
from collections.abc import Collection
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from domainbed_drm.core.errors import InputError
from domainbed_drm.core.spec.identity import describe_setting, differing_keys, identity_of
from domainbed_drm.core.store.files import atomic_writer, read_json, write_json
from domainbed_drm.core.store.locks import Busy, claim, is_claimed
from domainbed_drm.core.store.records import DONE, FORMAT_VERSION, RESULTS, STOPPED, check_version, read_records

_LINES_OF_A_TAIL = 8


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def results(self) -> Path:
        return self.path / RESULTS

    @property
    def checkpoint(self) -> Path:
        return self.path / "checkpoint.pt"

    @property
    def out_log(self) -> Path:
        return self.path / "out.txt"

    @property
    def err_log(self) -> Path:
        return self.path / "err.txt"

    def claim(self, wait: float) -> AbstractContextManager[None]:
        return claim(self.path / ".lock", wait=wait)

    def is_running(self) -> bool:
        return is_claimed(self._file(".lock"))

    def is_done(self) -> bool:
        return os.path.exists(self._file(DONE))

    def is_stopped(self) -> bool:
        """Whether halving has stopped it, and no launch has asked for it since."""
        try:
            return os.path.getsize(self._file(STOPPED)) == 0 and not self.is_done()
        except FileNotFoundError:
            return False

    def has_ended(self) -> bool:
        return self.is_done() or self.is_stopped()

    def mark_stopped(self) -> None:
        (self.path / STOPPED).write_text("")

    def revive(self) -> None:
        """The file stays until the run is done, since until then the tables must know that its cell was halved."""
        if self.is_stopped():
            (self.path / STOPPED).write_text("revived")

    def has_all_records(self, steps: Collection[int]) -> bool:
        """Whether a finished run still has its record of each of these steps. A file that can't be read passes."""
        try:
            if self._stamp() == self.progress().get("records"):  # spares reading a whole sweep
                return True
            return {record["step"] for record in read_records(self.results)} >= set(steps)
        except OSError as error:
            return not isinstance(error, FileNotFoundError)

    def reopen(self, steps: Collection[int]) -> None:
        """Make a finished run that has lost records unfinished. What is left of them stays beside it."""
        with suppress(Busy), self.claim(wait=0):
            if self.is_done() and not self.has_all_records(steps):  # another launcher may have redone it
                if self.results.exists():
                    shutil.copyfile(self.results, self._file(f"{RESULTS}.cut"))
                (self.path / DONE).unlink()

    def mark_done(self) -> None:
        with atomic_writer(self.path / DONE) as file:
            file.write(b"done")
        (self.path / STOPPED).unlink(missing_ok=True)
        self.checkpoint.unlink(missing_ok=True)

    def header(self) -> dict[str, Any] | None:
        """Which run this is: its `args`, and the `plugins` and the copy of the `data` that it was made with."""
        return self._read("run.json")

    def has_work(self) -> bool:
        return self.is_done() or self.checkpoint.exists()

    def files(self, has_folder_to_itself: bool) -> list[Path]:
        """Those that the run wrote. Last come those that say whose work it is, so that a kill can't hide that."""
        ours = f"{RESULTS}* model.pkl model+*.pkl model_best*.pkl model_step*.pkl out.txt err.txt progress.json"
        ours += f" failure.json {STOPPED} tensorboard wandb wandb.json"
        patterns = ["[!.]*"] if has_folder_to_itself else ours.split()
        last = [self.checkpoint, self.path / DONE, self.path / "run.json"]
        found = {file for pattern in patterns for file in self.path.glob(pattern)}
        return [*found - {*last}, *filter(Path.exists, last)]

    def data_of_work(self) -> dict[str, Any] | None:
        """The copy of the data that it was made with, if it has any work to lose or to be mixed with."""
        return (self.header() or {}).get("data") if self.has_work() else None

    def start_anew(self, args: dict[str, Any], plugins: dict[str, str], data: dict[str, Any] | None = None) -> None:
        self._write("run.json", {"args": args, "plugins": plugins, "data": data}, durable=True)
        self.checkpoint.unlink(missing_ok=True)
        self.results.write_bytes(b"")
        self.err_log.touch()
        self.write_progress(0, 0.0)

    def log(self, text: str) -> None:
        with self.out_log.open("a", encoding="utf-8", errors="backslashreplace") as file:
            print(text, file=file)

    def refuse_other_run(self, args: dict[str, Any]) -> None:
        header = self.header()
        if header is None:
            found = [name for name in (RESULTS, DONE, "model.pkl", "checkpoint.pt") if (self.path / name).exists()]
            if found:
                raise InputError(f"{self.path} holds a different run ({found[0]}); choose another --output_dir")
            return
        theirs, ours = (identity_of(a) | {"data": a.get("dataset_digest")} for a in (header["args"], args))
        if keys := differing_keys([theirs, ours]):
            raise InputError(
                f"{self.path} holds a different run ({describe_setting(theirs, keys)} there, "
                f"{describe_setting(ours, keys)} here); choose another --output_dir"
            )

    def progress(self) -> dict[str, Any]:
        """`steps` done so far, the `seconds` that they took, a stamp of the file of `records`, and perhaps a `pace`."""
        return self._read("progress.json") or {"steps": 0, "seconds": 0.0}

    def write_progress(self, steps: int, seconds: float, pace: float | None = None) -> None:
        """`pace` is the forecast of a step's seconds, with its share of the evaluations."""
        stamp = {"records": self._stamp()} if steps and self.results.exists() else {}
        self._write("progress.json", {"steps": steps, "seconds": seconds, "pace": pace} | stamp)

    def failure(self) -> str | None:
        """The cause of the last attempt's failure."""
        return (self._read("failure.json") or {}).get("cause")

    def failure_kind(self) -> str:
        """What failures of one cause have in common, though their messages differ."""
        stored = self._read("failure.json") or {}
        return stored.get("kind") or stored.get("cause", "")

    def failed_since(self, time: float) -> bool:
        try:
            return os.path.getmtime(self._file("failure.json")) >= time
        except OSError:
            return False

    def write_failure(self, cause: str, details: str = "", kind: str = "") -> None:
        with suppress(OSError):  # the cause may be a full disk
            self.path.mkdir(exist_ok=True)
            self._write("failure.json", {"cause": cause, "kind": kind})
        with suppress(OSError), self.err_log.open("a", errors="backslashreplace") as file:
            file.write((details or cause).rstrip() + "\n")

    def clear_failure(self) -> None:
        (self.path / "failure.json").unlink(missing_ok=True)

    def error_tail(self) -> str:
        try:
            with self.err_log.open("rb") as file:
                file.seek(max(0, file.seek(0, 2) - 4096))
                return "\n".join(file.read().decode(errors="replace").splitlines()[-_LINES_OF_A_TAIL:])
        except OSError:
            return ""

    def _stamp(self) -> list[int]:
        status = os.stat(self._file(RESULTS))
        return [status.st_size, status.st_mtime_ns]

    def _file(self, name: str) -> str:
        """As text: for the status of a large sweep, making a Path takes longer than looking at the disk."""
        return f"{self.path}/{name}"

    def _read(self, name: str) -> dict[str, Any] | None:
        stored = read_json(self._file(name))
        if stored is not None:
            check_version(stored, self._file(name))
        return stored

    def _write(self, name: str, content: dict[str, Any], durable: bool = False) -> None:
        write_json(self.path / name, {"format_version": FORMAT_VERSION} | content, durable=durable)
