"""What a hook is."""

from collections.abc import Mapping
from typing import Any, ClassVar

from torch import nn

from domainbed_drm.algorithms.base import Predictor, Trainable
from domainbed_drm.core.hparams import Hparam, Values
from domainbed_drm.core.store.records import Record
from domainbed_drm.runtime.run_view import RunView


class Hook(nn.Module):
    """It keeps its state in buffers and submodules, which are checkpointed, and never changes the algorithm."""

    HPARAMS: ClassVar[dict[str, Hparam]] = {}
    algorithm: Trainable

    def __init__(self, algorithm: Trainable, hparams: Mapping[str, Any]):
        super().__init__()
        vars(self)["algorithm"] = algorithm  # not as a submodule, whose weights would pass for the hook's
        self.hparams = Values(type(self), hparams)

    def after_step(self, run: RunView) -> None:
        """Called after each training step."""

    def models(self) -> Mapping[str, Predictor]:
        """Called at each evaluation. Each model needs only `predict`, and is scored as a variant of that name."""
        return {}

    def caveats(self) -> Mapping[str, str]:
        """Called after `models`. For a model that isn't yet what its name promises, a phrase that tables print."""
        return {}

    def on_record(self, run: RunView, record: Record) -> None:
        """Called with a copy of each record. It holds held-out scores, so don't let it steer a model.

        After a kill, the records since the last checkpoint come again.
        """

    def close(self) -> None:
        """Called when the run ends, stops or fails. The place to close a file or a connection."""
