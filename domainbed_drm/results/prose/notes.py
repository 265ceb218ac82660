"""Notes that say the same of several datasets, which a table of them all says once."""

from collections.abc import Iterable
from typing import Self


class Note(str):
    """Its text stands alone. Among others of its `kind`, its `item` joins theirs in the place of that sentence's {}."""

    kind: str
    item: str

    @classmethod
    def of(cls, text: str, kind: str, item: str) -> Self:
        note = cls(text)
        note.kind, note.item = kind, item
        return note

    @classmethod
    def on(cls, dataset: str, kind: str) -> Self:
        """One that reads alike for one dataset and for several."""
        return cls.of(kind.replace("{}", dataset, 1), kind, dataset)


def merged(notes: Iterable[str]) -> list[str]:
    """Each kind once, where its first note stood."""
    by_kind: dict[str, list[str]] = {}
    for note in dict.fromkeys(notes):
        by_kind.setdefault(note.kind if isinstance(note, Note) else note, []).append(note)
    sentences = []
    for kind, alike in by_kind.items():
        items = [note.item for note in alike if isinstance(note, Note)]
        sentences.append(kind.replace("{}", ", ".join(dict.fromkeys(items)), 1) if len(items) > 1 else str(alike[0]))
    return sentences
