"""The user's own images: `folder:PATH`, and `manifest:` with a file or a folder of lists."""

import json
import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from domainbed_drm.core.catalogue import DatasetInfo
from domainbed_drm.core.errors import InputError
from domainbed_drm.core.registry import dataset_name, split_reference
from domainbed_drm.core.spec.options import NAME, Option, accepted, choice
from domainbed_drm.core.warm import kept_warm
from domainbed_drm.datasets.images.content import contents_of_files
from domainbed_drm.datasets.images.folders import scan_folder
from domainbed_drm.datasets.images.index import ImageIndex
from domainbed_drm.datasets.images.lists import read_lists
from domainbed_drm.datasets.images.manifest import MANIFEST_OPTIONS, read_manifest
from domainbed_drm.datasets.names import column_key, in_order, order_corrections
from domainbed_drm.datasets.ties import Ties

CHECKPOINT_FREQ = 300  # as for the benchmarks of this kind
_OPTIONS = {"folder": {"layout": Option(NAME, "")}, "manifest": MANIFEST_OPTIONS}


def open_own(reference: str, options: Mapping[str, Any] | None = None) -> tuple[DatasetInfo, ImageIndex]:
    kind, path = split_reference(reference)
    known = _OPTIONS[kind] | {"duplicates": Option(choice("drop", "keep"), "")}
    return _open(kind, path, json.dumps(accepted(options or {}, known, f"dataset option of a {kind}"), sort_keys=True))


@kept_warm
def _open(kind: str, place: str, written: str) -> tuple[DatasetInfo, ImageIndex]:
    options = json.loads(written)
    duplicates = options.pop("duplicates", None)
    if kind == "folder":
        index = scan_folder(place, **options)
    elif os.path.isdir(place):
        if options:
            raise InputError(f"the lists in {place} have no columns, so their only dataset option is duplicates")
        index = read_lists(place)
    else:
        index = read_manifest(place, **options)
    by_name = {files.name: files for files in index.domains}
    are_codes = column_key(options.get("domain", "domain")) in map(column_key, options.get("categorical", ()))
    domains = tuple(by_name if are_codes else in_order(by_name))
    index = replace(index, domains=[by_name[name] for name in domains])
    ties = _ties_of(index, duplicates)
    index = replace(index, ties=ties)
    facts: dict[str, Any] = {
        "checkpoint_freq": CHECKPOINT_FREQ,
        "understanding": index.understanding,
        "num_classes": len(index.classes),
        "corrections": (*order_corrections(domains), *ties.corrections),
    }
    return DatasetInfo(dataset_name(f"{kind}:{place}"), domains, digest=index.digest, **facts), index


def _ties_of(index: ImageIndex, duplicates: str | None) -> Ties:
    paths = [path for files in index.domains for path in files.paths]
    domains = np.repeat(np.arange(len(index.domains)), [len(files.paths) for files in index.domains])
    subjects = None if index.subject_of is None else np.array([index.subject_of[path] for path in paths])
    return Ties(domains, np.array(contents_of_files(paths)), subjects, duplicates, paths)
