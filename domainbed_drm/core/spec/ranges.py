"""What `--search` may say of a hyperparameter: the range that its draws come from."""

import json
import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from domainbed_drm.core.errors import InputError, unknown
from domainbed_drm.core.hparams import BACKBONE_HPARAMS, Hparam, checked_value, typed_value

KINDS = ("uniform", "log_uniform", "choice")


@dataclass(frozen=True)
class Range:
    kind: str
    values: list[Any]  # the choices, or the two ends

    @classmethod
    def read(cls, name: str, hparam: Hparam, written: Any) -> Self:
        if name in BACKBONE_HPARAMS:
            raise InputError(f"search can't draw {name}, which decides the data and the network; put it in grid")
        if not isinstance(written, dict) or len(written) != 1:
            example = "{ log_uniform = [1e-5, 1e-3] }"
            raise InputError(f"in search, {name} needs one of {', '.join(KINDS)}, as in {example}")
        ((kind, values),) = written.items()
        if kind not in KINDS:
            raise unknown(f"kind of range for {name}", kind, KINDS)
        if not isinstance(values, list) or not values:
            raise InputError(f"in search, the {kind} of {name} needs a list of values, not {json.dumps(values)}")
        values = [checked_value(name, hparam, typed_value(name, hparam, value)) for value in values]
        if kind != "choice":
            if len(values) != 2 or not all(type(value) in (int, float) for value in values) or values[0] >= values[1]:
                raise InputError(f"in search, the {kind} of {name} needs two numbers, the lower first")
            if kind == "log_uniform" and values[0] <= 0:
                raise InputError(f"in search, the log_uniform of {name} needs numbers above 0")
            if hparam.any_type or not isinstance(hparam.default, int | float):
                values = [float(value) for value in values]
        return cls(kind, values)

    def draw(self, stream: np.random.RandomState) -> Any:
        if self.kind == "choice":
            return self.values[stream.randint(len(self.values))]
        low, high = self.values
        is_whole = type(low) is int
        high += is_whole  # rounding down then gives each end its share
        if self.kind == "uniform":
            value = stream.uniform(low, high)
        else:
            value = 10 ** stream.uniform(math.log10(low), math.log10(high))
        return math.floor(value) if is_whole else value

    def stored(self) -> dict[str, list[Any]]:
        return {self.kind: self.values}


def range_text(stored: dict[str, list[Any]]) -> str:
    ((kind, values),) = stored.items()
    return f"{kind}({', '.join(map(json.dumps, values))})"
