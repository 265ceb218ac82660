"""What a run's records hold beyond accuracies. It is read only for the tables and figures that need it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from domainbed_drm.core.spec.identity import ADD_ONS
from domainbed_drm.core.store.records import Record
from domainbed_drm.results.reading.metric_values import recorded_metrics, split_names

_LASTING = ("args", "hparams", "versions", "plugins", "format_version", "n_parameters", "inference_time")


@dataclass(frozen=True)
class Details:
    last: Record  # of the last record, what describes the whole run
    metrics: Sequence[str]  # those that it recorded beside accuracy
    chosen: Mapping[tuple[str, int], Record]  # by variant and step: the hyperparameters that validation chose
    losses: np.ndarray  # by step, NaN where there is none
    step_times: np.ndarray
    diagnostics: dict[str, np.ndarray]  # (step, domain, IN or OUT)

    @classmethod
    def of(cls, records: Sequence[Record], n_domains: int) -> "Details":
        splits = split_names(n_domains)

        def diagnostic(name: str) -> np.ndarray:
            means = (record.get("diagnostics", {}).get(name, {}) for record in records)
            return _numbers(of.get(split) for of in means for split in splits).reshape(len(records), n_domains, 2)

        return cls(
            {key: records[-1][key] for key in _LASTING if key in records[-1]},
            [info.name for info in recorded_metrics(records[-1])],
            {(name, r["step"]): own for r in records for name, own in r.get("chosen_by_validation", {}).items()},
            _numbers(record.get("nll", record.get("loss")) for record in records),  # nll is the loss less its penalty
            _numbers(record.get("step_time") for record in records),
            {name: diagnostic(name) for name in records[-1].get("diagnostics", {})},
        )

    def joined_with(self, other: "Details") -> "Details":
        """As of one run with the hooks and adapters of both."""
        if not self.last:
            return self
        ours, theirs = self.last["args"], other.last["args"]
        args = ours | {name: sorted({*ours.get(name, ()), *theirs.get(name, ())}) for name in (*ADD_ONS, "plugin")}
        last = self.last | {"args": args, "hparams": other.last["hparams"] | self.last["hparams"]}
        return replace(self, last=last, chosen={**other.chosen, **self.chosen})

    def with_evaluation(self, other: "Details", names: Mapping[str, str], step: np.ndarray, n_steps: int) -> "Details":
        """With the diagnostics that a later scoring of the model at that step has added. `names` renames variants."""
        diagnostics = dict(self.diagnostics)
        chosen = {(names.get(variant, variant), at): own for (variant, at), own in other.chosen.items()}
        for name, values in other.diagnostics.items():
            ours = diagnostics.get(name, np.full((n_steps, *values.shape[1:]), np.nan)).copy()
            ours[step] = np.where(np.isnan(ours[step]), values, ours[step])
            diagnostics[name] = ours
        return replace(self, diagnostics=diagnostics, chosen=chosen | dict(self.chosen))


NO_DETAILS = Details({}, (), {}, np.empty(0), np.empty(0), {})


def _numbers(values: Iterable[Any]) -> np.ndarray:
    numbers = np.array([value if isinstance(value, int | float) else None for value in values], dtype=float)
    return np.where(np.isfinite(numbers), numbers, np.nan)
