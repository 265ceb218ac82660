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
        self._places: list[tuple[int, Tensor]] = []  # an offset, and an empty tensor of that kind
        self._rows: list[int] = []

    def __len__(self) -> int:
        return len(self._places)

    def append(self, batch: Tensor) -> None:
        self._places.append((self._file.seek(0, os.SEEK_END), batch.new_empty(0, *batch.shape[1:])))
        self._rows.append(len(batch))
        self._file.write(bytes_of(batch))

    def __iter__(self) -> Iterator[Tensor]:
        for (offset, like), rows in zip(self._places, self._rows, strict=True):
            batch = like.new_empty(rows, *like.shape[1:], device="cpu")
            self._file.seek(offset)
            self._file.readinto(batch.view(-1).view(torch.uint8).numpy().data)
            yield batch.to(like.device)

    def close(self) -> None:
        self._file.close()
