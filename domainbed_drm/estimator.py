"""`fit` and a `Model`, behind scikit-learn's interface."""

import tempfile
import threading
from collections.abc import Mapping, Sequence
from numbers import Integral
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_consistent_length, check_is_fitted, column_or_1d, validate_data

from domainbed_drm.algorithms.drm.model import DRM
from domainbed_drm.api import fit_model
from domainbed_drm.core.console import quietly
from domainbed_drm.core.errors import InputError, Unfinished, abridged, counted
from domainbed_drm.core.hparams import declared_hparams
from domainbed_drm.core.registry import ALGORITHMS
from domainbed_drm.core.variants import TARGET_HEAD
from domainbed_drm.datasets.tables.arrays import frame_of_inputs
from domainbed_drm.serving.model import Model
from domainbed_drm.serving.model_file import model_of

_LABEL, _DOMAIN = "__label__", "sample_domain"
_LABEL_TYPES = {"b": "bool", "i": "int", "u": "int", "f": "float"}
_MASKED = -1  # skada's label for a sample of the target
_one_at_a_time = threading.Lock()  # training draws from the process's random streams


class DomainClassifier(ClassifierMixin, BaseEstimator):
    """A scikit-learn classifier for tables and vectors. Its parameters are flags of `fit`, and None is their default.

    `random_state` seeds the splits and the training. Once it is fitted, `model_` is its `Model`.
    """

    # With metadata routing, it asks for sample_domain as skada's estimators do.
    __metadata_request__fit = __metadata_request__score = {"sample_domain": True}
    __metadata_request__predict = __metadata_request__predict_proba = {"sample_domain": True}

    def __init__(
        self,
        algorithm: str | type | None = None,
        *,
        hparams: Mapping[str, Any] | None = None,
        dataset_options: Mapping[str, Any] | None = None,
        hooks: Sequence[str] | None = None,
        select_by: str | None = None,
        steps: int | None = None,
        patience: int | None = None,
        holdout_fraction: float = 0.2,
        refit: bool = True,
        device: str = "cpu",
        random_state: Any = 0,
    ):
        self.algorithm = algorithm
        self.hparams = hparams
        self.dataset_options = dataset_options
        self.hooks = hooks
        self.select_by = select_by
        self.steps = steps
        self.patience = patience
        self.holdout_fraction = holdout_fraction
        self.refit = refit
        self.device = device
        self.random_state = random_state

    def fit(self, X: Any, y: Any, sample_domain: Any = None) -> Self:
        """Rows with a negative `sample_domain` are the target: it adapts to them, and never reads their labels."""
        if y is None:
            raise InputError("DomainClassifier requires y to be passed, but the target y is None")
        rows, labels = self._table(X, reset=True), column_or_1d(y, warn=True)
        check_consistent_length(rows, labels, sample_domain)
        domains = self._domains(rows, sample_domain)
        is_target = (domains < 0).to_numpy() if domains.dtype.kind in "if" else np.zeros(len(rows), dtype=bool)
        if len(targets := domains[is_target].unique()) > 1:
            raise InputError(f"sample_domain has the targets {abridged(targets)}, and a model adapts to only one")
        with quietly():
            classes, codes = _classes_of(labels[~is_target])
            model = self._trained(rows[~is_target], codes, domains[~is_target])
            self.model_, self.classes_ = _with_classes(model, classes, getattr(y, "name", None)), classes
            if is_target.any():
                self.model_.adapt(rows[is_target], TARGET_HEAD)
        return self

    def adapt(self, X: Any, y: Any = None) -> Self:
        """Fits `target_head` to one new domain. `y` has None or NaN where it is unknown, or -1 if that is no class."""
        check_is_fitted(self)
        if pd.api.types.is_list_like(y) and _MASKED not in self.classes_.tolist():
            y = pd.Series(column_or_1d(np.asarray(y, dtype=object)))
            y = y.mask(y.isin([_MASKED]))
        with quietly():
            self.model_.adapt(self._table(X), TARGET_HEAD, labels=y)
        return self

    def predict(self, X: Any, sample_domain: Any = None) -> np.ndarray:
        """Here and below, `sample_domain` is only accepted: one model predicts all rows."""
        weighed = self.predict_proba(X) * self.model_.preparation()["class_weights"]
        return self.classes_[weighed.argmax(axis=1)]

    def predict_proba(self, X: Any, sample_domain: Any = None) -> np.ndarray:
        """Calibrated, in the order of `classes_`."""
        check_is_fitted(self)
        with quietly():
            return self.model_.predict_proba(self._table(X))

    def score(self, X: Any, y: Any, sample_weight: Any = None, sample_domain: Any = None) -> float:
        """The accuracy."""
        return super().score(X, y, sample_weight)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "model_")

    def __getstate__(self) -> dict[str, Any]:
        """It holds what a model file holds, and so no optimizer and no frozen backbone."""
        state = super().__getstate__()
        return state | {"model_": self.model_._contents()} if "model_" in state else state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"model_": model_of(state["model_"], "cpu", {})} if "model_" in state else state)

    def _table(self, X: Any, *, reset: bool = False) -> pd.DataFrame:
        if not isinstance(X, pd.DataFrame):
            X = pd.DataFrame(validate_data(self, X, reset=reset, ensure_all_finite="allow-nan"))
        elif reset or not hasattr(self, "feature_names_in_"):
            validate_data(self, X, reset=reset, skip_check_array=True)
        else:
            return X  # the model finds its columns by their names
        numbered = frame_of_inputs(np.empty((0, X.shape[1]))).columns
        return X.set_axis(getattr(self, "feature_names_in_", numbered), axis=1).reset_index(drop=True)

    def _domains(self, rows: pd.DataFrame, sample_domain: Any) -> pd.Series:
        if named := {"label", "domain"} & set(self.dataset_options or {}):
            raise InputError(
                f"fit takes the labels as y and the domains as sample_domain, so drop {abridged([*named])}"
            )
        if sample_domain is None:
            return pd.Series(0, rows.index)
        domains = pd.Series(column_or_1d(sample_domain)).infer_objects()
        if domains.isna().any():
            raise InputError(f"sample_domain has {counted(domains.isna().sum(), 'gap')}; give each row a domain")
        return domains

    def _trained(self, rows: pd.DataFrame, codes: np.ndarray, domains: pd.Series) -> Model:
        options = self.get_params(deep=False)
        state = options.pop("random_state")
        seed = int(state) if isinstance(state, Integral) else int((state or np.random.RandomState()).randint(2**32))
        if domains.nunique() == 1:  # a run needs two, so it gets random halves
            domains = pd.Series(np.random.RandomState(seed).permutation(len(rows)) % 2, rows.index)
        # The table's reader would ask whether a class such as -1 or NA marks a gap, so it gets plain names.
        table = rows.assign(**{_LABEL: [f"class{code:04}" for code in codes], _DOMAIN: domains})
        options["dataset_options"] = _table_options(self.dataset_options or {}, rows.columns)
        options["hparams"] = _without_other_selectors(self.algorithm, self.hparams or {})
        with _one_at_a_time, tempfile.TemporaryDirectory() as folder:
            options |= {"output": Path(folder, "model.pkl"), "cache_dir": folder, "seed": seed, "trial_seed": seed}
            try:
                return fit_model(dataset=table, **options)
            except Unfinished as error:
                # A search would take Ctrl-C for one failed fit, and go on.
                raise error.__cause__ or KeyboardInterrupt from None


def _table_options(given: Mapping[str, Any], columns: pd.Index) -> dict[str, Any]:
    """A value that marks a gap in X, such as 0 or 9999, may also be a domain's name."""
    missing = {} if given.get("missing") is None else given["missing"]
    by_column = missing if isinstance(missing, Mapping) else dict.fromkeys(columns, missing)
    # No domain is held out, so a subject may be in several. Its rows still stay on one side of the cut.
    return {"duplicates": "keep", **given, "label": _LABEL, "domain": _DOMAIN, "missing": {_DOMAIN: [], **by_column}}


def _classes_of(labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    if gaps := pd.isna(labels).sum():
        raise InputError(f"y contains NaN or None in {counted(gaps, 'row')}; leave those out, and give them to adapt")
    check_classification_targets(labels)
    classes, codes = np.unique(labels, return_inverse=True)
    if len(classes) < 2:
        raise InputError(f"the sources have {len(classes)} class{'es' * (not len(classes))}, and two are needed")
    return classes, codes


def _without_other_selectors(algorithm: Any, hparams: Mapping[str, Any]) -> dict[str, Any]:
    """Scoring those that DRM doesn't predict by would take half of the time."""
    cls = ALGORITHMS[algorithm] if isinstance(algorithm, str) else algorithm
    if not (isinstance(cls, type) and issubclass(cls, DRM)):
        return dict(hparams)
    selector = hparams.get("drm_selector", declared_hparams(cls)["drm_selector"].default)
    return {"drm_selectors": [selector], "drm_gamma_grid": [], **hparams}


def _with_classes(model: Model, classes: np.ndarray, column: Any) -> Model:
    saved = model._contents()
    if len(saved["classes"]) < len(classes):
        raise InputError("a class occurs only in rows whose sample_domain stands for a gap")
    encoding = saved["encoding"] | {"label_type": _LABEL_TYPES.get(classes.dtype.kind, "str")}
    named = {"classes": list(map(str, classes)), "encoding": encoding, "label_column": str(column or "label")}
    return model_of(saved | named, "cpu", {})
