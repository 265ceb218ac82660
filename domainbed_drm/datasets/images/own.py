"""The user's own images: `folder:PATH`, and `manifest:` with a file or a folder of lists."""

import os
from collections.abc import Mapping
from typing import Any

from domainbed_drm.core.catalogue import DatasetInfo
from domainbed_drm.core.errors import InputError
from domainbed_drm.core.options import NAME, Option, accepted
from domainbed_drm.core.registry import dataset_name, split_reference
from domainbed_drm.core.warm import kept_warm
from domainbed_drm.datasets.images.folders import scan_folder
from domainbed_drm.datasets.images.index import ImageIndex
from domainbed_drm.datasets.images.lists import read_lists
from domainbed_drm.datasets.images.manifest import COLUMNS, read_manifest

CHECKPOINT_FREQ = 300  # as for the benchmarks of this kind
_OPTIONS = {"folder": ["layout"], "manifest": [*COLUMNS, "group", "split"]}


def open_own(reference: str, options: Mapping[str, Any] | None = None) -> tuple[DatasetInfo, ImageIndex]:
    kind, path = split_reference(reference)
    known = dict.fromkeys(_OPTIONS[kind], Option(NAME, ""))
    return _open(kind, path, **accepted(options or {}, known, f"dataset option of a {kind}"))


@kept_warm
def _open(kind: str, place: str, **options: str) -> tuple[DatasetInfo, ImageIndex]:
    if kind == "folder":
        index = scan_folder(place, **options)
    elif os.path.isdir(place):
        if options:
            raise InputError(f"the lists in {place} have no columns to name, so they take no --dataset_options")
        index = read_lists(place)
    else:
        index = read_manifest(place, options)
    domains = tuple(domain.name for domain in index.domains)
    facts: dict[str, Any] = {
        "checkpoint_freq": CHECKPOINT_FREQ,
        "understanding": index.understanding,
        "num_classes": len(index.classes),
    }
    return DatasetInfo(dataset_name(f"{kind}:{place}"), domains, digest=index.digest, **facts), index
