"""A saved model in use: from raw inputs to the names of classes."""

import re
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from domainbed_drm.algorithms.base import evaluating
from domainbed_drm.algorithms.drm import DRM
from domainbed_drm.algorithms.drm.mixing import Mixture
from domainbed_drm.algorithms.drm.weighting import combine
from domainbed_drm.core.console import progress_bar
from domainbed_drm.core.errors import InputError
from domainbed_drm.runtime.module_state import device_of
from domainbed_drm.training.raw_inputs import RawInputs, Samples, TableInputs, raw_inputs_of
from domainbed_drm.training.scores import as_class_logits

if TYPE_CHECKING:
    import pandas as pd


class Deployed:
    def __init__(self, model: Any, saved: Mapping[str, Any]):
        self.model, self.classes, self.preprocessing = model, list(saved["classes"]), raw_inputs_of(saved)
        if isinstance(self.preprocessing, TableInputs):
            self.classes = _typed(self.classes)
        self.algorithm = saved["args"]["algorithm"]
        self.sources = list(saved.get("sources", ()))
        self.heads: list[str] = []
        if isinstance(model, DRM):
            self.heads = self.sources + ["pooled"] * (model.layout.num_heads - len(self.sources))

    def equipped_model(self) -> Any:
        """The model, with our members wherever its class has none of that name."""
        members = {name: getattr(self, name) for name in ("classes", "sources", "preprocessing", "classify", "adapt")}
        vars(self.model).update({name: member for name, member in members.items() if not hasattr(self.model, name)})
        if isinstance(self.model, DRM) and type(self.model).adapt is DRM.adapt:
            vars(self.model)["adapt"] = self.adapt
        return self.model

    def classify(self, inputs: Any) -> "pd.DataFrame":
        """A row for each input, with its `class`, that class's probability as `confidence`, and DRM's weights.

        It takes image files, folders and PIL images; or a DataFrame, an array or a table's file. For a model of
        images, a tensor counts as prepared.
        """
        import pandas as pd

        if isinstance(inputs, Tensor) and not self.preprocessing.takes(inputs):
            reader, samples = RawInputs(), Samples(pd.DataFrame(index=range(len(inputs))), inputs)
        else:
            reader, samples = self.preprocessing, self.preprocessing.samples(inputs)
        rows = torch.empty(len(samples.items), 2 + len(self.heads), dtype=torch.double)
        with evaluating(self.model):
            start = 0
            for x in self._batches(reader, samples, "Classifying"):
                rows[start : start + len(x)] = self._classified(x).cpu()
                start += len(x)
        if rows[:, 1].isnan().any():
            raise InputError("the model's logits aren't finite for some of these inputs; did its training diverge?")
        classes = pd.Series(self.classes).to_numpy()[rows[:, 0].long().numpy()]
        weights = {f"weight_{head}": rows[:, 2 + place].numpy() for place, head in enumerate(self.heads)}
        found = pd.DataFrame({"class": classes, "confidence": rows[:, 1].numpy(), **weights}, samples.names.index)
        return pd.concat([samples.names.drop(columns=found.columns, errors="ignore"), found], axis=1)

    def adapt(self, unlabelled: Any, variant: str = "mix") -> Mixture:
        """As DRM.adapt, and it also takes all that `classify` takes."""
        if not isinstance(self.model, DRM):
            raise InputError(f"adapting needs a model of DRM's family, and this is one of {self.algorithm}")
        if self.preprocessing.takes(unlabelled):
            unlabelled = self._batches(self.preprocessing, self.preprocessing.samples(unlabelled), "Adapting")
        elif isinstance(self.preprocessing, TableInputs):  # a table's tensor is raw, so batches of one are too
            unlabelled = self._prepared_batches(unlabelled)
        return type(self.model).adapt(self.model, unlabelled, variant)

    def _prepared_batches(self, batches: Any) -> Iterator[Tensor]:
        for batch in batches:
            yield self.preprocessing(batch[0] if isinstance(batch, list | tuple) else batch)

    def _batches(self, reader: RawInputs, samples: Samples, title: str) -> Iterator[Tensor]:
        size = self.model.eval_batch_size(1024 if isinstance(reader, TableInputs) else 64)
        with progress_bar(len(samples.items), reader.UNIT, title) as progress:
            for x in reader.batches(samples, size):
                yield x.to(device_of(self.model))
                progress.update(len(x))

    def _classified(self, x: Tensor) -> Tensor:
        """For each sample its class, its confidence and the heads' weights."""
        model = self.model
        if isinstance(model, DRM):
            head_logits, weights = model.weigh_heads(x)
            logits = combine(head_logits, weights) if model.predicts_by_weights else model.predict(x)
        else:
            logits, weights = model.predict(x), x.new_empty(0, len(x))
        confidence, predicted = as_class_logits(logits[None], len(x))[0].softmax(dim=1).max(dim=1)
        return torch.stack([row.double() for row in (predicted, confidence, *weights)], dim=1)


def _typed(classes: list[str]) -> list[Any]:
    """As a DataFrame's column of labels has them, so that the two can be compared."""
    if classes == ["False", "True"]:
        return [False, True]
    return list(map(int, classes)) if all(re.fullmatch(r"0|-?[1-9]\d*", name) for name in classes) else classes
