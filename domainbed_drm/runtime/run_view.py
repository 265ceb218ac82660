"""What an algorithm's `setup` and a hook see of a run."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

from domainbed_drm.core.errors import InputError


@dataclass(eq=False)
class RunView:
    algorithm: Any  # of the user's own class, whose members they know better than we do
    total_steps: int
    step: int = 0  # the steps done so far
    measure_loss: Callable[[], float] | None = None

    def validation_loss(self) -> float:
        """The algorithm's cross-entropy on each source's validation split, averaged. It costs a pass over them."""
        if self.measure_loss is None:
            raise InputError("run.validation_loss() can be called only once training has begun")
        return self.measure_loss()

    def __deepcopy__(self, memo: object) -> Self:
        """An algorithm may keep its view. Its copies belong to the same run."""
        return self
