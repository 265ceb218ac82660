"""`--eval selected`: the models that are some variant's best so far, and whose test split has yet to be scored."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from domainbed_drm.algorithms.base import Trainable
from domainbed_drm.core.hparams import Hparams
from domainbed_drm.core.variants import Variant
from domainbed_drm.runtime.module_state import load_weights, set_numbers
from domainbed_drm.runtime.randomness import side_stream
from domainbed_drm.training.evaluation.head_scorer import adapter_scorers
from domainbed_drm.training.evaluation.scorers import AlgorithmScorer, ModelScorer, Scorer
from domainbed_drm.training.evaluation.split_reader import SplitReader

MOST_WAITING = 3  # of earlier steps; each takes memory and disk, and DRM has dozens of variants


@dataclass(frozen=True)
class WaitingModel:
    step: int
    hook: str  # the name of a hook's model, or empty for the algorithm
    variants: list[str]  # those whose best step this is
    weights: dict[str, Any]
    numbers: dict[str, Any]
    chosen: dict[str, Hparams]  # by variant: the values that validation chose for an adapter

    def scorers(self, reader: SplitReader, like: Trainable, hparams: Hparams) -> list[Scorer]:
        """Those that its variants need, as they were at its step."""
        with side_stream(0):
            model = copy.deepcopy(like)
        load_weights(model, self.weights)
        set_numbers(model, self.numbers)
        reader = replace(reader, step=self.step)
        if self.hook:
            return [ModelScorer(reader, Variant(self.hook), model)]
        scorers, others = [], set(self.variants)
        for scorer in adapter_scorers(reader, {name: name for name in reader.spec.adapters}, model, hparams):
            if others & scorer.variants.keys():
                scorer.chosen = self.chosen
                scorers.append(scorer)
                others -= scorer.variants.keys()
        return [AlgorithmScorer(reader, model), *scorers] if others else scorers


def still_best(waiting: Sequence[WaitingModel], improved: Mapping[str, float]) -> list[WaitingModel]:
    """What is left of them, now that these variants have a better step."""
    left = [replace(own, variants=[name for name in own.variants if name not in improved]) for own in waiting]
    return [own for own in left if own.variants]
