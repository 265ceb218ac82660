"""What the reader has asked for: which rules, which rows under which names, and against which baseline."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from domainbed_drm.results.selection.rows import Row
from domainbed_drm.results.selection.rules import RULES


@dataclass(frozen=True)
class Request:
    rules: Sequence[str] = tuple(RULES)
    quoted: bool = False
    baseline: str = "ERM"
    baseline_variant: str = ""
    interval: str = "t"
    rows: Sequence[str] = ()  # those to show, in order; by default each algorithm's main ones
    renamed: Mapping[str, str] = field(default_factory=dict)

    def shows(self, row: Row, usually: bool | None = None) -> bool:
        if not self.rows:
            return row.is_headline if usually is None else usually
        # A variant that the algorithm's own prediction equals has the same name, and would repeat its row.
        is_twin = bool(row.variant) and row.variant == row.experiment.predict_variant
        return not is_twin and not set(self.rows).isdisjoint(row.spellings)

    @property
    def baseline_name(self) -> str:
        return self.renamed.get(self.baseline, self.baseline)
