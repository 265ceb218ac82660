"""WILDS datasets as DomainBed uses them: the official splits are ignored, and one metadata field is the domain."""

import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from domainbed_drm.core.catalogue import CATALOGUE, LAYOUTS
from domainbed_drm.core.errors import InputError, describe, import_extra
from domainbed_drm.core.warm import kept_warm
from domainbed_drm.datasets.images.benchmark_files import MissingData
from domainbed_drm.datasets.images.benchmarks import Benchmark
from domainbed_drm.datasets.images.index import DomainFiles, ImageIndex


@contextmanager
def without_version_check() -> Iterator[None]:
    """On import, wilds asks the network for a newer version of itself, unless `outdated` can't be imported."""
    from PIL import Image

    earlier, pixel_limit = sys.modules.get("outdated"), Image.MAX_IMAGE_PIXELS
    sys.modules["outdated"] = None  # type: ignore[assignment]
    try:
        yield
    finally:
        del sys.modules["outdated"]
        if earlier:
            sys.modules["outdated"] = earlier
        Image.MAX_IMAGE_PIXELS = pixel_limit  # which its FMoW module lifts


class _IsoPandas:
    """pandas as FMoW's loader needs it. Since version 2 it expects every timestamp to look like the first."""

    def __init__(self, pandas: ModuleType):
        self._pandas = pandas

    def __getattr__(self, name: str) -> Any:
        return getattr(self._pandas, name)

    def to_datetime(self, values: Any) -> Any:
        return self._pandas.to_datetime(values, format="ISO8601", utc=True)


class _Opened(NamedTuple):
    dataset: Any
    domain_field: str
    group_field: str  # the one that its official evaluation groups by
    paths: Sequence[str]
    classes: Sequence[str]


def _camelyon(data_dir: str) -> _Opened:
    dataset = import_extra("wilds.datasets.camelyon17_dataset", "wilds").Camelyon17Dataset("1.0", data_dir)
    return _Opened(dataset, "hospital", "slide", dataset._input_array, ("normal", "tumor"))


def _fmow(data_dir: str) -> _Opened:
    module: Any = import_extra("wilds.datasets.fmow_dataset", "wilds")
    pandas, module.pd = module.pd, _IsoPandas(module.pd)
    try:
        dataset = module.FMoWDataset("1.1", data_dir)
    finally:
        module.pd = pandas
    paths = [f"images/rgb_img_{row}.png" for row in dataset.full_idxs]
    return _Opened(dataset, "region", "region", paths, module.categories)


@kept_warm
def list_wilds(name: str, data_dir: str) -> ImageIndex:
    root = os.path.join(data_dir, LAYOUTS[name].folder)
    needed = LAYOUTS[name].wilds_files
    for entry in needed:
        if not os.path.exists(os.path.join(root, entry)):
            expected = f"{name} is expected in {root} as {', '.join(needed)}"
            raise MissingData(f"{root}/{entry} is missing. {expected}", name, data_dir, LAYOUTS[name].folder)
    try:
        with without_version_check(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The given NumPy array is not writable")
            dataset, field, group_field, paths, classes = (_camelyon if name == "WILDSCamelyon" else _fmow)(data_dir)
    except InputError:
        raise
    except (OSError, KeyError, ValueError, TypeError, AssertionError) as error:
        raise InputError(f"wilds can't read the metadata in {root}: {describe(error)}") from error

    metadata = dict(zip(dataset.metadata_fields, dataset.metadata_array.numpy().T, strict=True))
    values = metadata[field]
    names = CATALOGUE[name].domains
    if np.unique(values).tolist() != list(range(len(names))):
        raise InputError(f"{root} has the {field} numbers {np.unique(values).tolist()}, not 0 to {len(names) - 1}")
    domains = []
    for value, domain in enumerate(names):
        rows = np.flatnonzero(values == value)
        files = [f"{root}/{paths[row]}" for row in rows.tolist()]
        domains.append(DomainFiles(domain, files, dataset.y_array.numpy()[rows], metadata[group_field][rows]))
    return ImageIndex(list(classes), domains)


class _Wilds(Benchmark):
    RESIZE_FIRST = True
    scan = staticmethod(list_wilds)


class WILDSCamelyon(_Wilds, catalogued=True):
    """Tumour patches from five hospitals."""


class WILDSFMoW(_Wilds, catalogued=True):
    """Land use in satellite images of six regions."""
