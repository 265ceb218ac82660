"""What an algorithm is."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, ClassVar, Protocol, Self

import torch
from torch import Tensor, nn

from domainbed_drm.core.catalogue import DatasetInfo
from domainbed_drm.core.errors import InputError
from domainbed_drm.core.hparams import Hparam, Hparams, Values, above, at_least, between, one_of
from domainbed_drm.core.variants import Variant
from domainbed_drm.networks.backbone import IMAGE_SIZE, check_backbone_name, refuse_contradictions
from domainbed_drm.runtime.copying import copy_of
from domainbed_drm.runtime.run_view import RunView

Minibatches = Sequence[tuple[Tensor, Tensor]]
Unlabeled = Sequence[Tensor] | None
Metrics = dict[str, Any]  # floats or detached 0-d tensors

OPTIMIZERS = {"adam": torch.optim.Adam, "adamw": torch.optim.AdamW, "sgd": torch.optim.SGD}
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
    kept: Tensor | None = None  # what `infer_split` needs of these samples, a row for each


@dataclass
class SplitRule:
    """What an algorithm has made of a whole split's inputs."""

    variants: Callable[[Tensor], dict[str, Tensor]]  # from a batch's `kept` to each variant's logits
    diagnostics: dict[str, float] = field(default_factory=dict)


class Predictor(Protocol):
    def predict(self, x: Tensor) -> Tensor: ...


class _UnlessSubmodule:
    """A method that gives way to a submodule of its name, which torch would hide behind a plain method."""

    def __init__(self, method: Callable[..., Any]):
        self.method = method

    def __get__(self, module: nn.Module | None, cls: type) -> Any:
        own = None if module is None else module._modules.get(self.method.__name__)
        return self.method.__get__(module, cls) if own is None else own


class Trainable(nn.Module):
    """What a run calls. A class from elsewhere, such as one of DomainBed's, gets these defaults mixed in."""

    ENCODER_PER_DOMAIN: ClassVar[bool] = False
    FITS_ONCE: ClassVar[bool] = False  # true of a FitsOnce, whose `fit` takes the place of all steps
    HAS_LINEAR_HEAD: ClassVar[bool] = True  # False: it runs without the adapters that need one
    READS_BLOCKS: ClassVar[bool] = False  # of its backbone, so a sweep first sees that they can be found
    RECOMMENDED_VARIANTS: ClassVar[int] = 0  # each has a best model of its own, which takes disk
    RESUMABLE: ClassVar[bool] = True  # False: an interrupted run starts again
    VIEWS: ClassVar[int] = 1  # with more, `update` gets inputs as (samples, views, …), each augmented on its own

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return copy_of(self, memo)

    def setup(self, run: RunView) -> None:
        """Called before the first step, and before saved state is loaded. It knows the steps, classes and sources."""

    def update(self, minibatches: Minibatches, unlabeled: Unlabeled = None) -> Metrics:
        """One step on an (x, y) pair from each source domain. `unlabeled` comes with domain adaptation."""
        raise NotImplementedError(f"{type(self).__name__} has no update")

    def predict(self, x: Tensor) -> Tensor:
        """Logits, of shape (samples, classes)."""
        raise NotImplementedError(f"{type(self).__name__} has no predict")

    def predict_with_weights(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Logits, and the weights of the heads that gave them, as (heads, samples). `Model.classify` shows both."""
        return self.predict(x), torch.empty(0, len(x))

    @_UnlessSubmodule
    def features(self, x: Tensor) -> Tensor:
        """What the last linear layer gets, as (samples, features). If several get other inputs, these are joined."""
        return joined_inputs(output_layer_inputs(self, x))

    def infer(self, x: Tensor) -> Prediction:
        """What the evaluator calls. Override it to offer variants or diagnostics."""
        return Prediction(self.predict(x))

    def calibrate(self, sources: Sequence[Iterable[Tensor]]) -> None:
        """Called before each evaluation, with batches of each source's training inputs. It must train nothing."""

    def describe_variants(self) -> list[Variant]:
        """What the variants are, in the order of the tables."""
        return []

    def observe_validation(self, sources: Sequence[Iterable[Tensor]]) -> None:
        """Called at each evaluation, with the batches that `infer` kept of each source's validation split."""

    def infer_split(self, kept: Iterable[Tensor], source: int | None) -> SplitRule:
        """Variants that need all of a split. `source` says which source domain it is from, if any."""
        raise NotImplementedError(f"{type(self).__name__} keeps tensors in infer, and has no infer_split")

    def adopt_new_variants(self) -> None:
        """Called on a saved model that is to be scored again, before `calibrate`. Plugins may have come since."""

    def output_layers(self) -> list[nn.Linear]:
        """The linear layers whose mean gives the logits, for adapters. By default, the last of `classifier`."""
        classifier = dict(self.named_children()).get("classifier")
        if classifier is None:
            raise InputError(f"{type(self).__name__} has no `classifier`; give it an output_layers method")
        return [last_linear(classifier)]

    def eval_batch_size(self, proposed: int) -> int:
        return 64  # DomainBed's, on which a prediction may depend


class Algorithm(Trainable):
    """Subclasses write `update` and `predict`, and keep their state in parameters, buffers and optimizers."""

    HPARAMS: ClassVar[dict[str, Hparam]] = {
        "lr": LEARNING_RATE,
        "weight_decay": WEIGHT_DECAY,
        "optimizer": Hparam("adam", check=one_of(*OPTIMIZERS)),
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
        "linear_encoder": Hparam(False),
        "backbone_weights": Hparam(""),
        "freeze_backbone": Hparam(False),
        "scale_features": Hparam(True),
        "image_size": Hparam(IMAGE_SIZE, check=between(14, 1024)),
        "resnet18": Hparam(False),
        "resnet50_augmix": Hparam(False),
        "resnet_dropout": DROPOUT,
        "freeze_bn": Hparam(True),
    }
    MIN_BATCH_SIZE: ClassVar[int] = 1

    def __init__(self, input_shape: Sequence[int], num_classes: int, num_domains: int, hparams: Mapping[str, Any]):
        super().__init__()
        self.hparams: Hparams = Values(type(self), hparams)

    def eval_batch_size(self, proposed: int) -> int:
        """Override it where a prediction depends on the rest of its batch."""
        return proposed

    @classmethod
    def begins_at(cls, hparams: Mapping[str, Any]) -> int:
        """The step at which the method takes its final form. Halving spares a draw that has yet to reach it."""
        return 0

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
def evaluating(module: object) -> Iterator[None]:
    """No gradients and, for a torch module, evaluation mode. Afterwards it has the mode that it had."""
    with torch.no_grad(), ExitStack() as afterwards:
        if isinstance(module, nn.Module):
            afterwards.callback(module.train, module.training)
            module.eval()
        yield


def entropy(logits: Tensor) -> Tensor:
    """Of the softmax over the last axis, in nats. In double precision, since confident heads differ late."""
    return torch.special.entr(logits.double().softmax(dim=-1)).sum(dim=-1)


def output_layer_inputs(model: Trainable, x: Tensor) -> list[Tensor]:
    """What each of the `output_layers` gets while the model predicts."""
    return traced(model, model.predict, x)[0]


def joined_inputs(inputs: Sequence[Tensor]) -> Tensor:
    distinct = {(own.data_ptr(), own.shape): own for own in inputs}
    return torch.cat(list(distinct.values()), dim=1)


def traced(model: Trainable, predict: Callable[[Tensor], Tensor], x: Tensor) -> tuple[list[Tensor], Tensor]:
    """What each of the `output_layers` gets during `predict`, and what that gives."""
    layers = model.output_layers()
    found: dict[nn.Module, Tensor] = {}
    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(lambda own, inputs: found.update({own: inputs[0]})))
        logits = predict(x)
    if any(layer not in found for layer in layers):
        raise InputError(f"{type(model).__name__}.predict doesn't use the layers that its output_layers names")
    return [found[layer] for layer in layers], logits


def last_linear(head: nn.Module) -> nn.Linear:
    *_, last = head.modules()
    if not isinstance(last, nn.Linear):
        raise InputError(f"this needs a model whose last layer is linear, and here that is a {type(last).__name__}")
    return last


def as_class_logits(logits: Tensor, samples: int) -> Tensor:
    """Checks the shape (variants, samples, classes). One logit for two classes becomes two."""
    if logits.dim() != 3 or logits.shape[1] != samples:
        raise ValueError(f"predict must give (samples, classes), and gave {tuple(logits.shape[1:])}")
    return torch.cat([torch.zeros_like(logits), logits], dim=2) if logits.shape[2] == 1 else logits
