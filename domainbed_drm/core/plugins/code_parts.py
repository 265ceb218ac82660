"""Reads a record's `plugins`: each part of the user's code as `KIND:NAME`, and each plugin's file by its name."""

import re
from collections.abc import Iterable, Mapping
from itertools import product
from pathlib import Path
from typing import Any

from domainbed_drm.core.registry import REGISTRIES

Digests = Mapping[str, str]
PATCHES = "patches:all"
_PART = re.compile(f"(patches|{'|'.join(registry.kind for registry in REGISTRIES.values())}):.*")


def part_name(registry: str, name: str) -> str:
    return f"{REGISTRIES[registry].kind}:{name}"


def recorded_code(stored: Mapping[str, Any]) -> Digests:
    """Of a record or a run's header. Formats 1 and 2 have no hash for a plugin whose classes the run didn't use."""
    loaded = stored["args"].get("plugin") or () if stored.get("format_version") in (1, 2) else ()
    return {Path(reference).name: "" for reference in loaded} | (stored.get("plugins") or {})


def parts_of(digests: Digests) -> dict[str, str]:
    return {name: digest for name, digest in digests.items() if _PART.fullmatch(name)}


def has_only_files(digests: Digests) -> bool:
    """As in formats 1 and 2."""
    return bool(digests) and not parts_of(digests)


def is_same_code(older: Iterable[Digests], later: Iterable[Digests]) -> bool:
    """Whether any of the runs that recorded only their files had those of any that recorded their parts."""
    return any(has_only_files(old) and parts_of(new) and has_same_files(old, new) for old, new in product(older, later))


def has_same_files(old: Digests, new: Digests) -> bool:
    """Whether a run that recorded only its files had the code of one that recorded its parts too."""
    then = set(old.values()) - {""}
    now = {digest for name, digest in new.items() if not _PART.fullmatch(name) and old.get(name) != ""}
    return then == now or (then < now and PATCHES not in new)
