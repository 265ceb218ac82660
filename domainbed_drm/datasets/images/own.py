"""The user's own data: `folder:PATH` and `manifest:FILE`."""

from pathlib import Path

from domainbed_drm.core.catalogue import DatasetInfo
from domainbed_drm.core.errors import InputError
from domainbed_drm.core.registry import absolute_reference
from domainbed_drm.core.warm import kept_warm
from domainbed_drm.datasets.images.folders import scan_folder
from domainbed_drm.datasets.images.index import ImageIndex, composed
from domainbed_drm.datasets.images.manifest import read_manifest

CHECKPOINT_FREQ = 300  # as for the benchmarks of this kind


def open_own(reference: str) -> tuple[DatasetInfo, ImageIndex]:
    return _open(absolute_reference(reference))


@kept_warm
def _open(reference: str) -> tuple[DatasetInfo, ImageIndex]:
    kind, _, path = reference.partition(":")
    if not path:
        raise InputError(f"{reference} needs a path after the colon")
    index, name = (scan_folder(path), Path(path).name) if kind == "folder" else (read_manifest(path), Path(path).stem)
    domains = tuple(domain.name for domain in index.domains)
    return DatasetInfo(composed(name), domains, checkpoint_freq=CHECKPOINT_FREQ, digest=index.digest), index
