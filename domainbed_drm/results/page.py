"""`--report`: one HTML page that needs no other file, no script and no network."""

import base64
from collections import Counter
from collections.abc import Iterable, Sequence
from html import escape
from pathlib import Path

from domainbed_drm import __version__
from domainbed_drm.errors import InputError, counted, note
from domainbed_drm.plotting import Drawing
from domainbed_drm.results.experiments import Experiment
from domainbed_drm.results.rendering import as_html
from domainbed_drm.results.report import Report, Request, Table
from domainbed_drm.results.rows import name_of
from domainbed_drm.results.tables import TABLES, default_reports
from domainbed_drm.settings import describe_setting

_SECTIONS = {
    "train_test": "Source and test accuracy",
    "compare": "Paired differences",
    "selectors": "Selectors",
    "complexity": "Cost",
    "hparams": "Selected runs",
}
_FOLDED = ("selectors", "hparams")  # they run to many screens
_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1a1a1a; background: #fff; max-width: 76rem; margin: 2rem auto;
       padding: 0 1rem; overflow-wrap: break-word }
h2 { margin-top: 2.5rem; border-bottom: 1px solid #ccc } h3 { font-size: 1rem; margin: 1.8rem 0 .4rem }
nav a { margin-right: 1rem; display: inline-block } summary { cursor: pointer } .wide, pre { overflow-x: auto }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; border-block: 2px solid #333 }
th, td { padding: .2rem .6rem; text-align: left } td { white-space: nowrap } th { border-bottom: 1px solid #333 }
tbody tr:nth-child(even), pre { background: #f3f3f3 } pre { padding: .6rem }
.note, figcaption { font-size: .85rem; color: #444; margin: .25rem 0 } figure { margin: 2rem 0 }
img { max-width: 100%; max-height: 60rem }
"""


def html_page(
    experiments: Sequence[Experiment],
    request: Request,
    figures: Sequence[Drawing],
    inputs: Sequence[Path],
    warnings: Sequence[str],
) -> str:
    reports = default_reports(experiments, request)
    sections = {"Accuracy": _tables(reports)}
    for name, heading in _SECTIONS.items():
        try:
            reports.append(TABLES[name](experiments, request))
        except InputError as error:  # a sweep without ERM, or without DRM, has no such table
            note("the report has no %s table: %s", name, error)
            continue
        if content := _tables(reports[-1:]):
            sections[heading] = f"<details><summary>Show</summary>{content}</details>" if name in _FOLDED else content
    if figures:
        sections["Figures"] = "\n".join(map(_figure, figures))
    all_warnings = dict.fromkeys([*warnings, *(warning for report in reports for warning in report.warnings)])
    sections["Warnings"] = _listing(all_warnings) if all_warnings else "<p>None.</p>"
    sections["Provenance"] = _provenance(experiments, inputs)

    title = escape("Results on " + ", ".join(dict.fromkeys(experiment.dataset for experiment in experiments)))
    ids = {heading: heading.lower().replace(" ", "-") for heading in sections}
    return "\n".join(
        [
            '<!doctype html><html lang="en"><head><meta charset="utf-8">',
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            '<meta http-equiv="Content-Security-Policy"',
            """ content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">""",
            f'<link rel="icon" href="data:,"><title>{title}</title><style>{_STYLE}</style></head>',
            f"<body><h1>{title}</h1>",
            "<nav>" + "".join(f'<a href="#{ids[heading]}">{heading}</a>' for heading in sections) + "</nav>",
            *(f'<h2 id="{ids[heading]}">{heading}</h2>\n{content}' for heading, content in sections.items()),
            "</body></html>\n",
        ]
    )


def _tables(reports: Sequence[Report]) -> str:
    return as_html([table for report in reports for table in report.tables if table.rows])


def _figure(figure: Drawing) -> str:
    data, caption = base64.b64encode(figure.image("png")).decode(), escape(figure.caption)
    return (
        f'<figure><img alt="{caption}" src="data:image/png;base64,{data}"><figcaption>{caption}</figcaption></figure>'
    )


def _listing(items: Iterable[str]) -> str:
    return "<ul>" + "".join(f"<li>{escape(item)}</li>" for item in items) + "</ul>"


def _provenance(experiments: Sequence[Experiment], inputs: Sequence[Path]) -> str:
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
    return _listing(facts) + as_html([table])
