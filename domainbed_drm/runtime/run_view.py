"""What an algorithm's `setup` and a hook see of a run."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from domainbed_drm.core.errors import InputError


class DataAccess(NamedTuple):
    """How a view reaches its run's data."""

    validation_loss: Callable[["RunView", bool], float]
    batches: Callable[[range], Iterable[tuple[Sequence[tuple[Tensor, Tensor]], Any]]]  # of `update`, in one view


@dataclass(eq=False)
class RunView:
    algorithm: Any  # of the user's own class, whose members they know better than we do
    total_steps: int
    classes: tuple[str, ...] = ()  # their names, by label
    sources: tuple[str, ...] = ()  # their names, in the order of the minibatches; never a held-out domain's
    step: int = 0  # the steps done so far
    output_dir: Path = Path()
    access: DataAccess | None = None  # a saved model has none, so `setup` may not use it
    is_set_up: bool = False

    def validation_loss(self, augmented: bool = True) -> float:
        """The algorithm's cross-entropy on each source's validation split, averaged. It costs a pass over them.

        Image files are augmented as for the validation accuracy, unless `augmented` is false.
        """
        return self._access_for("validation_loss").validation_loss(self, augmented)

    def training_inputs(self, steps: int) -> Iterator[Tensor]:
        """The inputs of the first steps once more, with the sources' minibatches joined."""
        for minibatches, _ in self._access_for("training_inputs").batches(range(steps)):
            yield torch.cat([x for x, _ in minibatches])

    def _access_for(self, method: str) -> DataAccess:
        if self.access is None or not self.is_set_up:
            raise InputError(f"run.{method}() can be called only once training has begun")
        return self.access

    def __deepcopy__(self, memo: object) -> Self:
        """An algorithm may keep its view. Its copies belong to the same run."""
        return self
