"""Takes the paths of this machine out of what gets shared: models, packs, reports, and the labels of rows."""

import json
import re
from collections.abc import Mapping
from pathlib import PurePosixPath, PureWindowsPath
from typing import Any

from domainbed_drm.core.store.files import digest_of
from domainbed_drm.core.store.records import Record, StoredRun

# Absolute, in a home folder or above the working folder, and perhaps after a dataset's kind.
_LOCAL = re.compile(r"(\w\w+:)?((?:[/~]|\.\./|[A-Za-z]:[\\/])(?!/).*)", re.DOTALL)
_FOLDERS = {"data_dir": "datasets", "cache_dir": None}
_NAME_IS_ENOUGH = ("dataset_source", "plugin", "backbone_weights")  # records hold a hash of their content


def portable(run: StoredRun) -> StoredRun:
    return run._replace(records=list(map(_portable_record, run.records)))


def without_paths(values: Mapping[str, Any]) -> dict[str, Any]:
    """Each local path gives way to its last name and, since paths may tell runs apart, a hash."""
    return {key: _value(key, value) if isinstance(value, str | list | dict) else value for key, value in values.items()}


def portable_args(args: Mapping[str, Any]) -> dict[str, Any]:
    args = without_paths(args)
    if isinstance(text := args.get("hparams"), str) and re.search(r'"[^"]*[/\\]', text):
        args["hparams"] = json.dumps(without_paths(json.loads(text)), sort_keys=True)
    return args


def _portable_record(record: Record) -> Record:
    hparams = {"hparams": without_paths(record["hparams"])} if isinstance(record.get("hparams"), dict) else {}
    return record | {"args": portable_args(record["args"])} | hparams


def _value(key: str, value: Any) -> Any:
    if isinstance(value, list):
        return [_value(key, item) for item in value]
    if isinstance(value, dict):
        return without_paths(value)
    if not (isinstance(value, str) and (found := _LOCAL.fullmatch(value))):
        return value
    kind, path = found[1] or "", (PureWindowsPath if "\\" in value else PurePosixPath)(found[2])
    if key in _FOLDERS:
        return _FOLDERS[key]
    if key == "output_dir":  # its parent tells one sweep from another
        return f"{digest_of(str(path.parent))[:6]}/{path.name}"
    if key in _NAME_IS_ENOUGH:
        return kind + path.name
    is_home = path.parent.name in ("home", "Users") or len(path.parts) < 3
    return f"{'' if is_home else path.name}#{digest_of(value)[:6]}"
