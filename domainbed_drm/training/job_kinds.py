"""The two kinds of job, a run and a scoring, as a worker sees them."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Protocol

import torch

from domainbed_drm.core.processes import StopRequest
from domainbed_drm.core.spec.run_spec import RunSpec
from domainbed_drm.core.spec.scoring_spec import ScoringSpec
from domainbed_drm.training.run import Run
from domainbed_drm.training.scoring_job import Scoring


class OpenJob(Protocol):
    device: torch.device

    @property
    def is_paused(self) -> bool: ...

    def work(self, stop: StopRequest, at_full_size: Callable[[], None]) -> bool:
        """False if it stopped or paused. It may call `at_full_size` once it has needed all the memory that it will."""


_KINDS: dict[tuple[str, ...], Callable[[Any, int | None], AbstractContextManager[OpenJob]]] = {
    RunSpec.PROGRAM: Run,
    ScoringSpec.PROGRAM: Scoring,
}


def open_job(spec: RunSpec, cores: int | None = None) -> AbstractContextManager[OpenJob]:
    """Entering it loads the data and builds the models. The caller holds the folder's claim."""
    return _KINDS[spec.PROGRAM](spec, cores)
