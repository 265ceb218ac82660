"""Defaults that were corrected after a release, and that change a run's numbers.

A run that one of them touches lists it in its `args`. That gives it another id than the released run of the same
options, and another row in the tables. Every other run keeps its id.
"""

from collections.abc import Mapping
from typing import Any

from domainbed_drm.core.catalogue import CATALOGUE, DatasetInfo
from domainbed_drm.core.errors import InputError, log
from domainbed_drm.core.hub_models import quirks_of, source_of
from domainbed_drm.core.registry import ALGORITHMS, DATASETS, HOOKS, Registry

# These change only a hook's own rows, so the algorithm's row still joins the runs without that hook.
OF_HOOKS = {"unaugmented_swad": "swad"}


def corrections_of(info: DatasetInfo, hparams: Mapping[str, Any], algorithm: str, hooks: tuple[str, ...]) -> list[str]:
    """`hparams` are those that the user has fixed, and the ranges of those that they search."""
    frozen = hparams.get("freeze_backbone")
    has_swad = any(_derives(HOOKS, hook, "SWAD", "swad") for hook in hooks)
    is_miro = _derives(ALGORITHMS, algorithm, "_WithPenalty", "MIRO", "DRM_MIRO")
    applies = {
        "scaled_features": frozen and hparams.get("scale_features", True),
        "unaugmented_swad": has_swad and hparams.get("data_augmentation", True) and not frozen and _is_augmented(info),
        "miro_batch_norm": is_miro and hparams.get("freeze_bn", True) is not True,
        "hf_features": _has_quirks(hparams),
    }
    return sorted({*info.corrections, *(name for name in applies if applies[name])})


def warn_of_outdated_model(hparams: Mapping[str, Any]) -> None:
    """`hparams` are a stored model's, as it ran."""
    if not hparams.get("hf_features", True) and _has_quirks(hparams):
        log.warning(
            "this model predicts as it did, but the release that trained it pooled or normalised %s wrongly; "
            "training it again should give a better one",
            hparams["backbone"],
        )


def _derives(registry: Registry, name: str, base: str, *builtins: str) -> bool:
    """Told by names, since importing our own classes would import torch."""
    if name not in registry.added():
        return name in builtins
    return any(cls.__name__ == base and cls.__module__.startswith("domainbed_drm.") for cls in registry[name].__mro__)


def _is_augmented(info: DatasetInfo) -> bool:
    if info.digest:  # the user's own images, or their table
        return not info.small_images
    benchmarks = (name for name, own in CATALOGUE.items() if own.layout)
    return _derives(DATASETS, info.name, "ImageDataset", *benchmarks)


def _has_quirks(hparams: Mapping[str, Any]) -> bool:
    name = hparams.get("backbone")
    if not isinstance(name, str) or not name.startswith("hf/"):
        return False
    try:
        return any(quirks_of(source_of(name, hparams.get("backbone_weights", ""))))
    except InputError:  # building the backbone will report it
        return False
