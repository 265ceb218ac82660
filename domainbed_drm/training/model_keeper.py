"""Writes a run's model files, which `serving` reads."""

import copy
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from domainbed_drm.adapters.base import Sources
from domainbed_drm.adapters.heads.readout import check_readable, has_heads, read_sources
from domainbed_drm.algorithms.base import Trainable, as_class_logits, evaluating
from domainbed_drm.core.errors import InputError
from domainbed_drm.core.hparams import Hparams
from domainbed_drm.core.spec.run_spec import RunSpec
from domainbed_drm.core.store.portable import portable_args
from domainbed_drm.core.variants import TARGET_HEAD
from domainbed_drm.runtime.module_state import load_weights, plain_numbers, set_numbers
from domainbed_drm.runtime.randomness import side_stream
from domainbed_drm.runtime.tensor_files import save_tensors
from domainbed_drm.serving.adapted_head import head_checksum
from domainbed_drm.serving.calibration import Calibration, fitted_calibration
from domainbed_drm.serving.weights_place import remember_weights, without_weights_path
from domainbed_drm.training.batches.run_data import RunData
from domainbed_drm.training.evaluation.tally import Evaluation

# Relative paths, and the names of ignored columns.
_LEFT_OUT: dict[str, Any] = {"output_dir": "", "data_dir": "datasets", "cache_dir": None, "dataset_options": {}}
_MOST_TO_CALIBRATE = 20_000  # validation samples


class ModelKeeper:
    """Writes a run's model files. A hook's model gets its own, as model+NAME.pkl, if it is a copy of the algorithm."""

    def __init__(
        self,
        spec: RunSpec,
        args: dict[str, Any],
        hparams: Hparams,
        data: RunData,
        untrained: nn.Module,
        sources: Callable[[], Sources],
    ):
        self.spec, self._hparams, self._data, self._sources = spec, hparams, data, sources
        self._first_numbers = plain_numbers(untrained)
        self.best: dict[str, dict[str, Any]] = {}  # by variant
        if not spec.skip_model_save:
            remember_weights(args, hparams)
        self._description = {
            "args": portable_args(args) | _LEFT_OUT,
            "input_kind": data.sample_shape.kind.name,
            "input_dtype": data.sample_shape.dtype,
            "model_input_shape": tuple(data.input_shape),
            "model_num_classes": len(data.classes),
            "model_num_domains": len(spec.sources),
            "model_hparams": without_weights_path(hparams),
            "sources": [spec.info.domains[domain] for domain in spec.sources],
            "classes": data.classes,
            "image_shape": tuple(data.sample_shape),
            "preprocessing": data.preprocessing and asdict(data.preprocessing),
            "encoding": data.encoding and asdict(data.encoding),
            "backbone_digest": data.frozen.digest if data.frozen else "",
        }

    def after_record(self, step: int, models: Mapping[str, Any], evaluation: Evaluation) -> None:
        """`models` is by variant, with the algorithm under the empty name."""
        spec, is_last = self.spec, evaluation.is_last
        if spec.skip_model_save:
            return
        snapshot = partial(self._snapshot, step, evaluation)
        for name, model in models.items():
            if type(model) is not type(models[""]):
                continue
            if spec.keeps_best_model and name in evaluation.improved:
                self.best[name] = snapshot(model)
            if spec.save_model_every_checkpoint:
                self._write(f"model_step{step}", name, snapshot(model), model)
            if is_last:
                self._write("model", name, snapshot(model), model)
        for name in evaluation.recommended:  # it has a best step of its own, and that is what the tables score
            if spec.keeps_best_model and name in evaluation.improved:
                self.best[name] = snapshot(models[""])
        for name, best in self.best.items() if is_last and spec.keeps_best_model else ():
            self._write("model_best", name, best, models[""])

    def state_dict(self) -> dict[str, Any]:
        return self.best

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.best = dict(state)

    def _snapshot(self, step: int, evaluation: Evaluation, model: nn.Module) -> dict[str, Any]:
        # Only those that training has changed, since the others may follow hyperparameters that a loader replaces.
        numbers = dict(plain_numbers(model).items() - self._first_numbers.items())
        return {"step": step, "model_dict": evaluation.weights_of(model), "numbers": dict(sorted(numbers.items()))}

    def _write(self, stem: str, variant: str, snapshot: dict[str, Any], like: Trainable) -> None:
        name = f"{stem}+{variant}.pkl" if variant else f"{stem}.pkl"
        is_for_use = not self.spec.test_envs and stem == "model_best"  # as fit makes it
        if is_for_use or TARGET_HEAD in self.spec.adapters:  # other runs are spared a pass over the sources
            with side_stream(0):
                snapshot = snapshot | self._from_sources(snapshot, like, is_for_use)
        save_tensors(Path(self.spec.output_dir, name), self._description | snapshot)

    def _from_sources(self, snapshot: Mapping[str, Any], like: Trainable, is_for_use: bool) -> dict[str, Any]:
        found: dict[str, Any] = {}
        with suppress(InputError):  # it is a good model all the same, and `adapt` says why it can't be adapted
            model = copy.deepcopy(like)
            load_weights(model, snapshot["model_dict"])
            set_numbers(model, self._first_numbers | snapshot.get("numbers", {}))
            with evaluating(model):
                found |= self._calibrations(model) if is_for_use else {}
                check_readable(model)
                calibration = Calibration.stored_in(found, is_mixed=has_heads(model))
                summary = read_sources(calibration.shifted(model), self._sources()).summary
            if is_for_use:
                summary = summary._replace(temperature=calibration.temperature)
            found |= {"source_summary": summary._asdict(), "head_checksum": head_checksum(model)}
            found["label_column"] = self.spec.dataset_options.get("label", "label")
        return found

    def _calibrations(self, model: Trainable) -> dict[str, Any]:
        found: dict[str, Any] = {}
        known_shift = torch.zeros(len(self._data.classes))
        if self._hparams.get("class_balanced"):  # it has learnt that all classes are equally frequent
            found["class_weights"] = self._balancing_weights()
            known_shift = -found["class_weights"].log().float()
        ways = {"calibration": model.predict}
        if has_heads(model):
            ways["mixed_calibration"] = lambda x: model.head_logits(x)[: len(self.spec.sources)].mean(dim=0)
        for key, predict in ways.items():
            batches = [(predict(x).float().cpu(), y.cpu()) for x, y in self._validation_batches()]
            logits, labels = map(torch.cat, zip(*batches, strict=True))
            found[key] = fitted_calibration(
                as_class_logits(logits[None], len(labels))[0], labels, known_shift
            )._asdict()
        return found

    def _balancing_weights(self) -> Tensor:
        """A class without a training sample has not been weighed up."""
        labels = np.concatenate([self._data.labels(self._data.split(domain, "in")) for domain in self.spec.sources])
        counts = torch.from_numpy(np.bincount(labels, minlength=len(self._data.classes))).double()
        return torch.where(counts > 0, counts.sum() / counts.count_nonzero() / counts, 1)

    def _validation_batches(self) -> Iterator[tuple[Tensor, Tensor]]:
        """The same share of each source."""
        sizes = [len(self._data.split(domain, "out")) for domain in self.spec.sources]
        for size, batches in zip(sizes, self._sources().validation, strict=True):
            wanted = math.ceil(size * _MOST_TO_CALIBRATE / sum(sizes))
            for x, y in batches:
                yield x[:wanted], y[:wanted]
                if (wanted := wanted - len(y)) <= 0:
                    break
