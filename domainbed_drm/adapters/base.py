"""What an adapter is."""

from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

from torch import Tensor

from domainbed_drm.algorithms.base import Trainable
from domainbed_drm.core.hparams import Hparam, defaults_of


class Adapter:
    """Built anew for each split, on a copy of the model that is in evaluation mode. It never sees a label."""

    HPARAMS: ClassVar[dict[str, Hparam]] = {}
    BATCH_SIZE: ClassVar[int] = 32  # fixed, since a method that learns as it goes depends on it

    def __init__(self, model: Trainable, hparams: Mapping[str, Any]):
        self.model = model
        self.hparams = defaults_of(type(self)) | dict(hparams)

    def fit(self, batches: Iterable[Tensor]) -> None:
        """A look at all the split's inputs, before any is predicted."""

    def predict(self, x: Tensor) -> Tensor:
        """Logits. It may keep state; gradients need `torch.enable_grad()`."""
        return self.model.predict(x)
