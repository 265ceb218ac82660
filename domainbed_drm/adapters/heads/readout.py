"""One pass of samples through a model, which gives all that a head is fitted to."""

import math
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import closing
from itertools import chain
from pathlib import Path
from typing import NamedTuple, TypeGuard

import torch
from torch import Tensor

from domainbed_drm.adapters.base import Sources
from domainbed_drm.adapters.heads.blocks import UNKNOWN, Block, joined
from domainbed_drm.adapters.heads.summary import Summary, summarise
from domainbed_drm.algorithms.base import Trainable, as_class_logits, joined_inputs, traced
from domainbed_drm.algorithms.drm.model import DRM
from domainbed_drm.core.errors import InputError
from domainbed_drm.runtime.kept_batches import KeptBatches

BLOCK_SAMPLES = 2048
SOURCE_SAMPLES, SOURCE_SAMPLES_IN_CLASS = 4096, 32  # of all training splits, and again of all validation splits
MOST_FEATURES = 8192  # the covariance grows with the square


class SourceSample(NamedTuple):
    summary: Summary
    training: list[Block]  # one for each source


class Target(NamedTuple):
    weights: Tensor  # of the model's heads
    blocks: list[Block]


def check_readable(model: Trainable) -> None:
    width = max(layer.in_features for layer in model.output_layers())
    if width > MOST_FEATURES:
        raise InputError(f"a head for the target takes at most {MOST_FEATURES:,} features, and here are {width:,}")


def has_heads(model: Trainable) -> TypeGuard[DRM]:
    return isinstance(model, DRM) and model.predicts_by_weights


def read(model: Trainable, x: Tensor, labels: Tensor | None = None) -> Block:
    """On the CPU, with the logits as (samples, heads, classes). Only DRM's family has more than one head."""
    inputs, logits = traced(model, model.head_logits if has_heads(model) else lambda x: model.predict(x)[None], x)
    z, logits = joined_inputs(inputs), as_class_logits(logits, len(x)).transpose(0, 1)
    if z.dim() != 2 or len(z) != len(x):
        raise InputError(f"the last linear layer of {type(model).__name__} must get one row for each sample")
    labels = torch.full((len(x),), UNKNOWN) if labels is None else labels.cpu()
    return Block(z.float().cpu(), logits.float().cpu(), labels)


def weighed(block: Block, weights: Tensor) -> Block:
    return block._replace(logits=weights @ block.logits)


def read_sources(model: Trainable, sources: Sources) -> SourceSample:
    """The first samples of each split, which is shuffled."""
    most = math.ceil(max(SOURCE_SAMPLES, SOURCE_SAMPLES_IN_CLASS * sources.num_classes) / len(sources.training))
    training, validation = (
        [next(_blocks(model, split, most)).finite() for split in splits]
        for splits in (sources.training, sources.validation)
    )
    return SourceSample(summarise(training, validation), training)


def read_target(model: Trainable, batches: Iterable[Tensor]) -> Target:
    """On DRM the logits are those of `mix`. Until its weights are known, those of many heads wait in a file."""
    features = []
    with closing(KeptBatches(Path(tempfile.gettempdir()))) as by_head:
        for block in _blocks(model, ((x, None) for x in batches), BLOCK_SAMPLES):
            features.append(block.z)
            by_head.append(block.logits)
        if not features:
            raise InputError("adapt needs at least one input")
        weights = model.mixture_weights(by_head).float().cpu() if has_heads(model) else torch.ones(1)
        pairs = zip(features, by_head, strict=True)
        return Target(weights, [Block(z, weights @ own, torch.full((len(z),), UNKNOWN)) for z, own in pairs])


def with_labelled(model: Trainable, target: Target, labelled: Iterable[tuple[Tensor, Tensor]]) -> Target:
    further = (weighed(read(model, x, y), target.weights) for x, y in labelled)
    return target._replace(blocks=list(chain(target.blocks, further)))


def _blocks(model: Trainable, batches: Iterable[tuple[Tensor, Tensor | None]], size: int) -> Iterator[Block]:
    """Each has at least `size` samples, but for the last."""
    waiting, count = [], 0
    for x, y in batches:
        waiting.append(read(model, x, y))
        count += len(x)
        if count >= size:
            yield joined(waiting)
            waiting, count = [], 0
    if waiting:
        yield joined(waiting)
