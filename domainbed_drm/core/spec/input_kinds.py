"""What a sample is: an image, a row of numbers, a series or a text. A dataset states it, and a model file keeps it."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from domainbed_drm.core.errors import unknown
from domainbed_drm.core.hparams import Hparam, one_of

HUB_NAME = r"hf(/\w[\w.-]*){1,2}"
SERIES_CNN = "cnn1d"


def check_text_encoder_name(name: Any) -> None:
    if not isinstance(name, str) or not re.fullmatch(HUB_NAME, name):
        raise ValueError('must name a text encoder from Hugging Face, as "hf/OWNER/NAME"')


@dataclass(frozen=True, eq=False)
class InputKind:
    """How each kind's raw inputs are prepared is in serving/raw_inputs.py."""

    name: str
    encoder: str  # the default, which is trained from scratch
    hparams: Mapping[str, Hparam] = field(default_factory=dict)  # in place of an algorithm's, on the user's own data


IMAGES = InputKind("images", "cnn")  # large ones get a ResNet instead
ROWS = InputKind("rows", "mlp")
SERIES = InputKind("series", SERIES_CNN, {"backbone": Hparam(SERIES_CNN)})
# The dataset embeds them with the backbone, and the encoder gets their vectors.
TEXTS = InputKind(
    "texts",
    "mlp",
    {
        "backbone": Hparam("hf/sentence-transformers/all-MiniLM-L6-v2", check=check_text_encoder_name),
        "freeze_backbone": Hparam(True, check=one_of(True)),
    },
)
INPUT_KINDS = {kind.name: kind for kind in (IMAGES, ROWS, SERIES, TEXTS)}


class InputShape(tuple[int, ...]):
    """A sample's shape. It also takes the kind and the type of its values through any algorithm to `Featurizer`."""

    kind: InputKind
    dtype: str  # torch's name for it

    def __new__(cls, sides: Sequence[int], kind: str = "", dtype: str = "float32") -> Self:
        """DomainBed's interface has only a shape, so without a `kind` three axes are an image, and all else a row."""
        shape = super().__new__(cls, map(int, sides))
        if kind and kind not in INPUT_KINDS:
            raise unknown("kind of input", str(kind), INPUT_KINDS)
        shape.kind = INPUT_KINDS[kind] if kind else IMAGES if len(shape) == 3 else ROWS
        shape.dtype = dtype
        return shape

    @classmethod
    def of(cls, shape: Sequence[int]) -> Self:
        return shape if isinstance(shape, cls) else cls(shape)

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, (tuple(self),)  # a saved file must hold only plain values
