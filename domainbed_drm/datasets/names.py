"""The names of domains, classes, splits and columns, as people write them."""

import re
import unicodedata
from collections.abc import Collection, Iterable, Mapping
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


def column_key(name: Any) -> str:
    """Letter case, spaces and a comment mark never matter in a column's name. pandas makes up names for empty ones."""
    return re.sub(r"^[# ]+|^unnamed: \d+$", "", composed(plain_text(name)).casefold())


def refuse_case_twins(kind: str, names: Iterable[str], where: str, examples: Mapping[str, str]) -> None:
    seen: dict[str, str] = {}
    for name in names:
        twin = seen.setdefault(name.casefold(), name)
        if twin != name:
            shown = f" (as in {examples[twin]} and {examples[name]})" if examples else ""
            raise InputError(f"the {kind} names {twin!r} and {name!r} of {where} differ only in letter case{shown}")


def refuse_near_twins(kind: str, names: Iterable[str]) -> None:
    """In a typed column, a slip would make a class or a domain of its own."""
    seen: dict[str, str] = {}
    for name in names:
        twin = seen.setdefault(" ".join(unicodedata.normalize("NFKC", name).casefold().rstrip(".\0").split()), name)
        if twin != name:
            raise InputError(f"the {kind} names {twin!r} and {name!r} differ only in letter case or punctuation")
