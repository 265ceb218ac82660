"""A trained model in use: from raw inputs to the names of classes."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from domainbed_drm.adapters.heads.readout import has_heads
from domainbed_drm.algorithms.base import Trainable, as_class_logits, evaluating
from domainbed_drm.algorithms.drm.model import DRM
from domainbed_drm.core.console import progress_bar
from domainbed_drm.core.errors import InputError, note, unknown
from domainbed_drm.core.spec.input_kinds import InputShape
from domainbed_drm.core.store.files import check_output_file
from domainbed_drm.core.variants import MIXTURES, TARGET_HEAD
from domainbed_drm.networks.pretrained import blank_batch
from domainbed_drm.runtime.module_state import cpu_copy, device_of
from domainbed_drm.runtime.tensor_files import save_tensors
from domainbed_drm.serving.adapted_head import fit_head, predict_with_head
from domainbed_drm.serving.calibration import Calibration
from domainbed_drm.serving.plain_module import PlainModule
from domainbed_drm.serving.raw_inputs import RawInputs, Samples
from domainbed_drm.serving.weights_place import without_weights_path

if TYPE_CHECKING:
    import pandas as pd

_OWN_ATTRIBUTES = ("algorithm", "preprocessing", "classes", "sources", "training", "_saved")
_HOW_TO_ADAPT = (
    'write adapt(inputs, "target_head", labels=labels), with a label for each input and None where it is unknown'
)
_OF_SCIKIT_LEARN = ("fit", "score", "decision_function", "get_params", "classes_")


class Model(nn.Module):
    """What `load_model` gives. Any other attribute is the algorithm's, such as DRM's `head_logits` or a plugin's own.

    `preprocessing` turns raw inputs into the tensors that the algorithm was trained on. Raw inputs are image files,
    folders and PIL images; or a DataFrame, an array, texts or a table's file.
    """

    algorithm: Trainable
    preprocessing: RawInputs
    classes: list[Any]
    sources: list[str]
    _saved: dict[str, Any]  # what its file holds beside the weights

    def __init__(
        self,
        algorithm: Trainable,
        preprocessing: RawInputs,
        classes: Sequence[str],
        sources: Sequence[str],
        saved: Mapping[str, Any],
    ):
        super().__init__()
        self._saved = {key: value for key, value in saved.items() if key not in ("model_dict", "format_version")}
        self.algorithm, self.preprocessing = algorithm, preprocessing
        self.classes, self.sources = preprocessing.typed(classes), list(sources)
        self.eval()

    def predict(self, x: Tensor) -> Tensor:
        """Logits for prepared inputs, in the order of `classes`. Those of a model from `fit` are calibrated."""
        self._check_prepared(x)
        if TARGET_HEAD in self._saved:
            return self._with_weights(x)[0]
        return self._calibration()(self.algorithm.predict(x))

    def predict_proba(self, inputs: Any) -> np.ndarray:
        """Of the shape (samples, classes), for all that `classify` takes."""
        outcomes = self._outcomes(*self._samples(inputs))
        return torch.cat([probabilities for probabilities, _ in outcomes]).numpy()

    def classify(self, inputs: Any, *, probabilities: bool = False) -> "pd.DataFrame":
        """A row for each raw input, with its `class`, that class's probability as `confidence`, and DRM's weights.

        `probabilities` adds a column p_CLASS for each class. For a model of images or of a plugin's dataset, a tensor
        counts as prepared.
        """
        import pandas as pd

        reader, samples = self._samples(inputs)
        batches = []
        for p, shares in self._outcomes(reader, samples):
            best = (p * self._saved.get("class_weights", 1)).argmax(dim=1, keepdim=True)
            batches.append((best[:, 0], p.gather(1, best)[:, 0], p if probabilities else p[:, :0].clone(), shares))
        predicted, confidence, by_class, weights = (torch.cat(column).numpy() for column in zip(*batches, strict=True))
        columns = {"class": pd.Series(self.classes).to_numpy()[predicted], "confidence": confidence}
        columns |= {f"p_{name}": own for name, own in zip(self.classes, by_class.T, strict=False)}
        for head, own in zip([*self.sources, "pooled"], weights.T, strict=False):
            columns[f"weight_{head}"] = own
        found = pd.DataFrame(columns, samples.names.index)
        return pd.concat([samples.names.drop(columns=found.columns, errors="ignore"), found], axis=1)

    def adapt(self, unlabelled: Any, *args: Any, **kwargs: Any) -> Any:
        """Fits this model to one domain, given as all that `classify` takes or as batches of tensors.

        `adapt(inputs, "target_head", labels=None)` returns a sentence on what it did. `labels` has one for each input,
        and None or NaN where it is unknown. Any other call is the algorithm's own `adapt`, such as DRM's for `mix`.
        """
        variant = args[0] if args else kwargs.get("variant", "mix")
        if isinstance(variant, str) and variant == TARGET_HEAD:
            if kwargs.keys() - {"variant", "labels"}:
                raise InputError(f"target_head takes only labels: {_HOW_TO_ADAPT}")
            return self._fit_head(unlabelled, *args, **kwargs)
        adapt: Any = getattr(self.algorithm, "adapt", None)
        if getattr(type(self.algorithm), "adapt", DRM.adapt) is DRM.adapt:  # a plugin's own may take anything
            if not isinstance(variant, str) or len(args) > 1 or kwargs.keys() - {"variant"}:
                raise InputError(f"only target_head takes labels: {_HOW_TO_ADAPT}")
            if variant not in MIXTURES:
                raise unknown("variant", variant, [*MIXTURES, TARGET_HEAD])
        if adapt is None:
            name = type(self.algorithm).__name__
            raise InputError(
                f"mix needs a model of DRM's family, and this is one of {name}; try the variant target_head"
            )
        reader = self.preprocessing
        if reader.is_raw(unlabelled):
            unlabelled = self._batches(reader, reader.samples(unlabelled), "Adapting")
        elif reader.TENSORS_ARE_RAW:
            unlabelled = _prepared_batches(reader, unlabelled)
        outcome = adapt(unlabelled, *args, **kwargs)
        self._saved.pop(TARGET_HEAD, None)
        return outcome

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes or replaces a file for `load_model` and `predict`, with whatever `adapt` has fitted."""
        check_output_file(Path(path), "the model's path")
        contents = self._contents()
        save_tensors(Path(path), contents | {"model_hparams": without_weights_path(contents["model_hparams"])})
        head = "with its head for the target" if TARGET_HEAD in self._saved else "which has no head for a target"
        note("saved the model, %s, as %s", head, path)

    def as_module(self) -> nn.Module:
        """A copy that does what `predict` does now, which torch.export takes. It includes any frozen backbone."""
        shape = InputShape(self._saved["image_shape"], self._saved["input_kind"], self._saved["input_dtype"])
        x = blank_batch(2, shape).to(device_of(self))
        return PlainModule(self.algorithm, self._calibration(), self._saved.get(TARGET_HEAD), x)

    def preparation(self) -> dict[str, Any]:
        """Plain values for JSON, with which a program without this package prepares inputs and names the classes."""
        learnt = getattr(self.preprocessing, "encoding", None) or getattr(self.preprocessing, "steps", None)
        weights = self._saved.get("class_weights", torch.ones(len(self.classes))).tolist()
        return {"classes": list(self.classes), "class_weights": weights} | (asdict(learnt) if learnt else {})

    def forward(self, x: Tensor) -> Tensor:
        """As `predict`."""
        return self.predict(x)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """The algorithm's, under the same keys as in a model file."""
        return self.algorithm.state_dict(*args, **kwargs)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        own = {key: state_dict.pop(key) for key in list(state_dict) if key.startswith(prefix)}
        state_dict.update({f"{prefix}algorithm.{key.removeprefix(prefix)}": value for key, value in own.items()})
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        # With the algorithm's __deepcopy__, a copy of the model would be a copy of the algorithm alone.
        if name in _OWN_ATTRIBUTES or name.startswith("__"):
            return super().__getattr__(name)
        if name in _OF_SCIKIT_LEARN and (name == "fit" or not hasattr(self.algorithm, name)):
            raise AttributeError(f"a Model has no {name}; DomainClassifier is the one with scikit-learn's interface")
        return getattr(self.algorithm, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _OWN_ATTRIBUTES or hasattr(type(self), name) or name in vars(self):
            super().__setattr__(name, value)
        else:
            setattr(self.algorithm, name, value)

    def _contents(self) -> dict[str, Any]:
        """What `model_of` builds it from."""
        return self._saved | {"model_dict": cpu_copy(self.state_dict())}

    def _check_prepared(self, x: Any) -> None:
        if not isinstance(x, Tensor):
            given = type(x).__name__
            raise InputError(
                f"predict takes a prepared tensor, and no {given}; give raw inputs to classify or predict_proba"
            )
        if self.preprocessing.TENSORS_ARE_RAW:
            wanted = tuple(self._saved["image_shape"])
            if x.dim() != 1 + len(wanted) or x.shape[1] != wanted[0]:
                raise InputError(
                    f"predict takes prepared inputs of the shape (samples, {', '.join(map(str, wanted))}), and not "
                    f"{tuple(x.shape)}; give raw inputs to classify or predict_proba"
                )

    def _calibration(self) -> Calibration:
        algorithm = self.algorithm
        is_mixed = has_heads(algorithm) and (TARGET_HEAD in self._saved or algorithm.is_mixed)
        return Calibration.stored_in(self._saved, is_mixed=is_mixed)

    def _shifted(self) -> Trainable:
        return Calibration.stored_in(self._saved, is_mixed=has_heads(self.algorithm)).shifted(self.algorithm)

    def _fit_head(self, inputs: Any, variant: str, labels: Any = None) -> str:
        if isinstance(inputs, Tensor) or self.preprocessing.is_raw(inputs):
            batches = self._batches(*self._samples(inputs), "Adapting")
        else:
            reader = self.preprocessing if self.preprocessing.TENSORS_ARE_RAW else RawInputs()
            batches = (x.to(device_of(self)) for x in _prepared_batches(reader, inputs))
        self._saved[TARGET_HEAD], sentence = fit_head(self._shifted(), self._saved, batches, labels)
        note("%s", sentence)
        return sentence

    def _with_weights(self, x: Tensor) -> tuple[Tensor, Tensor]:
        if TARGET_HEAD in self._saved:
            return predict_with_head(self._shifted(), self._saved[TARGET_HEAD], x)
        logits, weights = self.algorithm.predict_with_weights(x)
        return self._calibration()(logits), weights

    def _samples(self, inputs: Any) -> tuple[RawInputs, Samples]:
        is_prepared = isinstance(inputs, Tensor) and not self.preprocessing.TENSORS_ARE_RAW
        reader = RawInputs() if is_prepared else self.preprocessing
        return reader, reader.samples(inputs)

    def _batches(self, reader: RawInputs, samples: Samples, title: str) -> Iterator[Tensor]:
        size = self.algorithm.eval_batch_size(reader.BATCH_SIZE)
        with progress_bar(len(samples.items), reader.UNIT, title) as progress:
            for start in range(0, len(samples.items), size):
                x = reader.tensors(samples.items[start : start + size])
                yield x.to(device_of(self))
                progress.update(len(x))

    def _outcomes(self, reader: RawInputs, samples: Samples) -> Iterator[tuple[Tensor, Tensor]]:
        """Each batch's probabilities and its heads' weights, both with a row for each sample."""
        for x in self._batches(reader, samples, "Classifying"):
            with evaluating(self):
                logits, weights = self._with_weights(x)
            probabilities = as_class_logits(logits[None], len(x))[0].cpu().double().softmax(dim=1)
            if probabilities.isnan().any():
                raise InputError("the model's logits aren't finite for some of these inputs; did its training diverge?")
            yield probabilities, weights.T.cpu().double()


def _prepared_batches(reader: RawInputs, batches: Any) -> Iterator[Tensor]:
    for batch in batches:
        yield reader(batch[0] if isinstance(batch, list | tuple) else batch)  # as a DataLoader gives it
