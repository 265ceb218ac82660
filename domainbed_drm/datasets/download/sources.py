"""The files to fetch for each dataset of the catalogue."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from domainbed_drm.core.catalogue import CATALOGUE, MNIST_SOURCES, Host, HubRepository
from domainbed_drm.core.errors import import_extra


@dataclass(frozen=True)
class Remote:
    url: str
    checksum: str = ""  # "md5:…" or "sha256:…"
    get: Callable[..., str] | None = None  # a hub's own download, which takes a `local_dir`


@dataclass(frozen=True)
class Source:
    name: str
    files: Callable[[], Sequence[Remote]]  # a call, since a hub must be asked


def hub_files(repository: str, revision: str, endpoint: str | None = None) -> list[Remote]:
    hub = import_extra("huggingface_hub", "download")
    place = {"repo_type": "dataset", "revision": revision}
    remotes = []
    for entry in hub.HfApi(endpoint).list_repo_tree(repository, recursive=True, **place):
        if entry.path.endswith(".parquet"):
            url = hub.hf_hub_url(repository, entry.path, endpoint=endpoint, **place)
            get = partial(hub.hf_hub_download, repository, entry.path, endpoint=endpoint, **place)
            remotes.append(Remote(url, f"sha256:{entry.lfs.sha256}" if entry.lfs else "", get))
    return sorted(remotes, key=lambda remote: remote.url)


def _source(listed: Host | HubRepository) -> Source:
    if isinstance(listed, HubRepository):
        return Source(f"https://huggingface.co/datasets/{listed.repository}", partial(hub_files, *listed))
    return Source(
        listed.base, lambda: [Remote(listed.base + name, checksum) for name, checksum in listed.files.items()]
    )


SOURCES = {"MNIST": [_source(host) for host in MNIST_SOURCES]}
SOURCES |= {name: [_source(listed) for listed in info.sources] for name, info in CATALOGUE.items() if info.sources}
TERMS = {name: info.terms for name, info in CATALOGUE.items() if info.terms}
