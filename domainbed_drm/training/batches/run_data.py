"""A run's dataset, opened and split."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from domainbed_drm.core.errors import InputError, log, note
from domainbed_drm.core.hparams import Hparams
from domainbed_drm.core.registry import dataset_class
from domainbed_drm.core.run_folder import RunFolder
from domainbed_drm.core.spec.input_kinds import IMAGES, InputShape
from domainbed_drm.core.spec.run_spec import RunSpec
from domainbed_drm.core.store.files import digest_of
from domainbed_drm.core.store.records import read_records
from domainbed_drm.datasets.base import Domain, FittedDataset, MultipleDomainDataset, as_domain, input_shape_of
from domainbed_drm.datasets.images.benchmark_files import MissingData
from domainbed_drm.datasets.images.decoding import refuse_faulty
from domainbed_drm.datasets.images.domain import ImageDomain, Preprocessing
from domainbed_drm.networks.backbone import IMAGE_SIZE, Backbone
from domainbed_drm.networks.frozen import FrozenBackbone, frozen_backbone
from domainbed_drm.networks.pretrained import refuse_partial_patches
from domainbed_drm.training.batches.cached_texts import cached_vectors
from domainbed_drm.training.batches.splits import Split, make_splits

if TYPE_CHECKING:
    from domainbed_drm.datasets.ties import Ties


@dataclass
class RunData:
    domains: list[Domain]
    splits: list[Split]
    sample_shape: InputShape
    classes: list[str]
    preprocessing: Preprocessing | None  # for image files
    frozen: FrozenBackbone | None
    is_light: bool  # whether the network that trains is an MLP
    groups_digest: str  # of a manifest's group column, which the dataset's digest leaves out
    encoding: Any = None  # for a table, what it has learnt from the training rows

    @property
    def input_shape(self) -> tuple[int, ...]:
        """What the algorithm is built on."""
        return (self.frozen.n_outputs,) if self.frozen else self.sample_shape

    def check_images(self) -> None:
        refuse_faulty(
            [path for domain in self.domains if isinstance(domain, ImageDomain) for path in domain.files.paths]
        )

    def split(self, domain: int, part: str) -> Split:
        return next(split for split in self.splits if (split.domain, split.part) == (domain, part))

    def labels(self, split: Split) -> np.ndarray:
        """A plugin's dataset may have to read each sample for them."""
        return self.domains[split.domain].labels_at(split.indices)


def open_data(spec: RunSpec, hparams: Hparams, device: torch.device | str = "cpu") -> RunData:
    """Lists samples and finds mistakes, but decodes no image."""
    given = hparams | ({"data_augmentation": False} if hparams.get("freeze_backbone") else {})
    cls = dataset_class(spec.dataset, spec.dataset_options)
    dataset = cls(spec.data_dir, list(spec.test_envs), given)
    for attribute in ("input_shape", "num_classes"):
        if not hasattr(dataset, attribute):
            raise InputError(f"the dataset {spec.info.name} has no {attribute}")
    domains = [as_domain(dataset[index]) for index in range(len(spec.info.domains))]
    groups = [_group_numbers(domain) for domain in domains]
    splits = make_splits(spec, [len(domain) for domain in domains], groups, _ties_of(spec, cls))
    training = {split.domain: split.indices for split in splits if split.part == "in" and split.domain in spec.sources}
    encoding = None
    if isinstance(dataset, FittedDataset):
        dataset.embed = partial(cached_vectors, hparams, cache_dir=spec.cache_path, device=device)
        encoding = dataset.fit_inputs(training)
    shape = input_shape_of(dataset, domains[spec.sources[0]])
    backbone = Backbone.of(hparams, shape)
    if hparams.get("image_size", IMAGE_SIZE) not in (IMAGE_SIZE, shape[-1]):
        raise InputError(f"image_size doesn't apply to {spec.info.name}, whose inputs have the shape {shape}")
    classes = [str(name) for name in getattr(dataset, "classes", ())]
    if len(classes) != dataset.num_classes:
        classes = [str(label) for label in range(dataset.num_classes)]
    if shape.kind is IMAGES and not backbone.frozen and spec.fits_once:
        raise InputError(
            f"{spec.algorithm} needs a table, arrays or frozen features, and {spec.info.name} has images. Name a "
            'pretrained "backbone" with "freeze_backbone": true in --hparams, or leave it out of the algorithms'
        )
    frozen = frozen_backbone(backbone, shape) if backbone.frozen else None
    if frozen and not spec.finished_run:
        refuse_partial_patches(frozen.encoder, shape)
    preprocessing = domains[0].preprocessing if isinstance(domains[0], ImageDomain) else None
    # Only of the user's files: a plugin's groups may depend on the seed.
    own_groups = [numbers.tolist() for numbers in groups if numbers is not None and spec.info.digest]
    digest = digest_of(own_groups)[:8] if own_groups else ""
    return RunData(domains, splits, shape, classes, preprocessing, frozen, backbone.is_light, digest, encoding)


def copy_on_disk(spec: RunSpec) -> dict[str, Any]:
    """What a record says of the copy of its dataset, under `data`. Empty if the code alone decides the data."""
    cls = dataset_class(spec.dataset, spec.dataset_options)
    copy = cls.identify_copy(spec.data_dir, spec.cache_path) if issubclass(cls, MultipleDomainDataset) else None
    if not copy:
        return {}
    kept = int(cls.TIES.copies.sum()) if cls.TIES and cls.TIES.duplicates == "keep" else 0
    return {"digest": copy.digest, "differences": list(copy.differences)} | ({"copies": kept} if kept else {})


def report_on_data(spec: RunSpec, *, find_leaks: bool = True) -> None:
    """Says how the data was understood, and warns of what would leak a held-out domain's labels."""
    if spec.info.understanding:
        note("%s", spec.info.understanding)
    cls = dataset_class(spec.dataset, spec.dataset_options)
    if find_leaks and issubclass(cls, MultipleDomainDataset):
        for leak in cls.find_leaks(spec.data_dir, spec.cache_path):
            log.warning("in %s, %s", spec.info.name, leak)


def refuse_other_copy(spec: RunSpec, recorded: Mapping[str, Any] | None, holder: object) -> None:
    """`recorded` is the `data` of a run in `holder`. A finished sweep can still be read where its data isn't."""
    with suppress(MissingData):
        if recorded and recorded["digest"] != copy_on_disk(spec).get("digest", recorded["digest"]):
            where = spec.dataset if spec.info.digest else f"the one in {spec.data_dir}"
            raise InputError(
                f"{holder} was made on another copy of {spec.info.name} than {where}: some samples or their classes "
                "differ. Use the earlier copy, or train anew in another --output_dir"
            )


def _ties_of(spec: RunSpec, cls: type) -> "Ties | None":
    """A saved model is scored on the splits that its run had."""
    ties: Ties | None = cls.TIES if issubclass(cls, MultipleDomainDataset) else None
    if not (ties and spec.finished_run):
        return ties
    record = next(read_records(RunFolder(spec.finished_run).results))
    had = ties.among(record["args"].get("corrections", ()))
    if had and had != set(ties.corrections):
        raise InputError(f"the subjects of {spec.dataset} are no longer those that {spec.finished_run} was split by")
    return ties if had else None


def _group_numbers(domain: Domain) -> np.ndarray | None:
    if domain.sample_groups is None:
        return None
    groups = np.asarray(domain.sample_groups)
    if groups.shape != (len(domain),):
        raise InputError(f"a domain of {len(domain):,} samples has sample_groups of the shape {groups.shape}")
    return np.unique(groups, return_inverse=True)[1]
