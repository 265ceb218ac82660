"""What an algorithm is."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from domainbed_drm.datasets.catalogue import DatasetInfo
from domainbed_drm.errors import InputError
from domainbed_drm.hparams import Hparam, Hparams, above, at_least, between, declared_hparams
from domainbed_drm.networks.backbone import IMAGE_SIZE, check_backbone_name, refuse_contradictions

Minibatches = Sequence[tuple[Tensor, Tensor]]
Unlabeled = Sequence[Tensor] | None
Metrics = dict[str, Any]  # floats or detached 0-d tensors

LEARNING_RATE = Hparam(
    5e-5,
    lambda r: 10 ** r.uniform(-5, -3.5),
    check=above(0),
    small_images=Hparam(1e-3, lambda r: 10 ** r.uniform(-4.5, -2.5)),
)
WEIGHT_DECAY = Hparam(0.0, lambda r: 10 ** r.uniform(-6, -2), check=at_least(0), small_images=Hparam(0.0))
DROPOUT = Hparam(0.0, lambda r: r.choice([0.0, 0.1, 0.5]), check=between(0, 1))


@dataclass
class Prediction:
    """All that one forward pass gives."""

    logits: Tensor
    variants: dict[str, Tensor] = field(default_factory=dict)  # other logits for the same samples
    diagnostics: dict[str, Tensor] = field(default_factory=dict)  # a number for each sample
    same_as: str = ""  # the variant name that describes `logits`, if there is one


class Algorithm(nn.Module):
    """Subclasses write `update` and `predict`, and keep their state in parameters, buffers and optimizers."""

    HPARAMS: ClassVar[dict[str, Hparam]] = {
        "lr": LEARNING_RATE,
        "weight_decay": WEIGHT_DECAY,
        "batch_size": Hparam(
            32,
            lambda r: int(2 ** r.uniform(3, 5.5)),
            check=between(1, 65536),
            small_images=Hparam(64, lambda r: int(2 ** r.uniform(3, 9))),
        ),
        "class_balanced": Hparam(False),
        "data_augmentation": Hparam(True),
        "batched_augmentation": Hparam(False),
        "nonlinear_classifier": Hparam(False),
        "backbone": Hparam("auto", check=check_backbone_name, small_images=Hparam("cnn")),
        "backbone_weights": Hparam(""),
        "freeze_backbone": Hparam(False),
        "image_size": Hparam(IMAGE_SIZE, check=between(14, 1024)),
        "resnet18": Hparam(False),
        "resnet50_augmix": Hparam(False),
        "resnet_dropout": DROPOUT,
        "freeze_bn": Hparam(True),
    }
    MIN_BATCH_SIZE: ClassVar[int] = 1
    ENCODER_PER_DOMAIN: ClassVar[bool] = False
    RESUMABLE: ClassVar[bool] = True  # False: an interrupted run starts again

    def __init__(self, input_shape: Sequence[int], num_classes: int, num_domains: int, hparams: Mapping[str, Any]):
        super().__init__()
        defaults = {name: hparam.default for name, hparam in declared_hparams(type(self)).items()}
        self.hparams: Hparams = defaults | dict(hparams)

    def update(self, minibatches: Minibatches, unlabeled: Unlabeled = None) -> Metrics:
        """One step on an (x, y) pair from each source domain. `unlabeled` comes with domain adaptation."""
        raise NotImplementedError(f"{type(self).__name__} has no update")

    def predict(self, x: Tensor) -> Tensor:
        """Logits, of shape (samples, classes)."""
        raise NotImplementedError(f"{type(self).__name__} has no predict")

    def infer(self, x: Tensor) -> Prediction:
        """What the evaluator calls. Override it to offer variants or diagnostics."""
        return Prediction(self.predict(x))

    def calibrate(self, sources: Sequence[Iterable[Tensor]]) -> None:
        """Called before each evaluation, with batches of each source's training inputs."""

    def eval_batch_size(self, proposed: int) -> int:
        """Override it where a prediction depends on the rest of its batch."""
        return proposed

    @classmethod
    def check_hparams(cls, hparams: Mapping[str, Any], dataset: DatasetInfo) -> None:
        """Raise InputError for values that are wrong together. Called before any work starts."""
        if hparams["batch_size"] < cls.MIN_BATCH_SIZE:
            raise InputError(
                f"{cls.__name__} needs a batch_size of at least {cls.MIN_BATCH_SIZE}: "
                f"its penalty is undefined on {hparams['batch_size']} sample from each domain"
            )
        refuse_contradictions(hparams, dataset.small_images)


class UpdateCounter(nn.Module):
    """A count that is saved with the model, yet is read without waiting for the GPU."""

    def __init__(self) -> None:
        super().__init__()
        self.value = 0

    def get_extra_state(self) -> Tensor:
        return torch.tensor(self.value)

    def set_extra_state(self, state: Tensor) -> None:
        self.value = int(state)


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """Evaluation mode without gradients, and afterwards the mode that the module had."""
    was_training = module.training
    module.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        module.train(was_training)


def entropy(logits: Tensor) -> Tensor:
    """Of the softmax over the last axis, in nats. In double precision, since confident heads differ late."""
    return torch.special.entr(logits.double().softmax(dim=-1)).sum(dim=-1)
