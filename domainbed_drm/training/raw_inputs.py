"""From images or a table's rows, as a user has them, to the tensors that a saved model was trained on."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from domainbed_drm.core.catalogue import CATALOGUE
from domainbed_drm.core.errors import InputError, abridged, log
from domainbed_drm.datasets.images.decoding import as_rgb, decode, refuse_faulty
from domainbed_drm.datasets.images.domain import Preprocessing, channels_first
from domainbed_drm.datasets.images.folders import FolderScan
from domainbed_drm.datasets.names import column_key


class Samples(NamedTuple):
    names: Any  # a DataFrame with a row for each, which says what it is
    items: Any  # what `tensors` takes, in slices


class RawInputs:
    """Calling it gives one tensor, with a row for each sample."""

    UNIT = "sample"

    def __call__(self, given: Any) -> Tensor:
        return self.tensors(self.samples(given).items)

    def takes(self, given: Any) -> bool:
        """Whether these are raw inputs, and not tensors or batches of them."""
        import pandas as pd

        first = given[0] if isinstance(given, list | tuple) and given else given
        return isinstance(first, str | os.PathLike | Image.Image | pd.DataFrame | np.ndarray)

    def samples(self, given: Any) -> Samples:
        """Finds them and checks them."""
        raise NotImplementedError

    def tensors(self, items: Any) -> Tensor:
        return items

    def batches(self, samples: Samples, size: int) -> Iterator[Tensor]:
        return (self.tensors(samples.items[start : start + size]) for start in range(0, len(samples.items), size))


class ImageInputs(RawInputs):
    """Takes files, folders and PIL images, and prepares them as the model's held-out images were."""

    UNIT = "image"

    def __init__(self, steps: Preprocessing, channels: int = 3):
        self.steps, self.channels = steps, channels

    def samples(self, given: Any) -> Samples:
        import pandas as pd

        images: list[Any] = []
        for entry in given if isinstance(given, Iterable) and not isinstance(given, str | pd.DataFrame) else [given]:
            images += [entry] if isinstance(entry, Image.Image) else _image_files(entry)
        if not images:
            raise InputError("there is no image to classify")
        refuse_faulty([image for image in images if isinstance(image, str)])
        return Samples(pd.DataFrame({"path": [image if isinstance(image, str) else "" for image in images]}), images)

    def tensors(self, items: Sequence[str | Image.Image]) -> Tensor:
        return torch.stack([self._prepared(item) for item in items])

    def _prepared(self, item: str | Image.Image) -> Tensor:
        as_viewed = self.steps.as_viewed
        image = self.steps.resized(decode(item, as_viewed) if isinstance(item, str) else as_rgb(item, as_viewed))
        image = image.convert("L").convert("RGB") if self.channels == 1 else image
        return self.steps.normalised(torch.from_numpy(channels_first(image)))[: self.channels]


class TableInputs(RawInputs):
    """Takes a DataFrame, a table's file or, for a model that was trained on arrays, an array or an .npz file."""

    UNIT = "row"

    def __init__(self, stored: Mapping[str, Any]):
        from domainbed_drm.datasets.tables.encoding import TableEncoding

        self.encoding = TableEncoding(**stored)

    def takes(self, given: Any) -> bool:
        """Embeddings often come as a tensor, which has the shape of a prepared one."""
        return isinstance(given, Tensor) or super().takes(given)

    def samples(self, given: Any) -> Samples:
        if isinstance(given, list) and len(given) == 1 and isinstance(given[0], str):  # from the command line
            (given,) = given
        frame = self._frame(given)
        if not len(frame):
            raise InputError("the table has no row")
        ignored = set(map(column_key, self.encoding.ignored))
        return Samples(
            frame.loc[:, [column_key(name) in ignored for name in frame.columns]], self.encoding.stored(frame)
        )

    def tensors(self, items: Tensor) -> Tensor:
        return self.encoding.expanded(items)

    def _frame(self, given: Any) -> Any:
        import pandas as pd

        from domainbed_drm.datasets.tables.files import SUFFIXES, read_frame
        from domainbed_drm.datasets.tables.own import frame_of_inputs, read_arrays

        if isinstance(given, pd.DataFrame):
            return given
        if isinstance(given, np.ndarray | Tensor):
            return self._of_array(frame_of_inputs(given.numpy(force=True) if isinstance(given, Tensor) else given))
        suffix = Path(given).suffix.lower() if isinstance(given, str | os.PathLike) else ""
        if suffix == ".npz":
            return self._of_array(frame_of_inputs(read_arrays(str(given)).get("x"))).rename_axis("row")
        if suffix not in SUFFIXES:
            raise InputError(
                f"this model takes one table: a DataFrame, or a file that ends in {', '.join(SUFFIXES)} or .npz"
            )
        encoding = self.encoding
        frame = read_frame(
            str(given), encoding.columns, [*encoding.categories, *encoding.ignored], None, encoding.decimal
        )
        is_filled = (frame.notna() & frame.ne("")).any(axis=1)
        if empty := frame.index[~is_filled & is_filled[::-1].cummax()[::-1]].tolist():  # not those at the end
            log.warning("these rows of %s have no value, and get no class: %s", given, abridged(empty))
        return frame[is_filled].rename_axis("row")

    def _of_array(self, frame: Any) -> Any:
        if list(frame.columns) != self.encoding.columns:
            raise InputError(
                f"an array of {len(frame.columns)} columns doesn't fit this model, which was trained on "
                f"{abridged(self.encoding.columns)}. A model of a table needs a DataFrame with its columns' names"
            )
        return frame


class UnknownInputs(RawInputs):
    def __init__(self, dataset: str):
        self.dataset = dataset

    def samples(self, given: Any) -> Samples:
        raise InputError(
            f"only the plugin knows how {self.dataset} prepares its inputs; use load_model, and pass tensors"
        )


def raw_inputs_of(saved: Mapping[str, Any]) -> RawInputs:
    if saved.get("encoding"):
        return TableInputs(saved["encoding"])
    if saved["preprocessing"]:
        return ImageInputs(Preprocessing(**saved["preprocessing"]))
    if saved["args"]["dataset"] in CATALOGUE:  # digits, in [0, 1]: grey, or red and green
        channels, side, _ = saved["image_shape"]
        return ImageInputs(Preprocessing(side, (0.0,) * 3, (1.0,) * 3, as_viewed=False), channels)
    return UnknownInputs(saved["args"]["dataset"])


def _image_files(entry: Any) -> list[str]:
    if not isinstance(entry, str | os.PathLike):
        raise InputError(f"this model takes image files, folders of them or PIL images, and not {type(entry).__name__}")
    path = os.fspath(entry)
    if not os.path.exists(path):
        raise InputError(f"{path} doesn't exist")
    if not (found := list(FolderScan().images(path)) if os.path.isdir(path) else [path]):
        raise InputError(f"the folder {path} holds no image")
    return found
