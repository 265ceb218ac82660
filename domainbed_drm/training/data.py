"""A run's dataset, opened and split."""

from dataclasses import dataclass

import numpy as np

from domainbed_drm.core.errors import InputError
from domainbed_drm.core.files import digest_of
from domainbed_drm.core.hparams import Hparams
from domainbed_drm.core.scoring_spec import ScoringSpec
from domainbed_drm.core.spec import RunSpec
from domainbed_drm.datasets import get_dataset_class
from domainbed_drm.datasets.base import Domain, as_domain
from domainbed_drm.datasets.images.decoding import refuse_faulty
from domainbed_drm.datasets.images.domain import ImageDomain, Preprocessing
from domainbed_drm.networks.backbone import IMAGE_SIZE, Backbone
from domainbed_drm.networks.frozen import FrozenBackbone, frozen_backbone
from domainbed_drm.networks.pretrained import refuse_partial_patches
from domainbed_drm.training.splits import Split, make_splits


@dataclass
class RunData:
    domains: list[Domain]
    splits: list[Split]
    image_shape: tuple[int, ...]
    classes: list[str]
    preprocessing: Preprocessing | None  # for image files
    frozen: FrozenBackbone | None
    is_light: bool  # whether the network that trains is an MLP
    groups_digest: str  # of a manifest's group column, which the dataset's digest leaves out

    @property
    def input_shape(self) -> tuple[int, ...]:
        """What the algorithm is built on."""
        return (self.frozen.n_outputs,) if self.frozen else self.image_shape

    def check_images(self) -> None:
        refuse_faulty(
            [path for domain in self.domains if isinstance(domain, ImageDomain) for path in domain.files.paths]
        )

    def split(self, domain: int, part: str) -> Split:
        return next(split for split in self.splits if (split.domain, split.part) == (domain, part))


def open_data(spec: RunSpec, hparams: Hparams) -> RunData:
    """Lists samples and finds mistakes, but decodes no image."""
    backbone = Backbone.of(hparams)
    given = hparams | ({"data_augmentation": False} if backbone.frozen else {})
    dataset = get_dataset_class(spec.dataset)(spec.data_dir, list(spec.test_envs), given)
    for attribute in ("input_shape", "num_classes"):
        if not hasattr(dataset, attribute):
            raise InputError(f"the dataset {spec.info.name} has no {attribute}")
    domains = [as_domain(dataset[index]) for index in range(len(spec.info.domains))]
    shape = tuple(int(side) for side in dataset.input_shape)
    if hparams.get("image_size", IMAGE_SIZE) not in (IMAGE_SIZE, shape[-1]):
        raise InputError(f"image_size doesn't apply to {spec.info.name}, whose inputs have the shape {shape}")
    classes = [str(name) for name in getattr(dataset, "classes", ())]
    if len(classes) != dataset.num_classes:
        classes = [str(label) for label in range(dataset.num_classes)]
    groups = [_group_numbers(domain) for domain in domains]
    splits = make_splits(spec, [len(domain) for domain in domains], groups)
    frozen = frozen_backbone(backbone, shape) if backbone.frozen else None
    if frozen and not isinstance(spec, ScoringSpec):
        refuse_partial_patches(frozen.encoder, shape)
    preprocessing = domains[0].preprocessing if isinstance(domains[0], ImageDomain) else None
    # Only of the user's files: a plugin's groups may depend on the seed.
    own_groups = [numbers.tolist() for numbers in groups if numbers is not None and spec.info.digest]
    digest = digest_of(own_groups)[:8] if own_groups else ""
    is_light = Backbone.of(hparams, shape).is_light
    return RunData(domains, splits, shape, classes, preprocessing, frozen, is_light, digest)


def _group_numbers(domain: Domain) -> np.ndarray | None:
    if domain.sample_groups is None:
        return None
    groups = np.asarray(domain.sample_groups)
    if groups.shape != (len(domain),):
        raise InputError(f"a domain of {len(domain):,} samples has sample_groups of the shape {groups.shape}")
    return np.unique(groups, return_inverse=True)[1]
