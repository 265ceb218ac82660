"""The file that lets a run go on: the states of its parts."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from domainbed_drm.core.errors import describe
from domainbed_drm.core.processes import most_threads, usable_cores
from domainbed_drm.runtime.device import is_machine_fault
from domainbed_drm.runtime.module_state import Stateful
from domainbed_drm.runtime.randomness import get_streams, set_streams
from domainbed_drm.runtime.tensor_files import Unreadable, load_tensors, save_tensors


class ProcessState:
    """What a run's numbers depend on in its process."""

    def state_dict(self) -> dict[str, Any]:
        return {"streams": get_streams(), "threads": torch.get_num_threads()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        set_streams(state["streams"])
        if state["threads"] <= min(usable_cores(), most_threads()):
            torch.set_num_threads(state["threads"])  # sums are rounded alike only on as many threads


def save_checkpoint(path: Path, run: str, parts: Mapping[str, Stateful]) -> None:
    save_tensors(path, {"run": run, "parts": {name: part.state_dict() for name, part in parts.items()}})


def load_checkpoint(path: Path, run: str, parts: Mapping[str, Stateful]) -> None:
    """After Unreadable, the parts are half restored, and must be built anew."""
    saved = load_tensors(path)
    try:
        if saved["run"] != run:
            raise Unreadable("it belongs to another run")
        states = _from_version_1(saved) if saved["format_version"] == 1 else saved["parts"]
        for name, part in parts.items():
            part.load_state_dict(states[name])
    except (KeyError, TypeError, ValueError, RuntimeError, AttributeError) as error:
        if is_machine_fault(error):  # the file must stay
            raise
        raise Unreadable(f"it doesn't fit this run: {describe(error)}") from error


def _from_version_1(saved: Mapping[str, Any]) -> dict[str, Any]:
    position = saved["position"]

    def taken(*names: str) -> dict[str, Any]:
        return {name: position[name] for name in names}

    return {
        "learner": taken("steps_done") | {"algorithm": saved["algorithm"], "fingerprints": {}},
        "hooks": {},
        "meter": taken("sums", "counts", "step_seconds", "total_seconds", "diverged"),
        "evaluator": taken("calibrated", "best_validation") | {"mode": position["eval"]},
        "models": {"": position["best_model"]} if position["best_model"] else {},
        "recorder": taken("steps_recorded") | {"records": saved["records"]},
        "process": taken("threads") | {"streams": saved["streams"]},
    }
