"""Records and tables as pandas DataFrames."""

import os
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Self

from domainbed_drm.core.console import showing_warnings
from domainbed_drm.core.errors import log, unknown
from domainbed_drm.core.metrics import ACCURACY
from domainbed_drm.core.spec.identity import PLACE
from domainbed_drm.core.spec.options import Option, Several, accepted, choice
from domainbed_drm.core.store.records import with_metrics_by_name
from domainbed_drm.results.reading.inputs import stored_runs
from domainbed_drm.results.reading.loading import load_runs
from domainbed_drm.results.rendering.formats import as_text
from domainbed_drm.results.selection.differences import INTERVALS
from domainbed_drm.results.selection.experiments import Experiment
from domainbed_drm.results.selection.grouping import group_runs
from domainbed_drm.results.selection.request import Request
from domainbed_drm.results.selection.rules import RULES
from domainbed_drm.results.tables import TABLES, build_table, default_tables
from domainbed_drm.results.tables.quoted import refuse_quoting

if TYPE_CHECKING:
    import pandas as pd

_RULES = Several(choice(*RULES), may_be_empty=False)


class Results:
    """The runs in some folders or packs. They are read when first asked for, and then stay as they were."""

    def __init__(self, inputs: Iterable[str | os.PathLike[str]], include_incomplete: bool = False):
        self.inputs = list(dict.fromkeys(Path(os.path.expanduser(given)).absolute() for given in inputs))
        self.include_incomplete = include_incomplete
        self._loaded: dict[tuple[str, str], list[Experiment]] = {}

    def load(self) -> Self:
        """Read the tables' accuracies now, unless that is done."""
        self._experiments()
        return self

    def _experiments(self, metric: str = ACCURACY, select_by: str = ACCURACY) -> list[Experiment]:
        if (metric, select_by) not in self._loaded:
            with showing_warnings():
                runs, unrecorded = load_runs(self.inputs, True, metric, select_by)
                self._loaded[metric, select_by] = group_runs(runs, unrecorded, self.include_incomplete)
        return self._loaded[metric, select_by]

    @cached_property
    def records(self) -> "pd.DataFrame":
        """A row for each record, of unfinished runs too. Nested keys are joined by dots, as in `hparams.lr`."""
        import pandas as pd

        rows = []
        for run in chain.from_iterable(map(stored_runs, self.inputs)):
            for record in run.records:
                place = {name: record["args"].get(name) for name in PLACE}
                place["test_envs"] = tuple(place["test_envs"] or ())
                record.pop("variant_info", None)
                rows.append(
                    place | {"step": record["step"], "done": run.done, "path": run.path} | with_metrics_by_name(record)
                )
        return pd.json_normalize(rows)

    def table(
        self,
        name: str = "benchmark",
        selection: str | Sequence[str] | None = None,
        metric: str = ACCURACY,
        *,
        select_by: str = ACCURACY,
        baseline: str = "ERM",
        baseline_variant: str = "",
        quoted: bool = False,
        interval: str = "t",
    ) -> "pd.DataFrame":
        """Any table of `--table`, with the CSV's columns. Without `selection` it has all three rules."""
        import pandas as pd

        if name not in TABLES:
            raise unknown("table", str(name), TABLES)
        if interval not in INTERVALS:
            raise unknown("interval", str(interval), INTERVALS)
        refuse_quoting(quoted, metric)
        rules = accepted({"selection": selection}, {"selection": Option(_RULES, "")}).get("selection", RULES)
        request = Request(list(dict.fromkeys(rules)), quoted, baseline, baseline_variant, interval)
        built = build_table(name, self._experiments(str(metric), str(select_by)), request)
        with showing_warnings():
            for warning in dict.fromkeys(built.cautions + built.warnings):
                log.warning("%s", warning)
        frame = pd.DataFrame(built.lines, columns=list(built.columns))
        frame.attrs["notes"] = list(dict.fromkeys(built.notes + built.warnings))
        return frame

    def __str__(self) -> str:
        """The tables under training-domain selection, for reading."""
        sets = default_tables(self._experiments(), Request(["training_domain"]))
        return as_text([table for built in sets for table in built.tables])

    def __repr__(self) -> str:
        return f"Results({[str(given) for given in self.inputs]})"
