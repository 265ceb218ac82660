"""Where a run stands, and the file that lets it go on from there."""

import hashlib
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from domainbed_drm.randomness import get_streams, set_streams
from domainbed_drm.run_folder import RunFolder
from domainbed_drm.training.state import capture, restore
from domainbed_drm.training.tensor_files import Unreadable, load_tensors, save_tensors


@dataclass
class Position:
    """All that the loop remembers. Batches follow from `steps_done`."""

    eval: str
    threads: int
    steps_done: int = 0
    steps_recorded: int = 0  # steps_done at the last record
    calibrated: bool = False  # for an evaluation that was interrupted
    sums: dict[str, Any] = field(default_factory=dict)  # of what update returned, since the last record
    counts: dict[str, int] = field(default_factory=dict)
    step_seconds: float = 0.0
    total_seconds: float = 0.0
    diverged: bool = False
    best_validation: dict[str, float] = field(default_factory=dict)  # by variant
    best_model: dict[str, Any] | None = None

    def add(self, metrics: dict[str, Any]) -> None:
        for name, value in metrics.items():
            value = value.detach().double() if isinstance(value, Tensor) else float(value)
            self.sums[name] = self.sums.get(name, 0.0) + value
            self.counts[name] = self.counts.get(name, 0) + 1

    def means(self) -> dict[str, float]:
        return {name: float(total) / self.counts[name] for name, total in self.sums.items()}


def save_checkpoint(folder: RunFolder, run: str, algorithm: nn.Module, position: Position) -> None:
    records = folder.results.read_bytes()
    content = {
        "run": run,
        "algorithm": capture(algorithm),
        "streams": get_streams(),
        "position": vars(position) | {"sums": {name: float(total) for name, total in position.sums.items()}},
        "records": [len(records), hashlib.sha256(records).hexdigest()],
    }
    save_tensors(folder.checkpoint, content)


def load_checkpoint(folder: RunFolder, run: str, algorithm: nn.Module) -> Position:
    """Restore the algorithm and the random streams, and drop the records that came after the checkpoint."""
    saved = load_tensors(folder.checkpoint)
    try:
        if saved["run"] != run:
            raise Unreadable("it belongs to another run")
        length, digest = saved["records"]
        records = folder.results.read_bytes() if folder.results.exists() else b""
        if hashlib.sha256(records[:length]).hexdigest() != digest:
            raise Unreadable("the records before it have changed")
        position = Position(**saved["position"])
        restore(algorithm, saved["algorithm"])
        set_streams(saved["streams"])
    except (KeyError, TypeError, ValueError, RuntimeError) as error:
        if "CUDA" in str(error):  # the device is at fault, and the file must stay
            raise
        raise Unreadable(f"it doesn't fit the algorithm: {str(error).splitlines()[0]}") from error
    with folder.results.open("ab") as file:
        file.truncate(length)
    return position
