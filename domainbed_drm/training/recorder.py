"""Writes a run's records."""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from domainbed_drm import __version__
from domainbed_drm.core.hparams import Hparams
from domainbed_drm.core.records import FORMAT_VERSION, Record, append_record
from domainbed_drm.core.run_folder import RunFolder
from domainbed_drm.core.spec import RunSpec
from domainbed_drm.runtime.tensor_files import Unreadable
from domainbed_drm.training.data import RunData


class Recorder:
    def __init__(self, spec: RunSpec, hparams: Hparams, data: RunData, facts: Record):
        """`facts` go into every record."""
        self.spec, self.file = spec, RunFolder(Path(spec.output_dir)).results
        self.steps_recorded = 0  # the steps done at the last record
        self._steps_per_epoch = min(len(split) for split in data.splits if split.part == "in") / hparams["batch_size"]
        self._facts = facts | {
            "format_version": FORMAT_VERSION,
            "hparams": hparams,
            "domains": spec.info.domains,
            "versions": {"domainbed_drm": __version__, "torch": str(torch.__version__)},
        }

    def is_due(self, steps_done: int) -> bool:
        is_checkpoint = (steps_done - 1) % self.spec.checkpoint_freq == 0 or steps_done == self.spec.steps
        return is_checkpoint and steps_done > self.steps_recorded

    def write(self, steps_done: int, step_seconds: float, measured: Record) -> Record:
        step = steps_done - 1
        record = measured | self._facts | {"step": step, "epoch": step / self._steps_per_epoch}
        record["step_time"] = step_seconds / (steps_done - self.steps_recorded)
        append_record(self.file, record)
        self.steps_recorded = steps_done
        return record

    def state_dict(self) -> dict[str, Any]:
        written = self.file.read_bytes()
        return {"steps_recorded": self.steps_recorded, "records": [len(written), hashlib.sha256(written).hexdigest()]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Drops the records that came after the checkpoint."""
        length, digest = state["records"]
        written = self.file.read_bytes() if self.file.exists() else b""
        if hashlib.sha256(written[:length]).hexdigest() != digest:
            raise Unreadable("the records before it have changed")
        with self.file.open("ab") as file:
            file.truncate(length)
        self.steps_recorded = state["steps_recorded"]
