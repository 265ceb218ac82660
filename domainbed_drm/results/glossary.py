"""What the names in a table's rows mean, for a reader of the report who has never seen the manual."""

from collections.abc import Sequence

from domainbed_drm.core.variants import Family, Variant
from domainbed_drm.results.rows import Row

_SELECTORS = {
    "pem": "the one that is surest of its answer",
    "csm": "the one whose domain's mean features point most nearly the same way",
    "l2sm": "the one whose domain's mean features are nearest",
    "nnm": "that of the domain that a small network takes the input to be from",
}
_BY_NAME = {
    "uniform": "the plain mean of the training domains' classifiers",
    "mix": "the training domains' classifiers under weights fitted to the test inputs, scaled by how good the fit is",
    "mix-full": "the training domains' classifiers under weights fitted to the test inputs, however poor the fit",
    "sma": "a running average of the model's weights",
    "swad": "the average of the model's weights over the steps at which its validation loss was low",
    "t3a": "the last layer is replaced by class templates, made from the test inputs",
    "bn": "BatchNorm uses the statistics of each test batch",
    "tent": "BatchNorm is trained to make the predictions on the test inputs surer",
    "retrain": "the classifiers are trained further on their own predictions for the test inputs",
    "eoa": "the mean prediction of the models of all draws",
    "diwa": "the average of the weights of the models of all draws",
    "diwa-restricted": "the average of the weights of those draws that help on the validation data",
}
_BY_FAMILY: dict[str, str] = {
    Family.HEAD: "one training domain's classifier alone",
    Family.HOOK: "a further model that was kept during training",
    Family.ADAPTER: "a method that adapts the trained model to the unlabelled test inputs",
    Family.RUNS: "the models of all draws, taken together",
}
_ALGORITHMS = {
    "ERM": "ordinary training on all training domains together",
    "DRM": "one shared encoder, with a classifier for each training domain",
    "DRM_Residual": "DRM whose classifiers are departures from one that all training domains share",
    "IRM": "training with a penalty that asks one classifier to be the best in every domain",
    "CORAL": "training with a penalty that makes the domains' features alike in mean and covariance",
}


def algorithms_in(rows: Sequence[Row]) -> dict[str, str]:
    return {name: meaning for name, meaning in _ALGORITHMS.items() if any(r.experiment.algorithm == name for r in rows)}


def meanings_in(rows: Sequence[Row]) -> dict[str, str]:
    """By the names of their variants."""
    meanings = {row.predicts_as: _meaning(row.experiment.described.get(row.predicts_as, row.described)) for row in rows}
    return {name: meaning for name, meaning in meanings.items() if name and meaning}


def _meaning(variant: Variant) -> str:
    who = "each group of test inputs" if variant.is_by_group else "each input"
    if variant.picks_from:
        return f"{who} chooses among the classifiers in the way that did best on the validation data"
    if variant.family != Family.SELECTOR:
        return _BY_NAME.get(variant.name) or _BY_FAMILY.get(variant.family, "")
    name = variant.settings["selector"]
    verb = "uses" if variant.settings["gamma"] == "inf" else "gives most weight to"
    return f"of the training domains' classifiers, {who} {verb} {_SELECTORS.get(name, f'the one that {name} favours')}"
