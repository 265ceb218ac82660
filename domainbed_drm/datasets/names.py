"""The names of domains, classes, splits and columns, as people write them."""

import re
import unicodedata
from collections.abc import Collection, Iterable, Sequence
from decimal import Decimal
from typing import Any

from domainbed_drm.core.errors import InputError

_SPLIT = re.compile(
    r"(id|ood|public|private)?"
    r"(train(ing|val)?|val(id|idation)?|crossval|dev|eval(uation)?|test(ing)?|h(o|e)ldout|full|all|unlabell?ed)"
    r"(set|split|data|images?|imgs)?\d*"
)


def is_split_name(name: str) -> bool:
    return _SPLIT.fullmatch(re.sub(r"[\s_.-]", "", name.lower())) is not None


def are_splits(names: Collection[str]) -> bool:
    """Not dev1, dev2 and dev3, which are more likely devices."""
    only_numbers_differ = len(names) > 1 and len({re.sub(r"\d", "", name) for name in names}) == 1
    return all(map(is_split_name, names)) and not only_numbers_differ


def in_order(names: Collection[str]) -> list[str]:
    """Sorted, and by their numbers if they differ in nothing else, as 2 and 10 do, or site2 and site10."""
    if all(re.fullmatch(r"[+-]?\d+(\.\d+)?", name) for name in names):
        return sorted(names, key=lambda name: (Decimal(name), name))
    if len({re.sub(r"\d+", "0", name) for name in names}) == 1:
        return sorted(names, key=lambda name: (list(map(Decimal, re.findall(r"\d+", name))), name))
    return sorted(names)


def order_corrections(domains: Sequence[str]) -> tuple[str, ...]:
    """Where an index means another domain than it did in sorted order."""
    return () if list(domains) == sorted(domains) else ("numeric_order",)


def composed(text: str) -> str:
    """macOS writes an accent as a separate character. Either way it is the same name."""
    return unicodedata.normalize("NFC", text)


def trimmed(text: str) -> str:
    return text.strip().strip("\ufeff\u200b").strip()


def plain_text(value: Any) -> str:
    """Of a cell. It is empty for a gap, and the same for 1 and 1.0."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    is_gap = not isinstance(value, str) and str(value) in ("None", "nan", "<NA>", "NaT")
    return "" if is_gap else trimmed(str(value))


def column_name(name: Any) -> str:
    """Spaces around it and a comment mark are no part of it. pandas makes up names for empty ones."""
    return re.sub(r"(?i)^[# ]+|^unnamed: \d+$", "", composed(plain_text(name)))


def column_key(name: Any) -> str:
    return column_name(name).casefold()


def refuse_near_twins(kind: str, names: Iterable[str], remedy: str = "") -> None:
    """In a typed column, a slip would make a class or a domain of its own. No slip turns bit into bIt."""
    seen: dict[str, str] = {}
    for name in names:
        key = " ".join(unicodedata.normalize("NFKC", name).rstrip(".\0").split())
        if key in (key.lower(), key.upper(), key.title(), key.capitalize()):
            key = key.casefold()
        twin = seen.setdefault(re.sub(r"^(-?\d+)[.,]0+$", r"\1", key), name)
        if twin != name:
            raise InputError(
                f"the {kind} names {twin!r} and {name!r} differ only in letter case, punctuation or zeros{remedy}"
            )
