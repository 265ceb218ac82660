"""With `freeze_backbone`, domains of images become domains of features, computed once."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import astuple
from functools import partial
from pathlib import Path

import numpy as np
import torch

from domainbed_drm.datasets.base import TensorDomain
from domainbed_drm.datasets.images import ImageDomain
from domainbed_drm.errors import note
from domainbed_drm.locks import Busy
from domainbed_drm.networks.frozen import FrozenBackbone
from domainbed_drm.training.cache import CachedArray, content_digest
from domainbed_drm.training.loader import Batch, Loader


def feature_domains(loader: Loader, backbone: FrozenBackbone, cache_dir: Path) -> list[TensorDomain]:
    def encoded(index: int) -> Iterator[Batch]:
        size = 128 if loader.device.type == "cuda" else 8
        for x, y in loader.in_order(index, np.arange(len(loader.domains[index])), size, ("features", index)):
            yield backbone(x).cpu(), y.cpu()

    def compute(index: int) -> Iterator[np.ndarray]:
        files = loader.domains[index].files
        note("computing the frozen features of %s (%s images), once for all runs", files.name, f"{len(files.paths):,}")
        return (features.numpy() for features, _ in encoded(index))

    def convert(index: int, wait: bool) -> TensorDomain:
        domain = loader.domains[index]
        if not isinstance(domain, ImageDomain):  # a plugin's samples may depend on the seed, so none are kept
            return TensorDomain(*map(torch.cat, zip(*encoded(index), strict=True)))
        key = [content_digest(domain.files, cache_dir), backbone.digest, astuple(domain.preprocessing)]
        cached = CachedArray(cache_dir / "features", key, (len(domain), backbone.n_outputs), np.float32)
        features = cached.get(partial(compute, index), wait=wait)
        return TensorDomain(torch.from_numpy(features), torch.from_numpy(domain.targets))

    # First those that no other job is computing, the largest first, so that parallel jobs share the work.
    converted = {}
    for wait in (False, True):
        for index in sorted(range(len(loader.domains)), key=lambda index: -len(loader.domains[index])):
            if index not in converted:
                with suppress(Busy):
                    converted[index] = convert(index, wait)
    return [converted[index] for index in range(len(loader.domains))]
