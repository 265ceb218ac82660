"""The dataset options of `table:` and `arrays:`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from domainbed_drm.core.spec.options import NAME, Kind, Several, accepted, choice, matching, option, options_of, whole
from domainbed_drm.datasets.header import Columns
from domainbed_drm.datasets.names import plain_text

_PERIODS = matching(r"year|month|[2-9]|[1-9]\d{1,2}", '"year", "month" or a number from 2 to 999', "PERIODS")


class _Gaps(Kind):
    def accept(self, value: Any) -> list[str] | dict[str, Any]:
        if isinstance(value, dict):
            return {name: self.accept(own if isinstance(own, list) else [own]) for name, own in value.items()}
        return list(map(plain_text, value if isinstance(value, list) else [value]))


@dataclass(frozen=True, kw_only=True)
class TableOptions:
    label: str = option("label", NAME, "the column to predict")
    domain: str = option("domain", NAME, "the column that says where a row is from")
    periods: str = option("", _PERIODS, "cuts a domain column of dates or numbers into domains")
    group: str = option("", NAME, "the column of the groups, for the metric worst_group")
    split: str = option("", NAME, "the column of the table's own splits, which are pooled")
    subject: str = option("", NAME, "the column that says whose row it is; a subject's rows stay together")
    duplicates: str | None = option(None, choice("drop", "keep"), "what to do with copies of held-out rows")
    ignore: Sequence[str] = option((), Several(NAME), "columns that are no inputs")
    categorical: Sequence[str] = option((), Several(NAME), "columns whose values are only codes")
    text: Sequence[str] = option((), Several(NAME), "columns of free text")
    missing: Mapping[str, list[str]] | Sequence[str] = option(
        {}, _Gaps(), "values that stand for a gap, or those by column"
    )
    columns: Sequence[str] = option((), Several(NAME), "the names, for a file without a header")
    sheet: str | None = option(None, NAME, "of a spreadsheet that has several")
    decimal: str | None = option(None, choice(".", ","), "the decimal mark, where a column's numbers don't show it")
    channels: int | None = option(None, whole(1), "how many channels series have, where their shape doesn't show it")

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> Self:
        return cls(**accepted(given, options_of(cls), "dataset option of a table"))

    def gaps_by_place(self, columns: Columns) -> dict[int, list[str]]:
        if isinstance(self.missing, Mapping):
            return {place: values for name, values in self.missing.items() for place in columns.places(name)}
        return {place: list(self.missing) for place in range(len(columns.names))}

    @property
    def roles(self) -> list[str]:
        return list(filter(None, (self.label, self.domain, self.group, self.split, self.subject)))

    @property
    def no_inputs(self) -> list[str]:
        return [*self.roles, *self.ignore]

    @property
    def named(self) -> list[str]:
        """Every column that an option names."""
        with_gaps = self.missing if isinstance(self.missing, Mapping) else ()
        return [*self.no_inputs, *self.categorical, *self.text, *with_gaps]
