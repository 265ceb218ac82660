"""For each kind of input, the way from what a user has to the tensors that a saved model was trained on."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from domainbed_drm.core.catalogue import CATALOGUE
from domainbed_drm.core.errors import InputError, abridged, log, note
from domainbed_drm.core.spec.input_kinds import IMAGES, ROWS, SERIES, TEXTS
from domainbed_drm.datasets.images.decoding import as_rgb, decode, refuse_faulty
from domainbed_drm.datasets.images.domain import Preprocessing, channels_first
from domainbed_drm.datasets.images.folders import FolderScan
from domainbed_drm.networks.text import TextEncoder, text_encoder


class Samples(NamedTuple):
    names: Any  # a DataFrame with a row for each, which says what it is
    items: Any  # what `tensors` takes, in slices


class RawInputs:
    """Calling it gives one tensor, with a row for each sample. This base takes tensors that are prepared already."""

    UNIT = "sample"
    BATCH_SIZE = 64
    TENSORS_ARE_RAW = False

    def __call__(self, given: Any) -> Tensor:
        return self.tensors(self.samples(given).items)

    def is_raw(self, given: Any) -> bool:
        """False for prepared tensors, and for batches of any tensors."""
        import pandas as pd

        if isinstance(given, Tensor):
            return self.TENSORS_ARE_RAW
        first = given[0] if isinstance(given, list | tuple) and given else given
        return isinstance(first, str | os.PathLike | Image.Image | pd.DataFrame | pd.Series | np.ndarray)

    def samples(self, given: Any) -> Samples:
        """Finds them and checks them."""
        import pandas as pd

        if not isinstance(given, Tensor):
            raise InputError(
                "only its plugin knows how this dataset prepares its inputs; use load_model, and pass tensors"
            )
        if not len(given):
            raise InputError("there is no sample to classify")
        return Samples(pd.DataFrame(index=range(len(given))), given)

    def tensors(self, items: Any) -> Tensor:
        return items

    def labels_in(self, file: str, column: str) -> Any:
        """One for each of the file's samples, or None if it has no such column."""
        return None

    def typed(self, classes: Sequence[str]) -> list[Any]:
        """The classes, as the user's labels have them."""
        return list(classes)


class ImageInputs(RawInputs):
    """Takes files, folders and PIL images, and prepares them as the model's held-out images were."""

    UNIT = "image"

    def __init__(self, steps: Preprocessing, channels: int = 3):
        self.steps, self.channels = steps, channels

    @classmethod
    def stored_in(cls, saved: Mapping[str, Any]) -> RawInputs:
        if saved["preprocessing"]:
            return cls(Preprocessing(**saved["preprocessing"]))
        if saved["args"]["dataset"] not in CATALOGUE:
            return RawInputs()
        channels, side, _ = saved["image_shape"]  # digits, in [0, 1]: grey, or red and green
        return cls(Preprocessing(side, (0.0,) * 3, (1.0,) * 3, as_viewed=False), channels)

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


class _FittedInputs(RawInputs):
    """Those of the user's table or arrays, which an encoding prepares that was learnt from the training samples."""

    TENSORS_ARE_RAW = True  # embeddings often come as a tensor, which has the shape of a prepared one
    encoding: Any

    @classmethod
    def stored_in(cls: Any, saved: Mapping[str, Any]) -> RawInputs:
        return cls(saved["encoding"], saved["model_hparams"]) if saved.get("encoding") else RawInputs()

    def labels_in(self, file: str, column: str) -> Any:
        from domainbed_drm.datasets.tables.arrays import read_arrays

        labels = read_arrays(Path(file), column).get(column)
        return None if labels is None else labels.ravel().astype(str)

    def typed(self, classes: Sequence[str]) -> list[Any]:
        """So that they can be compared with a DataFrame's column of labels. Format 2 has no `label_type`."""
        label_type = self.encoding.label_type
        if label_type == "bool" or (not label_type and list(classes) == ["False", "True"]):
            return [name == "True" for name in classes]
        if label_type == "int" or (not label_type and all(re.fullmatch(r"0|-?[1-9]\d*", name) for name in classes)):
            return list(map(int, classes))
        return list(map(float, classes)) if label_type == "float" else list(classes)


class TableInputs(_FittedInputs):
    """Takes a DataFrame or a table's file; for a model of arrays, an array; for one of a text column alone, texts."""

    UNIT = "row"
    BATCH_SIZE = 1024

    def __init__(self, stored: Mapping[str, Any], hparams: Mapping[str, Any]):
        from domainbed_drm.datasets.tables.encoding import TableEncoding

        self.encoding, self.hparams = TableEncoding(**stored), hparams

    def samples(self, given: Any) -> Samples:
        from domainbed_drm.datasets.header import Columns

        frame = self._frame(_only_file(given))
        if not len(frame):
            raise InputError("the table has no row")
        columns = Columns(frame.columns)
        repeated = {place for name in self.encoding.ignored if name in columns for place in columns.places(name)}
        names = frame.iloc[:, sorted(repeated)]
        names.attrs = {}
        return Samples(names, self.encoding.stored(frame, self._embed))

    def tensors(self, items: Tensor) -> Tensor:
        return self.encoding.expanded(items)

    def labels_in(self, file: str, column: str) -> Any:
        from domainbed_drm.datasets.header import Columns, position_of
        from domainbed_drm.datasets.tables.arrays import holds_arrays

        if holds_arrays(Path(file)):
            return super().labels_in(file, column)
        frame = self._frame(file)
        return frame.iloc[:, position_of(column, frame.columns)] if column in Columns(frame.columns) else None

    @cached_property
    def _text_encoder(self) -> TextEncoder:
        return text_encoder(self.hparams, self.encoding.text_digest)

    def _embed(self, texts: Sequence[str]) -> np.ndarray:
        encoder = self._text_encoder
        encoder.note_cut(encoder.count_cut(texts), len(texts))
        return encoder.embed(texts)

    def _frame(self, given: Any) -> Any:
        import pandas as pd

        from domainbed_drm.datasets.tables.arrays import frame_of_inputs, holds_arrays
        from domainbed_drm.datasets.tables.file_formats import passed_over, read_frame, with_index_columns

        encoding = self.encoding
        if isinstance(given, pd.DataFrame):
            return with_index_columns(given, encoding.columns)
        is_text = [reading["kind"] for reading in encoding.readings.values()] == ["text"]
        if is_text and not _names_files(given):
            return pd.Series(given).to_frame(encoding.columns[0])
        if not isinstance(given, str | os.PathLike | np.ndarray | Tensor):
            raise InputError("this model takes one table: a DataFrame, or a file")
        if isinstance(given, np.ndarray | Tensor) or holds_arrays(Path(given)):
            x, names = _array_of(given)
            frame = frame_of_inputs(x).rename_axis(names.index.name)
            if list(frame.columns) != sorted(encoding.columns):
                raise InputError(
                    f"an array of {len(frame.columns)} columns doesn't fit this model, which was trained on "
                    f"{abridged(encoding.columns)}. A model of a table needs a DataFrame with its columns' names"
                )
            return frame
        frame = read_frame(str(given), encoding.columns, named=encoding.ignored, columns=encoding.header)
        if lines := passed_over(frame):
            note("in %s, passed over %s", given, lines)
        if empty := frame.attrs["empty"]:
            log.warning("these rows of %s have no value, and get no class: %s", given, abridged(empty))
        return frame.rename_axis("row")


class SeriesInputs(_FittedInputs):
    """Takes an array or a tensor of the shape (samples, channels, time), or a file that has one as x."""

    def __init__(self, stored: Mapping[str, Any], hparams: Mapping[str, Any]):
        from domainbed_drm.datasets.series import SeriesEncoding

        self.encoding = SeriesEncoding(**stored)

    def samples(self, given: Any) -> Samples:
        x, names = _array_of(_only_file(given))
        return Samples(names, torch.from_numpy(self.encoding.prepared(x)))


def raw_inputs_of(saved: Mapping[str, Any]) -> RawInputs:
    """A plugin's dataset stores no preprocessing, so its model takes only prepared tensors."""
    by_kind: dict[str, Any] = {
        IMAGES.name: ImageInputs,
        ROWS.name: TableInputs,
        TEXTS.name: TableInputs,
        SERIES.name: SeriesInputs,
    }
    return by_kind[saved["input_kind"]].stored_in(saved)


def _only_file(given: Any) -> Any:
    """The command line gives a list."""
    return given[0] if isinstance(given, list) and len(given) == 1 and isinstance(given[0], str) else given


def _names_files(given: Any) -> bool:
    """Or else it is a text, or several."""
    from domainbed_drm.datasets.tables.file_formats import ENDINGS

    def is_file(own: Any) -> bool:
        if not isinstance(own, str):
            return isinstance(own, os.PathLike)
        return os.path.exists(own) or (" " not in own and own.lower().endswith(ENDINGS))

    return all(map(is_file, given if isinstance(given, list) and given else [given]))


def _array_of(given: Any) -> tuple[np.ndarray, Any]:
    """And a DataFrame that numbers its samples from 1."""
    import pandas as pd

    from domainbed_drm.datasets.tables.arrays import read_arrays

    if is_file := isinstance(given, str | os.PathLike):
        given = read_arrays(Path(given))["x"]
    x = np.atleast_1d(given.numpy(force=True) if isinstance(given, Tensor) else given)
    return x, pd.DataFrame(index=pd.RangeIndex(1, len(x) + 1, name="row" if is_file else None))


def _image_files(entry: Any) -> list[str]:
    if not isinstance(entry, str | os.PathLike):
        raise InputError(f"this model takes image files, folders of them or PIL images, and not {type(entry).__name__}")
    path = os.fspath(entry)
    if not os.path.exists(path):
        raise InputError(f"{path} doesn't exist")
    if not (found := list(FolderScan().images(path)) if os.path.isdir(path) else [path]):
        raise InputError(f"the folder {path} holds no image")
    return found
