"""The options that affect a run's result, read from a record's `args`.

Job ids and the collector's `setting` both come from here, so they agree on what makes two runs different.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from domainbed_drm.core.catalogue import CATALOGUE
from domainbed_drm.core.registry import LOGGING_HOOKS
from domainbed_drm.core.spec.options import Affects
from domainbed_drm.core.spec.ranges import range_text
from domainbed_drm.core.spec.run_spec import RUN_OPTIONS
from domainbed_drm.core.store.files import digest_of

Setting = dict[str, Any]

_HPARAM = "hparams."
_BY_NAME = ("hparams", "search")
_BY_DATASET = ("steps", "checkpoint_freq")


def _defaults(affects: Affects) -> dict[str, Any]:
    return {name: declared.default for name, declared in RUN_OPTIONS.items() if declared.affects is affects}


PLACE = tuple(_defaults(Affects.PLACE))
ADD_ONS = tuple(_defaults(Affects.VARIANTS))
# An option at its default is left out of a setting, so that a new option changes no existing id.
DEFAULTS = {name: value for name, value in _defaults(Affects.NUMBERS).items() if name not in (*_BY_NAME, *_BY_DATASET)}


def setting_of(args: Mapping[str, Any]) -> Setting:
    info = CATALOGUE.get(args["dataset"])
    schedule = () if args.get("fits_once") else _BY_DATASET
    setting = {name: args.get(name) or (info and getattr(info, name)) for name in schedule}
    setting |= {name: args[name] for name, default in DEFAULTS.items() if args.get(name, default) != default}
    overrides = args.get("hparams") or {}
    overrides = json.loads(overrides) if isinstance(overrides, str) else overrides
    setting |= {hparam_key(name): value for name, value in overrides.items()}
    setting |= {hparam_key(name): range_text(stored) for name, stored in (args.get("search") or {}).items()}
    if args.get("weights_digest"):  # a file counts by its content, not by its path
        setting[hparam_key("backbone_weights")] = f"sha256:{args['weights_digest'][:12]}"
    setting.pop(hparam_key("scale_features"), None)  # a correction stands for it, so that false gives the released id
    if args.get("corrections"):
        setting["corrections"] = "+".join(args["corrections"])
    return canonical(setting)


def hparam_name(key: str) -> str | None:
    """The hyperparameter that a setting's key stands for, if any."""
    return key.removeprefix(_HPARAM) if key.startswith(_HPARAM) else None


def hparam_key(name: str) -> str:
    return _HPARAM + name


def identity_of(args: Mapping[str, Any]) -> Setting:
    place = {name: canonical(args.get(name)) for name in PLACE}
    return place | setting_of(args) | add_ons_of(args)


def add_ons_of(args: Mapping[str, Any]) -> dict[str, list[str]]:
    """The hooks and the adapters that add to the records, for each kind that has any."""
    named = {kind: [name for name in args.get(kind) or () if name not in LOGGING_HOOKS] for kind in ADD_ONS}
    return {kind: names for kind, names in named.items() if names}


def run_id(args: Mapping[str, Any]) -> str:
    return digest_of(identity_of(args))


def differing_keys(settings: Sequence[Setting]) -> list[str]:
    """An algorithm that fits once has no steps, and so differs from no other in them."""

    def differs(key: str) -> bool:
        values = [setting.get(key) for setting in settings if key in setting or key not in _BY_DATASET]
        return any(value != values[0] for value in values)

    return list(filter(differs, dict.fromkeys(key for setting in settings for key in setting)))


def describe_setting(setting: Setting, keys: Sequence[str]) -> str:
    def shown(key: str) -> str:
        value = setting.get(key, DEFAULTS.get(key, "none" if key == "corrections" else "default"))
        return value if isinstance(value, str) else json.dumps(value)

    return ", ".join(f"{key.removeprefix(_HPARAM)}={shown(key)}" for key in sorted(keys))


def canonical(value: Any) -> Any:
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if isinstance(value, dict):
        return {key: canonical(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [canonical(item) for item in value]
    return value
