"""A model file names the user's `backbone_weights` without their path. This finds them again."""

import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from domainbed_drm.core.spec.run_spec import cache_path
from domainbed_drm.core.store.files import read_json, write_json
from domainbed_drm.core.store.portable import without_paths
from domainbed_drm.core.store.records import FORMAT_VERSION


def remember_weights(args: Mapping[str, Any], hparams: Mapping[str, Any]) -> None:
    if digest := args.get("weights_digest"):
        with suppress(OSError):  # loading then asks for the path
            _note(digest).parent.mkdir(parents=True, exist_ok=True)
            write_json(_note(digest), {"format_version": FORMAT_VERSION, "path": hparams["backbone_weights"]})


def without_weights_path(hparams: Mapping[str, Any]) -> dict[str, Any]:
    return dict(hparams) | without_paths({name: hparams[name] for name in hparams.keys() & {"backbone_weights"}})


def with_weights_found(saved: Mapping[str, Any], model_file: Path) -> dict[str, Any]:
    """They are where this user last trained with them, or else beside the model."""
    digest, name = saved["args"].get("weights_digest"), saved["model_hparams"].get("backbone_weights")
    if not digest:
        return dict(saved)
    places = [(read_json(_note(digest)) or {}).get("path", ""), str(model_file.parent / name)]
    place = next(filter(os.path.exists, places), name)
    return dict(saved) | {"model_hparams": saved["model_hparams"] | {"backbone_weights": place}}


def _note(digest: str) -> Path:
    return cache_path(None) / "weights" / f"{Path(digest).name}.json"
