"""A model as one module of tensor operations, for torch.export and ONNX."""

import copy
from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from domainbed_drm.adapters.heads.formulas import Head
from domainbed_drm.adapters.heads.readout import has_heads
from domainbed_drm.algorithms.base import Trainable, as_class_logits
from domainbed_drm.algorithms.drm.weighting import combine
from domainbed_drm.algorithms.scikit_learn_heads import StoredEstimator
from domainbed_drm.core.errors import InputError
from domainbed_drm.networks.frozen import FrozenNeck
from domainbed_drm.serving.calibration import Calibration


class PlainModule(nn.Module):
    """From prepared inputs to logits. No `len` of a tensor may occur here, since that would fix the batch's size."""

    shift: Tensor
    head_weights: Tensor

    def __init__(self, algorithm: Trainable, calibration: Calibration, fitted: Mapping[str, Any] | None, x: Tensor):
        """`fitted` is the head for the target, as a model file holds it, and `x` is any batch."""
        super().__init__()
        if any(isinstance(module, StoredEstimator) for module in algorithm.modules()):
            raise InputError(f"{type(algorithm).__name__} predicts through scikit-learn, which no torch module can do")
        if has_heads(algorithm) and algorithm.choice.scope == "batch" and not (fitted or algorithm.is_mixed):
            raise InputError("under the scope batch a prediction depends on other samples; use sample, or adapt first")
        self.algorithm = _with_backbone(algorithm)
        self.temperature, self.has_head = calibration.temperature, fitted is not None
        self.register_buffer("shift", calibration.shift.clone())
        if fitted:
            self.register_buffer("head_weights", fitted["weights"].clone())
            for name, value in fitted["head"].items():
                self.register_buffer(f"head_{name}", torch.as_tensor(value).clone())
        self.to(x.device).eval().requires_grad_(False)
        if fitted:  # DRM's heads share their input, and a tensor has no address to show that by during an export
            inputs, _ = self._traced(x)
            self.distinct = list({(own.data_ptr(), own.shape): place for place, own in inputs.items()}.values())

    def forward(self, x: Tensor) -> Tensor:
        if not self.has_head:
            return self.temperature * self._shifted(self.algorithm.predict(x))
        inputs, logits = self._traced(x)
        head = Head(*(getattr(self, f"head_{name}") for name in Head._fields))
        return head(torch.cat([inputs[place] for place in self.distinct], dim=1), self._shifted(logits))

    def _traced(self, x: Tensor) -> tuple[dict[int, Tensor], Tensor]:
        """What each output layer gets, and the logits. They go by place, since an export puts proxies for layers."""
        algorithm, inputs = self.algorithm, {}

        def keep(place: int, layer: nn.Module, given: tuple[Tensor, ...]) -> None:
            inputs[place] = given[0]

        with ExitStack() as hooks:
            for place, layer in enumerate(algorithm.output_layers()):
                hooks.enter_context(layer.register_forward_pre_hook(partial(keep, place)))
            if has_heads(algorithm):
                logits = combine(algorithm.head_logits(x), self.head_weights[:, None])
            else:
                logits = algorithm.predict(x)
        return dict(sorted(inputs.items())), logits

    def _shifted(self, logits: Tensor) -> Tensor:
        return as_class_logits(logits[None], logits.shape[0])[0] + self.shift


def _with_backbone(algorithm: Trainable) -> Trainable:
    """A copy in which a frozen backbone is a submodule, so that its weights are exported and moved with the rest."""
    twin = copy.deepcopy(algorithm)
    necks: list[Any] = [module for module in twin.modules() if isinstance(module, FrozenNeck) and module.backbone]
    for neck, encoder in zip(necks, copy.deepcopy([neck.backbone.encoder for neck in necks]), strict=True):
        neck.backbone = encoder
    return twin
