"""Whether a run could start, found out without training."""

from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import replace

import numpy as np

from domainbed_drm.adapters.base import build_adapter
from domainbed_drm.core.registry import ADAPTERS, HOOKS, dataset_class
from domainbed_drm.core.spec.run_spec import RunSpec
from domainbed_drm.core.store.files import check_writable
from domainbed_drm.networks import Featurizer
from domainbed_drm.networks.pretrained import architecture_only, refuse_partial_patches
from domainbed_drm.runtime.randomness import side_stream
from domainbed_drm.training.batches.run_data import open_data, report_on_data
from domainbed_drm.training.batches.sampling import refuse_equal_views
from domainbed_drm.training.batches.splits import make_splits
from domainbed_drm.training.learner import blueprint_of


def check_readiness(spec: RunSpec, *, fetch_weights: bool) -> int:
    """Raise InputError for missing or faulty data or weights. Returns the encoder's size in bytes."""
    hparams = spec.space().for_run(spec.hparams_seed, spec.trial_seed)
    with side_stream(spec.seed), nullcontext() if fetch_weights else architecture_only():
        data = open_data(spec, hparams)
        if data.frozen and data.preprocessing and not any(spec.cache_path.glob("features/*.array")):
            check_writable(spec.cache_path, "cache folder (--cache_dir)")
        if fetch_weights:
            data.check_images()
        report_on_data(spec, find_leaks=fetch_weights or not data.preprocessing)  # that would read every image
        encoder = Featurizer(data.input_shape, hparams)
    refuse_partial_patches(encoder, data.input_shape)
    return sum(tensor.nbytes for tensor in encoder.state_dict().values())


def check_held_out(spec: RunSpec, held_out: Iterable[tuple[int, ...]]) -> None:
    """Raise InputError if dropping the copies of any of these domains leaves a source too small."""
    if spec.dataset_options.get("duplicates") == "drop":
        ties = dataset_class(spec.dataset, spec.dataset_options).TIES
        for test_envs in held_out if ties.copies.any() else ():
            make_splits(replace(spec, test_envs=test_envs), np.bincount(ties.domains).tolist(), ties=ties)


def check_method(spec: RunSpec) -> None:
    """Raise InputError for data, a backbone, a hook or an adapter that doesn't suit the algorithm."""
    hparams = spec.space().for_run(spec.hparams_seed, spec.trial_seed)
    with side_stream(spec.seed), architecture_only():
        data = open_data(spec, hparams)
        algorithm = blueprint_of(spec, hparams, data).build().algorithm
        refuse_equal_views(spec, hparams, data, algorithm.VIEWS)
        for name in spec.hooks:
            HOOKS[name](algorithm, dict(hparams)).close()
        for name in spec.adapters:
            build_adapter(ADAPTERS[name], algorithm, hparams)
