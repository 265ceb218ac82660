"""Where the files that a finished run read are today. Its jobs check by their content that they are the same."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from domainbed_drm.core.errors import InputError
from domainbed_drm.core.registry import absolute_reference, dataset_info, dataset_name, is_own_data, split_reference
from domainbed_drm.core.spec.run_spec import RunSpec
from domainbed_drm.results.reading.run_scores import RunScores


@dataclass(frozen=True)
class Places:
    datasets: Sequence[str]  # names, and references such as table:FILE
    options: Mapping[str, Any]
    weights: Sequence[str]
    data_dir: str | None

    def __post_init__(self) -> None:
        if self.options.keys() - {"pattern"}:
            raise InputError("the data is read as its runs read it, so --dataset_options takes only a new pattern")

    def options_of(self, run: RunScores) -> dict[str, Any]:
        args = run.details.last["args"]
        is_manifest = args.get("dataset_source", "").startswith("manifest:")
        return {**(args.get("dataset_options") or {}), **(self.options if is_manifest else {})}

    def named(self, run: RunScores) -> str | None:
        """The one of `datasets` that stands for this run's. A file that was renamed is known by its content."""
        args = run.details.last["args"]
        kind = args.get("dataset_source", "").partition(":")[0]
        references = [given for given in self.datasets if is_own_data(given) and split_reference(given)[0] == kind]
        for given in (*references, *self.datasets):
            if dataset_name(given) == run.dataset:
                return given
        options = self.options_of(run)
        return next((given for given in references if _digest(given, options) == args["dataset_digest"]), None)

    def dataset_of(self, run: RunScores) -> str:
        if "dataset_source" not in run.details.last["args"]:
            return run.dataset
        if (given := self.named(run)) and is_own_data(given):
            return absolute_reference(given)
        kind, path = split_reference(run.details.last["args"]["dataset_source"])
        if found := self._find(path, run):
            return f"{kind}:{found}"
        raise InputError(f"{run.dataset} was read from {path}, which is gone. Say where it is: --datasets {kind}:PATH")

    def weights_of(self, run: RunScores) -> str | None:
        """Only those that a model's file doesn't hold: a frozen backbone's, and a folder with its configuration."""
        digest = run.details.last["args"].get("weights_digest")
        if not digest or not (run.hparams.get("freeze_backbone") or run.hparams["backbone"].startswith("hf/")):
            return None
        path = run.hparams["backbone_weights"]
        for place in filter(None, (*self.weights, self._find(path, run))):
            if RunSpec(hparams={"backbone_weights": place}).args()["weights_digest"] == digest:
                return os.path.abspath(place)
        others = f", and {', '.join(self.weights)} holds others" * bool(self.weights)
        raise InputError(
            f"the backbone's weights are no longer at {path}{others}. Say where they are: --backbone_weights PATH"
        )

    def _find(self, path: str, run: RunScores) -> str | None:
        """In --data_dir, where it was, or where it would be had it moved along with the sweep."""
        places = [os.path.join(self.data_dir, Path(path).name)] if self.data_dir else []
        places += [path, os.path.join(run.path, os.path.relpath(path, run.recorded_dir or run.path))]
        return next(filter(os.path.exists, map(os.path.abspath, places)), None)


def _digest(reference: str, options: Mapping[str, Any]) -> str | None:
    try:
        return dataset_info(reference, options).digest
    except InputError:  # it may be another of the sweep's datasets, with other columns
        return None
