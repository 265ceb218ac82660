"""What an algorithm keeps of a split's batches, for variants that need the whole split."""

import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from domainbed_drm.runtime.copying import bytes_of

MOST_BYTES_IN_MEMORY = 2**25


class KeptBatches:
    """Can be read any number of times. A large split goes to a nameless file in `folder`."""

    def __init__(self, folder: Path):
        self._file = tempfile.SpooledTemporaryFile(MOST_BYTES_IN_MEMORY, dir=str(folder))  # noqa: SIM115
        # No tensors: a small one for each batch would keep the allocator from using the freed batches' memory again.
        self._places: list[tuple[int, tuple[int, ...], torch.dtype, torch.device]] = []

    def __len__(self) -> int:
        return len(self._places)

    @property
    def sizes(self) -> list[int]:
        return [shape[0] for _, shape, _, _ in self._places]

    def append(self, batch: Tensor) -> None:
        self._places.append((self._file.seek(0, os.SEEK_END), tuple(batch.shape), batch.dtype, batch.device))
        self._file.write(bytes_of(batch))

    def __iter__(self) -> Iterator[Tensor]:
        for offset, shape, dtype, device in self._places:
            batch = torch.empty(shape, dtype=dtype)
            self._file.seek(offset)
            self._file.readinto(batch.view(-1).view(torch.uint8).numpy().data)
            yield batch.to(device)

    def close(self) -> None:
        self._file.close()
