"""Where each dataset can be had. Addresses and checksums are as others have published them; see docs/benchmarks.md."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from domainbed_drm.errors import import_extra


@dataclass(frozen=True)
class Remote:
    url: str
    checksum: str = ""  # "md5:…" or "sha256:…"


@dataclass(frozen=True)
class Source:
    name: str
    files: Callable[[], Sequence[Remote]]  # a call, since a hub must be asked


def _at(base: str, checksums: dict[str, str]) -> Source:
    return Source(base, lambda: [Remote(base + name, checksum) for name, checksum in checksums.items()])


def _drive(file_id: str, checksum: str = "") -> Source:
    return _at(f"https://drive.google.com/uc?id={file_id}", {"": checksum})


def hub_files(repository: str, revision: str, endpoint: str | None = None) -> list[Remote]:
    hub = import_extra("huggingface_hub", "download")
    listing = hub.HfApi(endpoint).list_repo_tree(repository, recursive=True, revision=revision, repo_type="dataset")
    return [
        Remote(
            hub.hf_hub_url(repository, entry.path, repo_type="dataset", revision=revision, endpoint=endpoint),
            f"sha256:{entry.lfs.sha256}" if entry.lfs else "",
        )
        for entry in sorted(listing, key=lambda entry: entry.path)
        if entry.path.endswith(".parquet")
    ]


def _hub(repository: str, revision: str = "main") -> Source:
    return Source(f"https://huggingface.co/datasets/{repository}", partial(hub_files, repository, revision))


_MNIST = {
    "train-images-idx3-ubyte.gz": "md5:f68b3c2dcbeaaa9fbdd348bbdeb94873",
    "train-labels-idx1-ubyte.gz": "md5:d53e105ee54ea40749a09fcbcd1e9432",
    "t10k-images-idx3-ubyte.gz": "md5:9fb629c4189551a2d022fa330f9573f3",
    "t10k-labels-idx1-ubyte.gz": "md5:ec29112dd5afa0611ce80d1b7f02629c",
}
_DOMAIN_NET = {
    "groundtruth/clipart.zip": "sha256:f8f248a3e8bbc9868c523ae24e6601b4c2ad102afc60c0efeb4f3255df22354d",
    "infograph.zip": "sha256:891e14f476317e97b6f06d6498c11d0a5b8d0c8b57210765ed9beb072da611fa",
    "groundtruth/painting.zip": "sha256:fa47e6d405503ea0286cabd767f176bd30e988b63ddd7b9db16cf030c9770015",
    "quickdraw.zip": "sha256:9f37df2a8c3733703dbb35ad9964202a65f675ca30137756457537536b485d84",
    "real.zip": "sha256:d7fe010b430c5b510f85d657d38c4a1924822695fabea4fef57bd00dba251d63",
    "sketch.zip": "sha256:23a7dbae7016b343e934399beaa8a68728fb5e570ebe2c71df9b75cf91c499fc",
}
_DOMAIN_NET_LISTS = {
    f"domainnet/txt/{domain}_{part}.txt": ""
    for domain in ("clipart", "infograph", "painting", "quickdraw", "real", "sketch")
    for part in ("train", "test")
}
_CODALAB = "https://worksheets.codalab.org/rest/bundles/{}/contents/blob/"
_OFFICE_HOME_MD5 = "md5:b1c14819770c4448fd5b6d931031c91c"

# Tried in turn. Archives with the original file names come first, since the names decide the splits.
SOURCES: dict[str, list[Source]] = {
    "MNIST": [
        _at("https://ossci-datasets.s3.amazonaws.com/mnist/", _MNIST),
        _at("https://storage.googleapis.com/cvdf-datasets/mnist/", _MNIST),
        _at("http://yann.lecun.com/exdb/mnist/", _MNIST),
    ],
    "PACS": [
        _drive("1JFr8f805nMUelQWWmfnJR3y4_SYoN5Pd", "md5:fd5db817f7cdafeef3bfd525aaf9b42e"),
        _at(
            "https://huggingface.co/datasets/flwrlabs/pacs/resolve/394113073258ead631f617d2e13bb377c0715c4b/data/",
            {"train-00000-of-00001.parquet": "sha256:4fc041ee92eec6043fe6e2859e8bdd138e5f958bc621afd153879812cbe65ff5"},
        ),
        _drive("1m4X4fROCCXMO0lRLrr6Zz9Vb3974NWhE"),
    ],
    "VLCS": [_drive("1skwblH1_okBwxWxmRsp9_qi15hyPpxg8", "md5:8870171eba660927d9668f4e515928e4")],
    "OfficeHome": [
        _drive("0B81rNlvomiwed0V1YUxQdC1uOTg&resourcekey=0-2SNWq0CDAuWOBRRBL7ZZsw", _OFFICE_HOME_MD5),
        _drive("1uY0pj7oFsjMxRwaD3Sxy0jgel0fsYXLC", _OFFICE_HOME_MD5),
        _hub("flwrlabs/office-home"),
    ],
    "TerraIncognita": [
        _at(
            "https://storage.googleapis.com/public-datasets-lila/caltechcameratraps/",
            {
                "eccv_18_annotations.tar.gz": "md5:66a1f481b44aa1edadf75c9cfbd27aba",
                "eccv_18_all_images_sm.tar.gz": "md5:8143c17aa2a12872b66f284ff211531f",
            },
        )
    ],
    "DomainNet": [
        _at("http://csr.bu.edu/ftp/visda/2019/multi-source/", _DOMAIN_NET_LISTS | _DOMAIN_NET),
        _hub("wltjr1007/DomainNet", "ee20570ae7a29c51571e55a9a17983f7625295d6"),
    ],
    "WILDSCamelyon": [_at(_CODALAB.format("0xe45e15f39fb54e9d9e919556af67aabe"), {"": ""})],
    "WILDSFMoW": [_at(_CODALAB.format("0xaec91eb7c9d548ebb15e1b5e60f966ab"), {"": ""})],
}
TERMS = {
    "OfficeHome": "for non-commercial research and education only",
    "TerraIncognita": "under the Community Data License Agreement (permissive)",
    "WILDSCamelyon": "under CC0",
    "WILDSFMoW": "under the FMoW Challenge Public License",
}
