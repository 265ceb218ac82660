"""Whether a run could start, found out without training."""

import copy
from contextlib import nullcontext

import torch

from domainbed_drm.algorithms.building import Blueprint
from domainbed_drm.core.files import check_writable
from domainbed_drm.core.registry import ADAPTERS, ALGORITHMS
from domainbed_drm.core.spec import RunSpec
from domainbed_drm.networks import Featurizer
from domainbed_drm.networks.pretrained import architecture_only
from domainbed_drm.runtime.randomness import side_stream
from domainbed_drm.training.data import open_data


def check_readiness(spec: RunSpec, *, fetch_weights: bool) -> int:
    """Raise InputError for missing or faulty data or weights. Returns the encoder's size in bytes."""
    hparams = spec.space().for_run(spec.hparams_seed, spec.trial_seed)
    with side_stream(spec.seed), nullcontext() if fetch_weights else architecture_only():
        data = open_data(spec, hparams)
        if data.frozen and data.preprocessing and not any(spec.cache_path.glob("features/*.array")):
            check_writable(spec.cache_path, "cache folder (--cache_dir)")
        if fetch_weights:
            data.check_images()
        encoder = Featurizer(data.input_shape, hparams)
    return sum(tensor.nbytes for tensor in encoder.state_dict().values())


def check_adapters(spec: RunSpec) -> None:
    """Raise InputError for an adapter that doesn't suit the algorithm."""
    hparams = spec.space().for_run(spec.hparams_seed, spec.trial_seed)
    with side_stream(spec.seed), architecture_only():
        data = open_data(spec, hparams)
        sizes = data.input_shape, len(data.classes), len(spec.sources)
        algorithm = Blueprint(ALGORITHMS[spec.algorithm], *sizes, hparams, spec.steps).build().algorithm
        with torch.no_grad():
            for name in spec.adapters:
                ADAPTERS[name](copy.deepcopy(algorithm).eval(), dict(hparams))
