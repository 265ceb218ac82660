"""What an algorithm's `setup` and a hook see of a run."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from domainbed_drm.core.errors import InputError


@dataclass(eq=False)
class RunView:
    algorithm: Any  # of the user's own class, whose members they know better than we do
    total_steps: int
    step: int = 0  # the steps done so far
    output_dir: Path = Path()
    measure_loss: Callable[[], float] | None = None
    draw_batches: Callable[[range], Iterable[tuple[Sequence[tuple[Tensor, Tensor]], Any]]] | None = None

    def validation_loss(self) -> float:
        """The algorithm's cross-entropy on each source's validation split, averaged. It costs a pass over them."""
        if self.measure_loss is None:
            raise InputError("run.validation_loss() can be called only once training has begun")
        return self.measure_loss()

    def training_inputs(self, steps: int) -> Iterator[Tensor]:
        """The inputs of the first steps once more, with the sources' minibatches joined."""
        if self.draw_batches is None:
            raise InputError("run.training_inputs() can be called only once training has begun")
        for minibatches, _ in self.draw_batches(range(steps)):
            yield torch.cat([x for x, _ in minibatches])

    def __deepcopy__(self, memo: object) -> Self:
        """An algorithm may keep its view. Its copies belong to the same run."""
        return self
