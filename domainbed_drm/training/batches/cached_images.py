"""What is the same in every job comes from the cache: a frozen backbone's features, or else decoded images."""

from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import astuple
from functools import partial
from pathlib import Path
from typing import TypeGuard

import numpy as np
import torch

from domainbed_drm.core.errors import InputError, log, note
from domainbed_drm.core.plugins.loading import entry_digest, patches_digest
from domainbed_drm.core.spec.run_spec import RunSpec
from domainbed_drm.core.store.files import make_folder
from domainbed_drm.core.store.locks import Busy
from domainbed_drm.datasets.base import Batch, Domain, TensorDomain
from domainbed_drm.datasets.images.content import content_digest
from domainbed_drm.datasets.images.domain import ImageDomain
from domainbed_drm.datasets.images.index import DomainFiles
from domainbed_drm.networks.frozen import FrozenBackbone
from domainbed_drm.training.batches.array_cache import CachedArray, make_room
from domainbed_drm.training.batches.loader import Loader
from domainbed_drm.training.batches.run_data import RunData


def use_cache(spec: RunSpec, data: RunData, device: torch.device, workers: int) -> None:
    if data.frozen or (spec.image_cache_gb and any(map(is_cacheable, data.domains))):
        with closing(Loader(data.domains, device, workers)) as images:
            if data.frozen:
                code = entry_digest("datasets", spec.dataset)
                data.domains = [*feature_domains(images, data.frozen, spec.cache_path, code)]
            else:
                attach_pixels(images, spec.cache_path, spec.image_cache_gb)


def feature_domains(
    loader: Loader, backbone: FrozenBackbone, cache_dir: Path, dataset_code: str = ""
) -> list[TensorDomain]:
    def encoded(index: int) -> Iterator[Batch]:
        size = 128 if loader.device.type == "cuda" else 8
        for x, y in loader.in_order(index, np.arange(len(loader.domains[index])), size, ("features", index)):
            yield backbone(x).cpu(), y.cpu()

    def compute(index: int, files: DomainFiles) -> Iterator[np.ndarray]:
        note("computing the frozen features of %s (%s images), once for all runs", files.name, f"{len(files.paths):,}")
        return (features.numpy() for features, _ in encoded(index))

    def convert(index: int, wait: bool) -> TensorDomain:
        domain = loader.domains[index]
        if not isinstance(domain, ImageDomain):  # a plugin's samples may depend on the seed, so none are kept
            return TensorDomain(*map(torch.cat, zip(*encoded(index), strict=True)))
        key = [content_digest(domain.files, cache_dir), backbone.digest, astuple(domain.preprocessing)]
        key += filter(None, [entry_digest("backbones", backbone.encoder.name), patches_digest(), dataset_code])
        cached = CachedArray(cache_dir / "features", key, (len(domain), backbone.n_outputs), np.float32)
        features = cached.get(partial(compute, index, domain.files), wait=wait)
        return TensorDomain(torch.from_numpy(features), torch.from_numpy(domain.targets))

    # First those that no other job is computing, the largest first, so that parallel jobs share the work.
    converted = {}
    for wait in (False, True):
        for index in sorted(range(len(loader.domains)), key=lambda index: -len(loader.domains[index])):
            if index not in converted:
                with suppress(Busy):
                    converted[index] = convert(index, wait)
    return [converted[index] for index in range(len(loader.domains))]


def is_cacheable(domain: Domain) -> TypeGuard[ImageDomain]:
    return type(domain) is ImageDomain and domain.reads_alike


def attach_pixels(loader: Loader, cache_dir: Path, most_gb: float) -> None:
    """Give each domain that fits its `pixels`. The others go on being decoded, with the same results."""
    folder = cache_dir / "images"

    def decoded(index: int) -> Iterator[np.ndarray]:
        return (pixels.numpy() for pixels in loader.stored_in_order(index))

    def do_without(reason: object) -> None:
        log.warning("images are decoded each time they are read, which is slower: %s", reason)

    try:
        make_folder(folder, "cache folder (--cache_dir)")
    except InputError as error:
        return do_without(error)
    for index, domain in enumerate(loader.domains):
        if not is_cacheable(domain):
            continue
        side = domain.preprocessing.size
        shape = (len(domain), 3, side, side)
        try:
            if np.prod(shape) <= most_gb * 1e9:
                key = [content_digest(domain.files, cache_dir), domain.preprocessing.as_viewed]
                cached = CachedArray(folder, key, shape, np.uint8)
                if cached.path.exists() or make_room(folder, cached.nbytes, most_gb * 1e9):
                    domain.pixels = torch.from_numpy(cached.get(partial(decoded, index)))
                    continue
            do_without(f"{domain.files.name} needs {np.prod(shape) / 1e9:.2g} GB more in {folder} (--image_cache_gb)")
        except OSError as error:
            do_without(error)
