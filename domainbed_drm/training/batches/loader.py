"""Turns requests for samples into batches on the device."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from domainbed_drm.core.processes import can_fork
from domainbed_drm.core.seeding import seed_hash
from domainbed_drm.datasets.base import Batch, as_domain
from domainbed_drm.datasets.images.augmentation import Augmentation
from domainbed_drm.datasets.images.domain import ImageDomain
from domainbed_drm.runtime.randomness import seed_host, side_stream
from domainbed_drm.training.batches.loader_processes import LoaderPool

MOST_BYTES_ON_DEVICE = 2**28  # for each domain


class Request(NamedTuple):
    """Sample i of a request is augmented under the seed (`key`, `start` + i), whoever loads it and when."""

    domain: int
    indices: Any  # from Loader.place
    key: tuple[Any, ...]
    start: int = 0
    augmented: bool = True  # where the domain augments at all


class Loader:
    def __init__(self, domains: Sequence[Any], device: torch.device, workers: int):
        self.domains = [as_domain(domain) for domain in domains]
        self.device = device
        self.workers = workers = workers if can_fork() else 0  # the batches are the same without
        self._stored = {i: tensors for i, domain in enumerate(self.domains) if (tensors := domain.in_memory())}
        self._resident = {
            i: (inputs.to(device), labels.to(device))
            for i, (inputs, labels) in self._stored.items()
            if device.type == "cpu" or inputs.nbytes <= MOST_BYTES_ON_DEVICE
        }
        needs_pool = workers > 0 and len(self._stored) < len(domains)
        self._pool = LoaderPool(self._read, workers) if needs_pool else None
        self._threads = ThreadPoolExecutor(workers) if workers and len(self._resident) < len(domains) else None
        self._copies = torch.cuda.Stream(device) if device.type == "cuda" else None

    def close(self) -> None:
        if self._pool:
            self._pool.close()
        if self._threads:
            self._threads.shutdown(cancel_futures=True)

    def place(self, domain: int, indices: np.ndarray) -> Any:
        """`indices`, where the domain's samples are."""
        if domain not in self._resident:
            return indices
        placed = torch.from_numpy(indices)
        return placed.pin_memory().to(self.device, non_blocking=True) if self._copies else placed

    def in_order(
        self, domain: int, indices: np.ndarray, size: int, key: tuple[Any, ...], augmented: bool = True
    ) -> Iterator[Batch]:
        placed = self.place(domain, indices)
        starts = range(0, len(indices), size)
        return self.batches(Request(domain, placed[start : start + size], key, start, augmented) for start in starts)

    def batches(self, requests: Iterable[Request]) -> Iterator[Batch]:
        """A batch for each request, in order."""
        return (self._finish(*pair) for pair in self._loading(requests))

    def stored_in_order(self, domain: int) -> Iterator[Tensor]:
        """All of a domain's inputs, on the host and before `to_input`."""
        size = len(self.domains[domain])
        requests = (Request(domain, np.arange(start, min(size, start + 32)), ()) for start in range(0, size, 32))
        for request, loading in self._loading(requests):
            yield (loading.result() if loading else self._on_host(request))[0]

    def _loading(self, requests: Iterable[Request]) -> Iterator[tuple[Request, Future[Batch] | None]]:
        """The requests, with a bounded number being loaded ahead."""
        ahead: deque[tuple[Request, Future[Batch] | None]] = deque()
        for request in requests:
            loading = None
            if self._threads and request.domain not in self._resident:
                loading = self._threads.submit(self._on_host, request)
            ahead.append((request, loading))
            if len(ahead) > (2 * self.workers if self._threads else 0):
                yield ahead.popleft()
        yield from ahead

    def _finish(self, request: Request, loading: Future[Batch] | None) -> Batch:
        if request.domain in self._resident:
            inputs, labels = self._resident[request.domain]
            x, y = inputs.index_select(0, request.indices), labels.index_select(0, request.indices)
        else:
            x, y = self._to_device(loading.result() if loading else self._on_host(request))
        domain = self.domains[request.domain]
        if domain.augments_batches and request.augmented:
            x = Augmentation.drawn(seed_hash(*request.key), request.start, len(x)).apply(x)
        return domain.to_input(x), y.long()

    def _on_host(self, request: Request) -> Batch:
        if request.domain in self._stored:
            rows = torch.from_numpy(request.indices)  # on a CPU, index_select copies rows far faster than [rows]
            x, y = (tensor.index_select(0, rows) for tensor in self._stored[request.domain])
        elif self._pool:
            x, y = map(torch.from_numpy, self._pool(request))
        else:
            with side_stream(0):
                x, y = map(torch.from_numpy, self._read(request))
        return (x.pin_memory(), y.pin_memory()) if self._copies else (x, y)

    def _to_device(self, batch: Batch) -> Batch:
        if self._copies is None:
            return batch
        with torch.cuda.stream(self._copies):  # overlaps the steps that are still computing
            x, y = (tensor.to(self.device, non_blocking=True) for tensor in batch)
        compute = torch.cuda.current_stream(self.device)
        compute.wait_stream(self._copies)
        x.record_stream(compute)
        y.record_stream(compute)
        return x, y

    def _read(self, request: Request) -> tuple[np.ndarray, np.ndarray]:
        domain = self.domains[request.domain]
        read = domain.read_stored
        if isinstance(domain, ImageDomain) and not request.augmented:
            read = domain.read_unaugmented
        inputs, labels = [], []
        for position, index in enumerate(request.indices.tolist(), request.start):
            seed_host(seed_hash(*request.key, position))
            x, y = read(index)
            inputs.append(np.asarray(x))
            labels.append(int(y))
        return np.stack(inputs), np.array(labels)
