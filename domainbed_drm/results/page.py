"""`--report`: one HTML page that needs no other file, no script and no network."""

import base64
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from domainbed_drm import __version__
from domainbed_drm.core.errors import InputError, counted, note
from domainbed_drm.core.identity import describe_setting
from domainbed_drm.results.experiments import Experiment
from domainbed_drm.results.plotting import Drawing
from domainbed_drm.results.rendering import render_template
from domainbed_drm.results.report import Report, Request, Table
from domainbed_drm.results.rows import name_of
from domainbed_drm.results.tables import TABLES, default_reports

_SECTIONS = {
    "train_test": "Source and test accuracy",
    "compare": "Paired differences",
    "selectors": "Selectors",
    "mixture": "Mixtures",
    "complexity": "Cost",
    "hparams": "Selected runs",
}
_FOLDED = ("selectors", "hparams")  # they run to many screens


@dataclass
class _Section:
    heading: str
    facts: Sequence[str] = ()
    tables: Sequence[Table] = ()
    figures: Sequence[tuple[str, str]] = ()  # a caption, and a PNG in base 64
    is_folded: bool = False

    @property
    def anchor(self) -> str:
        return self.heading.lower().replace(" ", "-")


def html_page(
    experiments: Sequence[Experiment],
    request: Request,
    figures: Sequence[Drawing],
    inputs: Sequence[Path],
    warnings: Sequence[str],
) -> str:
    reports = default_reports(experiments, request)
    sections = [_Section("Accuracy" if experiments[0].yardstick.is_usual else "Benchmark", tables=_filled(reports))]
    for name, heading in _SECTIONS.items():
        try:
            reports.append(TABLES[name](experiments, request))
        except InputError as error:  # a sweep without ERM, or without DRM, has no such table
            note("the report has no %s table: %s", name, error)
            continue
        if tables := _filled(reports[-1:]):
            sections.append(_Section(heading, tables=tables, is_folded=name in _FOLDED))
    if figures:
        images = [(figure.caption, base64.b64encode(figure.image("png")).decode()) for figure in figures]
        sections.append(_Section("Figures", figures=images))
    all_warnings = dict.fromkeys(chain(warnings, *(report.warnings for report in reports)))
    sections += [_Section("Warnings", facts=list(all_warnings) or ["None."]), _provenance(experiments, inputs)]
    title = "Results on " + ", ".join(dict.fromkeys(experiment.dataset for experiment in experiments))
    return render_template("page.html", title=title, sections=sections)


def _filled(reports: Sequence[Report]) -> list[Table]:
    return [table for report in reports for table in report.tables if table.rows]


def _provenance(experiments: Sequence[Experiment], inputs: Sequence[Path]) -> _Section:
    software: Counter[str] = Counter()
    for last in (run.details.last for experiment in experiments for run in experiment.runs.values()):
        parts = [f"{name} {version}" for name, version in (last.get("versions") or {}).items()]
        parts += [f"plugin {name} {str(digest)[:12]}" for name, digest in (last.get("plugins") or {}).items()]
        software[", ".join(parts) or "DomainBed, which records no version"] += 1
    facts = [f"Built by domainbed_drm {__version__} from {', '.join(map(str, inputs))}."]
    facts += [f"{counted(count, 'run')} made with {what}." for what, count in software.items()]
    table = Table("Runs in the tables", ["Dataset", "Algorithm", "Runs", "Draws", "Trials", "Setting"], [], [])
    for e in experiments:
        sizes = [str(len(part)) for part in (e.runs, e.draws, e.trials)]
        table.rows.append([e.dataset, name_of(e), *sizes, describe_setting(e.setting, list(e.setting))])
    return _Section("Provenance", facts, [table])
