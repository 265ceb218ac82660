"""A look at a dataset before training, for the defaults that depend on its size and on its classes."""

import math
from typing import NamedTuple

import numpy as np

from domainbed_drm.core.spec.input_kinds import InputShape
from domainbed_drm.core.spec.run_spec import RunSpec
from domainbed_drm.runtime.randomness import side_stream
from domainbed_drm.training.batches.run_data import open_data

_LABELS_OF_A_DOMAIN = 2000  # a plugin's dataset may have to read a sample for its label
_FEWEST_STEPS = 10  # between evaluations, which would else take most of the time


class Survey(NamedTuple):
    checkpoint_freq: int  # small data overfits within a few passes, so this is once for each pass, or more often
    largest_class: float  # its share of the training samples
    n_classes: int
    validation_sizes: tuple[int, ...]  # by source
    has_rows: bool  # of a table, on which the MLP trains
    training_sizes: tuple[int, ...]  # by source
    batch_size: int
    sample_shape: InputShape
    is_frozen: bool

    @property
    def is_balanced(self) -> bool:
        """Whether naming the largest class every time gets less than 30% of the way from chance to no error."""
        chance = 1 / self.n_classes
        return self.largest_class < chance + 0.3 * (1 - chance)


def survey(spec: RunSpec) -> Survey:
    hparams = spec.space().for_run(spec.hparams_seed, spec.trial_seed)
    with side_stream(spec.start_seed):
        data = open_data(spec, hparams)
    training = [data.split(domain, "in") for domain in spec.sources]
    training_sizes, batch_size = tuple(map(len, training)), hparams.get("batch_size", 1)
    steps_of_a_pass = math.ceil(sum(training_sizes) / (batch_size * len(training)))
    labels = np.concatenate([data.domains[s.domain].labels_at(s.indices[:_LABELS_OF_A_DOMAIN]) for s in training])
    largest_class = np.bincount(labels).max() / len(labels)
    has_rows = len(data.sample_shape) == 1 and data.is_light and "linear_encoder" in hparams
    validation_sizes = tuple(len(data.split(domain, "out")) for domain in spec.sources)
    checkpoint_freq = min(max(steps_of_a_pass, _FEWEST_STEPS), spec.info.checkpoint_freq)
    return Survey(
        checkpoint_freq,
        largest_class,
        len(data.classes),
        validation_sizes,
        has_rows,
        training_sizes,
        batch_size,
        data.sample_shape,
        bool(data.frozen),
    )
