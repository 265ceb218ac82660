"""The image benchmarks, whose facts are in the catalogue, and the user's own images."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from domainbed_drm.datasets.base import DataCopy
from domainbed_drm.datasets.images.benchmark_files import count_differences, scan_benchmark, warn_of_counts
from domainbed_drm.datasets.images.content import index_digest
from domainbed_drm.datasets.images.domain import ImageDataset
from domainbed_drm.datasets.images.index import ImageIndex
from domainbed_drm.datasets.images.own import open_own


class Benchmark(ImageDataset):
    """A catalogued dataset, whose counts are set against the published ones."""

    scan = staticmethod(scan_benchmark)

    @classmethod
    def list_images(cls, root: str) -> ImageIndex:
        index = cls.scan(cls.NAME, root)
        warn_of_counts(cls.NAME, index)
        return index

    @classmethod
    def identify_copy(cls, root: str, cache_dir: Path) -> DataCopy:
        index = cls.list_images(root)
        return DataCopy(index_digest(index, cache_dir), count_differences(cls.NAME, index))


class PACS(Benchmark, catalogued=True):
    """Seven kinds of object as paintings, cartoons, photos and sketches."""


class VLCS(Benchmark, catalogued=True):
    """Five kinds of object in four collections of photos."""


class OfficeHome(Benchmark, catalogued=True):
    """Sixty-five everyday objects in four styles."""


class TerraIncognita(Benchmark, catalogued=True):
    """Wildlife at four camera traps."""


class DomainNet(Benchmark, catalogued=True):
    """345 kinds of object in six styles."""


def own_dataset_class(reference: str, options: Mapping[str, Any] | None = None) -> type[ImageDataset]:
    info, index = open_own(reference, options)

    class OwnData(ImageDataset):
        ENVIRONMENTS, CHECKPOINT_FREQ, AS_VIEWED = list(info.domains), info.checkpoint_freq, True
        TIES = index.ties

        @classmethod
        def list_images(cls, root: str) -> ImageIndex:
            return index

        @classmethod
        def find_leaks(cls, root: str, cache_dir: Path) -> list[str]:
            return list(index.hints)

    return OwnData
