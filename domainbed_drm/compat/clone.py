"""Finds the user's clone of DomainBed."""

from importlib import import_module
from importlib.util import find_spec
from typing import Any

from domainbed_drm.core.catalogue import CATALOGUE, DatasetInfo
from domainbed_drm.core.errors import InputError, describe
from domainbed_drm.datasets.wilds import without_version_check


def domainbed_module(name: str) -> Any:
    if find_spec("domainbed") is None:
        raise InputError(
            "this needs DomainBed, which isn't on PyPI. Clone https://github.com/facebookresearch/DomainBed, "
            "and put the clone's top folder on PYTHONPATH"
        )
    try:
        with without_version_check():
            return import_module(f"domainbed.{name}")
    except ImportError as error:
        hint = ". It needs our 'wilds' extra: pip install -e '.[wilds]'" * (error.name == "wilds")
        raise InputError(f"DomainBed's {name} can't be imported: {describe(error)}{hint}") from error


def known_as(dataset: DatasetInfo) -> str:
    """A name for which DomainBed gives this dataset's search space. It knows small images only by their names."""
    if dataset.small_images:
        return dataset.name if dataset.name in ("Debug28", "RotatedMNIST") else "ColoredMNIST"
    is_namesake = bool(dataset.digest) and dataset.name in CATALOGUE
    return "Debug224" if is_namesake else dataset.name
