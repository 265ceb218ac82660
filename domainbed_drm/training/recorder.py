"""A run's records: `Meter` sums the losses and the time between two, and `Recorder` writes them."""

import hashlib
import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from domainbed_drm import __version__
from domainbed_drm.algorithms.base import Metrics
from domainbed_drm.core.hparams import Hparams
from domainbed_drm.core.run_folder import RunFolder
from domainbed_drm.core.spec.run_spec import RunSpec
from domainbed_drm.core.store.files import atomic_writer
from domainbed_drm.core.store.records import FORMAT_VERSION, Record, append_record, read_records, record_line
from domainbed_drm.core.summaries import plugin_summaries
from domainbed_drm.runtime.tensor_files import Unreadable
from domainbed_drm.training.batches.run_data import RunData
from domainbed_drm.training.batches.splits import Split
from domainbed_drm.training.evaluation.tally import Evaluation, Scores


@dataclass
class Meter:
    """`sums`, `counts` and `step_seconds` are since the last record."""

    sums: dict[str, Any] = field(default_factory=dict)  # tensors stay on the device until a record reads them
    counts: dict[str, int] = field(default_factory=dict)
    step_seconds: float = 0.0
    total_seconds: float = 0.0
    diverged: bool = False
    _clock: float = field(default_factory=time.perf_counter)

    def add(self, metrics: Metrics) -> None:
        for name, value in metrics.items():
            value = value.detach().double() if isinstance(value, Tensor) else float(value)
            self.sums[name] = self.sums.get(name, 0.0) + value
            self.counts[name] = self.counts.get(name, 0) + 1

    def take_means(self) -> tuple[dict[str, float], float]:
        """The mean of each metric, and the seconds of the steps. Both begin anew."""
        means = {name: float(total) / self.counts[name] for name, total in self.sums.items()}
        self.diverged |= not all(map(math.isfinite, means.values()))
        seconds = self.step_seconds
        self.sums, self.counts, self.step_seconds = {}, {}, 0.0
        return means, seconds

    def start(self) -> None:
        self._clock = time.perf_counter()

    def lap(self, *, of_steps: bool) -> float:
        """Count the time since the last lap, and return it."""
        previous, self._clock = self._clock, time.perf_counter()
        self.total_seconds += self._clock - previous
        if of_steps:
            self.step_seconds += self._clock - previous
        return self._clock - previous

    def state_dict(self) -> dict[str, Any]:
        state = {name: value for name, value in vars(self).items() if name != "_clock"}
        return state | {"sums": {name: float(total) for name, total in self.sums.items()}}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        vars(self).update(state)


class Recorder:
    def __init__(self, spec: RunSpec, hparams: Hparams, data: RunData, facts: Record):
        """`facts` go into every record."""
        self.spec, self.file = spec, RunFolder(Path(spec.output_dir)).results
        self._due = set(spec.record_steps)
        self.steps_recorded = 0  # the steps done at the last record
        self._smallest_split = min(len(split) for split in data.splits if split.part == "in")
        self._facts: Record = facts | {
            "format_version": FORMAT_VERSION,
            "hparams": hparams,
            "domains": spec.info.domains,
            "versions": {"domainbed_drm": __version__, "torch": str(torch.__version__)},
            **plugin_summaries(spec.algorithm, spec.hooks, spec.adapters),
        }

    def is_due(self, steps_done: int) -> bool:
        return steps_done - 1 in self._due and steps_done > self.steps_recorded

    def write(self, steps_done: int, step_seconds: float, measured: Record) -> Record:
        step = steps_done - 1
        record: Record = measured | self._facts | {"step": step}
        if self.spec.fits_once:
            record["fit_time"] = step_seconds
        else:
            record["epoch"] = step / (self._smallest_split / record["hparams"]["batch_size"])
            record["step_time"] = step_seconds / (steps_done - self.steps_recorded)
        append_record(self.file, record)
        self.steps_recorded = steps_done
        return record

    def add_to_earlier(self, scored: Sequence[tuple[int, Split, Scores]]) -> list[Record]:
        """Puts scores into the records of their steps, and returns those."""
        if not scored:
            return []
        records = {record["step"]: record for record in read_records(self.file)}
        for step, split, scores in scored:
            if step in records:  # someone may have edited the file
                Evaluation.within(records[step]).add(split, scores)
        self._replace_all(b"".join(map(record_line, records.values())))
        amended = {step for step, _, _ in scored}
        return [record for step, record in records.items() if step in amended]

    def state_dict(self) -> dict[str, Any]:
        return {"steps_recorded": self.steps_recorded, "text": self.file.read_text("ascii", errors="replace")}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """The records become what they were at the checkpoint."""
        self._replace_all(state["text"].encode() if "text" in state else self._start_of_file(*state["records"]))
        self.steps_recorded = state["steps_recorded"]

    def _start_of_file(self, length: int, digest: str) -> bytes:
        """An older checkpoint holds only these two facts about its records."""
        written = self.file.read_bytes()[:length] if self.file.exists() else b""
        if hashlib.sha256(written).hexdigest() != digest:
            raise Unreadable("the records before it have changed")
        return written

    def _replace_all(self, lines: bytes) -> None:
        with atomic_writer(self.file) as file:
            file.write(lines)
