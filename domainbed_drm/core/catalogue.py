"""What is known of each built-in dataset without opening it: its domains, its layout on disk, and its sources."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from domainbed_drm.core.errors import InputError
from domainbed_drm.core.hparams import Hparam

MAX_DOMAINS = 1000


@dataclass(frozen=True)
class Layout:
    """Where a dataset lies under --data_dir, and how large it was published."""

    folder: str
    n_classes: int
    domains: Mapping[str, int | None]  # each one's folder and number of images, in the order of their indices
    total: int | None = None  # where the domains' own counts aren't all known
    other_names: Mapping[str, Sequence[str]] = field(default_factory=dict)  # for a domain, in other copies
    wilds_files: tuple[str, ...] = ()  # the first is the mark by which wilds knows the folder


class Host(NamedTuple):
    """Files at one host. Addresses and checksums are as others have published them; see docs/benchmarks.md."""

    base: str
    files: Mapping[str, str]  # what follows `base` in each address, and "md5:…", "sha256:…" or nothing


class HubRepository(NamedTuple):
    """The Parquet files of a dataset on Hugging Face."""

    repository: str
    revision: str = "main"


class OfficialMetric(NamedTuple):
    """What a dataset's makers rank by. If it isn't the average, it is the lowest accuracy among some domains."""

    note: str
    column: str = ""
    worst_of: Sequence[int] = ()


@dataclass(frozen=True)
class DatasetInfo:
    name: str
    domains: tuple[str, ...]
    small_images: bool = False
    steps: int = 5001
    checkpoint_freq: int = 100
    hparams: Mapping[str, Hparam] = field(default_factory=dict)  # they replace or join an algorithm's
    digest: str = ""  # of the user's own data, which a name alone doesn't identify
    module: str = "images.benchmarks"  # in domainbed_drm.datasets, where a built-in's class is
    layout: Layout | None = None
    sources: Sequence[Host | HubRepository] = ()  # original file names first, since names decide the splits
    terms: str = ""
    official: OfficialMetric | None = None
    understanding: str = ""  # in words, how the user's own data was read, or how made-up data was made
    num_classes: int | None = None  # where it is known before the data is loaded
    corrections: tuple[str, ...] = ()  # where it is read or split otherwise than a release did; see corrections.py

    def __post_init__(self) -> None:
        if len(self.domains) > MAX_DOMAINS:
            raise InputError(f"{self.name} has {len(self.domains):,} domains, and the limit is {MAX_DOMAINS:,}")

    @property
    def listing(self) -> str:
        return ", ".join(f"{index} = {name}" for index, name in enumerate(self.domains))

    def refuse_unknown_domains(self, test_envs: Sequence[int]) -> None:
        for domain in test_envs:
            if not 0 <= domain < len(self.domains):
                raise InputError(f"--test_envs {domain} is out of range: {self.name} has {self.listing}")


def _one_file(address: str, checksum: str = "") -> Host:
    return Host(address, {"": checksum})


_DRIVE = "https://drive.google.com/uc?id="
_CODALAB = "https://worksheets.codalab.org/rest/bundles/{}/contents/blob/"
_COLOURS = ("+90%", "+80%", "-90%")
_PAINTED = (
    "PaintedDigits is made up from scikit-learn's 1,797 digits, to show the method and not to test it. The task is to "
    "say whether a digit is below 5, and a quarter of the labels are flipped. All domains have the same digits, in red "
    "or green, and the colour agrees with the label in 90%, 70% and 10% of their images."
)
_MNIST_FILES = {
    "train-images-idx3-ubyte.gz": "md5:f68b3c2dcbeaaa9fbdd348bbdeb94873",
    "train-labels-idx1-ubyte.gz": "md5:d53e105ee54ea40749a09fcbcd1e9432",
    "t10k-images-idx3-ubyte.gz": "md5:9fb629c4189551a2d022fa330f9573f3",
    "t10k-labels-idx1-ubyte.gz": "md5:ec29112dd5afa0611ce80d1b7f02629c",
}
MNIST_SOURCES = [
    Host("https://ossci-datasets.s3.amazonaws.com/mnist/", _MNIST_FILES),
    Host("https://storage.googleapis.com/cvdf-datasets/mnist/", _MNIST_FILES),
    Host("http://yann.lecun.com/exdb/mnist/", _MNIST_FILES),
]
_OFFICE_HOME_MD5 = "md5:b1c14819770c4448fd5b6d931031c91c"
_DOMAIN_NET_IMAGES = {"clipart": 48129, "infograph": 51605, "painting": 72266}
_DOMAIN_NET_IMAGES |= {"quickdraw": 172500, "real": 172947, "sketch": 69128}
_DOMAIN_NET_FILES = {
    **{f"domainnet/txt/{domain}_{part}.txt": "" for domain in _DOMAIN_NET_IMAGES for part in ("train", "test")},
    "groundtruth/clipart.zip": "sha256:f8f248a3e8bbc9868c523ae24e6601b4c2ad102afc60c0efeb4f3255df22354d",
    "infograph.zip": "sha256:891e14f476317e97b6f06d6498c11d0a5b8d0c8b57210765ed9beb072da611fa",
    "groundtruth/painting.zip": "sha256:fa47e6d405503ea0286cabd767f176bd30e988b63ddd7b9db16cf030c9770015",
    "quickdraw.zip": "sha256:9f37df2a8c3733703dbb35ad9964202a65f675ca30137756457537536b485d84",
    "real.zip": "sha256:d7fe010b430c5b510f85d657d38c4a1924822695fabea4fef57bd00dba251d63",
    "sketch.zip": "sha256:23a7dbae7016b343e934399beaa8a68728fb5e570ebe2c71df9b75cf91c499fc",
}
_CAMERA_TRAP_FILES = {
    "eccv_18_annotations.tar.gz": "md5:66a1f481b44aa1edadf75c9cfbd27aba",
    "eccv_18_all_images_sm.tar.gz": "md5:8143c17aa2a12872b66f284ff211531f",
}

# In the order of the tables.
_DATASETS = [
    DatasetInfo("Debug28", ("0", "1", "2"), small_images=True, module="debug"),
    DatasetInfo("Debug224", ("0", "1", "2"), module="debug"),
    DatasetInfo("ColoredDigits", _COLOURS, small_images=True, module="digits"),
    DatasetInfo("PaintedDigits", ("+90%", "+70%", "-90%"), small_images=True, module="digits", understanding=_PAINTED),
    DatasetInfo("ColoredMNIST", _COLOURS, small_images=True, module="mnist"),
    DatasetInfo("RotatedMNIST", ("0", "15", "30", "45", "60", "75"), small_images=True, module="mnist"),
    DatasetInfo(
        "VLCS",
        ("C", "L", "S", "V"),
        checkpoint_freq=300,
        layout=Layout(
            "VLCS",
            5,
            {"Caltech101": 1415, "LabelMe": 2656, "SUN09": 3282, "VOC2007": 3376},
            other_names={
                "Caltech101": ["caltech"],
                "SUN09": ["sun"],
                "VOC2007": ["pascal", "voc", "pascalvoc", "pascalvoc2007"],
            },
        ),
        sources=[_one_file(_DRIVE + "1skwblH1_okBwxWxmRsp9_qi15hyPpxg8", "md5:8870171eba660927d9668f4e515928e4")],
    ),
    DatasetInfo(
        "PACS",
        ("A", "C", "P", "S"),
        checkpoint_freq=300,
        layout=Layout(
            "PACS",
            7,
            {"art_painting": 2048, "cartoon": 2344, "photo": 1670, "sketch": 3929},
            other_names={"art_painting": ["art"]},
        ),
        sources=[
            _one_file(_DRIVE + "1JFr8f805nMUelQWWmfnJR3y4_SYoN5Pd", "md5:fd5db817f7cdafeef3bfd525aaf9b42e"),
            HubRepository("flwrlabs/pacs", "394113073258ead631f617d2e13bb377c0715c4b"),
            _one_file(_DRIVE + "1m4X4fROCCXMO0lRLrr6Zz9Vb3974NWhE"),
        ],
    ),
    DatasetInfo(
        "OfficeHome",
        ("A", "C", "P", "R"),
        checkpoint_freq=300,
        layout=Layout(
            "office_home",
            65,
            {"Art": 2427, "Clipart": 4365, "Product": 4439, "Real World": 4357},
            other_names={"Real World": ["real"]},
        ),
        sources=[
            _one_file(_DRIVE + "0B81rNlvomiwed0V1YUxQdC1uOTg&resourcekey=0-2SNWq0CDAuWOBRRBL7ZZsw", _OFFICE_HOME_MD5),
            _one_file(_DRIVE + "1uY0pj7oFsjMxRwaD3Sxy0jgel0fsYXLC", _OFFICE_HOME_MD5),
            HubRepository("flwrlabs/office-home"),
        ],
        terms="for non-commercial research and education only",
    ),
    DatasetInfo(
        "TerraIncognita",
        ("L100", "L38", "L43", "L46"),
        checkpoint_freq=300,
        layout=Layout(
            "terra_incognita", 10, {"location_100": 4879, "location_38": 9767, "location_43": 4020, "location_46": 6122}
        ),
        sources=[Host("https://storage.googleapis.com/public-datasets-lila/caltechcameratraps/", _CAMERA_TRAP_FILES)],
        terms="under the Community Data License Agreement (permissive)",
    ),
    DatasetInfo(
        "DomainNet",
        ("clip", "info", "paint", "quick", "real", "sketch"),
        checkpoint_freq=1000,
        hparams={"batch_size": Hparam(32, lambda r: int(2 ** r.uniform(3, 5)))},
        layout=Layout("domain_net", 345, _DOMAIN_NET_IMAGES),
        sources=[
            Host("http://csr.bu.edu/ftp/visda/2019/multi-source/", _DOMAIN_NET_FILES),
            HubRepository("wltjr1007/DomainNet", "ee20570ae7a29c51571e55a9a17983f7625295d6"),
        ],
    ),
    DatasetInfo(
        "WILDSCamelyon",
        tuple(f"hospital_{number}" for number in range(5)),
        module="wilds",
        layout=Layout(
            "camelyon17_v1.0",
            2,
            {"0": None, "1": 34904, "2": 85054, "3": None, "4": None},
            total=455954,
            wilds_files=("RELEASE_v1.0.txt", "metadata.csv", "patches"),
        ),
        sources=[_one_file(_CODALAB.format("0xe45e15f39fb54e9d9e919556af67aabe"))],
        terms="under CC0",
        official=OfficialMetric("Accuracy is WILDS's official metric here, though on DomainBed's splits."),
    ),
    DatasetInfo(
        "WILDSFMoW",
        tuple(f"region_{number}" for number in range(6)),
        module="wilds",
        layout=Layout(
            "fmow_v1.1",
            62,
            dict.fromkeys("012345"),
            wilds_files=("RELEASE_v1.1.txt", "rgb_metadata.csv", "country_code_mapping.csv", "images"),
        ),
        sources=[_one_file(_CODALAB.format("0xaec91eb7c9d548ebb15e1b5e60f966ab"))],
        terms="under the FMoW Challenge Public License",
        official=OfficialMetric(
            "Worst region: WILDS's official metric, on DomainBed's splits. It leaves out region_5, which is 'Other'.",
            "Worst region",
            range(5),
        ),
    ),
]
CATALOGUE = {info.name: info for info in _DATASETS}
LAYOUTS = {info.name: info.layout for info in _DATASETS if info.layout}


def spelled_out(dataset: str, domains: Sequence[str]) -> tuple[str, ...]:
    """A benchmark's tables shorten its domains' names, as `art_painting` to `A`. WILDS's folders are only numbers."""
    layout = LAYOUTS.get(dataset)
    if layout is None or layout.wilds_files:
        return tuple(domains)
    in_full = dict(zip(CATALOGUE[dataset].domains, layout.domains, strict=True))
    return tuple(in_full.get(domain, domain) for domain in domains)
