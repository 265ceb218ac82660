"""What is known of each dataset without opening it. Imports no torch, so that tables can name domains."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from domainbed_drm.errors import InputError, unknown
from domainbed_drm.registry import DATASETS

if TYPE_CHECKING:
    from domainbed_drm.hparams import Hparam


@dataclass(frozen=True)
class DatasetInfo:
    name: str
    domains: tuple[str, ...]
    small_images: bool = False
    steps: int = 5001
    checkpoint_freq: int = 100
    batch_size_draw: Callable[[Any], int] | None = None
    own_hparams: Mapping[str, "Hparam"] = field(default_factory=dict)
    digest: str = ""  # of the user's own data, which a name alone doesn't identify

    @property
    def hparams(self) -> Mapping[str, "Hparam"]:
        """Hyperparameters that replace or join an algorithm's."""
        from domainbed_drm.hparams import Hparam

        if self.batch_size_draw:
            return {"batch_size": Hparam(32, self.batch_size_draw)}
        return self.own_hparams


def _entry(name: str, domains: str, **facts: Any) -> tuple[str, DatasetInfo]:
    return name, DatasetInfo(name, tuple(domains.split()), **facts)


# In the order of the tables.
CATALOGUE = dict(
    [
        _entry("Debug28", "0 1 2", small_images=True),
        _entry("Debug224", "0 1 2"),
        _entry("ColoredDigits", "+90% +80% -90%", small_images=True),
        _entry("ColoredMNIST", "+90% +80% -90%", small_images=True),
        _entry("RotatedMNIST", "0 15 30 45 60 75", small_images=True),
        _entry("VLCS", "C L S V", checkpoint_freq=300),
        _entry("PACS", "A C P S", checkpoint_freq=300),
        _entry("OfficeHome", "A C P R", checkpoint_freq=300),
        _entry("TerraIncognita", "L100 L38 L43 L46", checkpoint_freq=300),
        _entry(
            "DomainNet",
            "clip info paint quick real sketch",
            checkpoint_freq=1000,
            batch_size_draw=lambda r: int(2 ** r.uniform(3, 5)),
        ),
        _entry("WILDSCamelyon", "hospital_0 hospital_1 hospital_2 hospital_3 hospital_4"),
        _entry("WILDSFMoW", "region_0 region_1 region_2 region_3 region_4 region_5"),
    ]
)


def is_own_data(reference: str) -> bool:
    return reference.startswith(("folder:", "manifest:"))


def absolute_reference(reference: str) -> str:
    """A reference that means the same in any working folder."""
    kind, _, path = reference.partition(":")
    return f"{kind}:{os.path.abspath(os.path.expanduser(path))}" if is_own_data(reference) and path else reference


def dataset_info(reference: str) -> DatasetInfo:
    """The facts of a registered name, of `folder:PATH` or of `manifest:FILE`."""
    if reference in CATALOGUE:
        return CATALOGUE[reference]
    if is_own_data(reference):
        from domainbed_drm.datasets.own import open_own

        return open_own(reference)[0]
    if reference not in DATASETS:
        if os.sep in reference and os.path.exists(reference):
            kind = "folder" if os.path.isdir(reference) else "manifest"
            raise InputError(f"unknown dataset {reference!r}. For your own data, write {kind}:{reference}")
        raise unknown("dataset", reference, DATASETS)
    cls = DATASETS[reference]
    domains = tuple(str(name) for name in cls.ENVIRONMENTS)
    if len(set(domains)) < max(2, len(domains)):
        raise InputError(f"{reference}.ENVIRONMENTS must name at least two domains, each once")
    return DatasetInfo(
        reference,
        domains,
        small_images=getattr(cls, "SMALL_IMAGES", False),
        steps=getattr(cls, "N_STEPS", DatasetInfo.steps),
        checkpoint_freq=getattr(cls, "CHECKPOINT_FREQ", DatasetInfo.checkpoint_freq),
        own_hparams=getattr(cls, "HPARAMS", {}),
    )
