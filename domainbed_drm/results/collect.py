"""The whole path from folders of records to printed tables."""

from collections.abc import Sequence
from pathlib import Path

from domainbed_drm.errors import log
from domainbed_drm.results.experiments import group_runs
from domainbed_drm.results.loading import load_runs
from domainbed_drm.results.rendering import FOR_READING, LONG_FORM
from domainbed_drm.results.selection import RULES
from domainbed_drm.results.tables import TABLES, default_reports


def collect(
    inputs: Sequence[str | Path],
    *,
    rules: Sequence[str] = tuple(RULES),
    table: str | None = None,
    format: str = "text",
    include_incomplete: bool = False,
) -> str:
    """The rendered tables. What is missing, and what a format has no place for, is logged as warnings."""
    experiments = group_runs(*load_runs(inputs), include_incomplete)
    rules = list(dict.fromkeys(rules))
    reports = [TABLES[table](experiments, rules)] if table else default_reports(experiments, rules)
    for warning in dict.fromkeys(warning for report in reports for warning in report.warnings):
        log.warning("%s", warning)
    if format in FOR_READING and any(report.tables for report in reports):
        return FOR_READING[format]([table for report in reports for table in report.tables])
    more = ["There are single-source runs too: see --table single_source."] * (len(reports) > 1)
    for note in dict.fromkeys(reports[0].notes + more):
        log.warning("%s", note, extra={"label": "note"})
    return LONG_FORM[format](reports[0]) if format in LONG_FORM else ""
