"""`--report`: one HTML page that needs no other file, no script and no network, and that names no local path."""

import base64
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import chain, product
from pathlib import Path

from jinja2 import Environment, PackageLoader

from domainbed_drm import __version__
from domainbed_drm.core.errors import InputError, counted, note
from domainbed_drm.core.metrics import ACCURACY
from domainbed_drm.core.registry import METRICS
from domainbed_drm.core.spec.identity import describe_setting
from domainbed_drm.core.store.files import atomic_writer, make_folder
from domainbed_drm.results.figures.plotting import Drawing
from domainbed_drm.results.prose.glossary import meanings_in
from domainbed_drm.results.reading.loading import load_runs
from domainbed_drm.results.rendering.escaping import one_line
from domainbed_drm.results.rendering.layout import layout_of
from domainbed_drm.results.report.findings import Findings, findings_on
from domainbed_drm.results.selection.experiments import Experiment, all_runs, by_dataset
from domainbed_drm.results.selection.grouping import group_runs
from domainbed_drm.results.selection.request import Request
from domainbed_drm.results.selection.rows import all_rows, dataset_title, name_of, rename
from domainbed_drm.results.tables import TABLES, default_tables
from domainbed_drm.results.tables.base import Table, TableSet

_RULES = {
    "training_domain": ("Training domains", "the one that did best on the training domains' validation data"),
    "leave_one_out": ("Leave one out", "the one that did best when each training domain was held out in turn"),
    "oracle": ("Oracle", "the one whose last step did best on labelled data of the test domain itself"),
}
# By table: its section's heading, and what it shows.
_SECTIONS = {
    "benchmark": (
        "Results by domain",
        "Each column is a domain that was held out of training and then tested on. A cell is the mean over trials, "
        "which repeat the whole search on new splits, ± its standard error. The best of each group of rows is bold, "
        "and X marks what can't be computed.",
    ),
    "compare": (
        "Differences",
        "Each method less the baseline, on the same splits. Where an interval holds 0, the difference may be chance.",
    ),
    "train_test": (
        "Training domains beside the test",
        "How much each selected model loses on a domain that is new to it.",
    ),
    "selectors": ("All variants", "Every further way to predict that a method's runs scored."),
    "mixture": ("Mixtures", "The weight that each training domain's classifier got, for each held-out domain."),
    "complexity": ("Cost", "The size of each method's model, and the time that it takes."),
    "hparams": ("Selected runs", "The hyperparameters and the step behind each cell, with commands that repeat them."),
}
_FOR_EVERY_METRIC = ("benchmark", "compare")


@dataclass
class _View:
    """A part of a section. It shows only while the reader has chosen its rule and its metric, if it has any."""

    rule: str = ""
    metric: str = ""
    tables: Sequence[Table] = ()
    findings: Sequence[Findings] = ()
    figures: Sequence[tuple[str, str]] = ()  # a caption, and a PNG in base 64
    facts: Sequence[str] = ()


@dataclass
class _Section:
    heading: str
    about: str = ""
    views: list[_View] = field(default_factory=list)
    is_folded: bool = False

    @property
    def anchor(self) -> str:
        return self.heading.lower().replace(" ", "-")


def write_report(
    page: Path,
    experiments: Sequence[Experiment],
    roots: Sequence[Path],
    include_incomplete: bool,
    request: Request,
    figures: Sequence[Drawing],
    warnings: Sequence[str],
) -> None:
    """The runs are read again for each metric, and without their local paths."""

    def under(metric: str, details: bool) -> list[Experiment]:
        loaded = load_runs(roots, details, metric, experiments[0].yardstick.select_by.name, to_share=True)
        shared = group_runs(*loaded, include_incomplete)
        rename(shared, request.renamed)
        return shared

    shown, others = experiments[0].yardstick.shown.name, {}
    recorded = (name for run in all_runs(experiments) for name in run.details.metrics)
    for metric in sorted({ACCURACY, *recorded} - {shown}, key=METRICS.rank):
        with suppress(InputError):  # its versions, or its groups, differ between the records
            others[metric] = under(metric, details=False)
    make_folder(page.parent)
    with atomic_writer(page) as file:
        text = _page(under(shown, details=True), request, figures, roots, warnings, others)
        file.write(text.encode(errors="backslashreplace"))
    note("wrote %s", page)


def _page(
    experiments: Sequence[Experiment],
    request: Request,
    figures: Sequence[Drawing],
    inputs: Sequence[Path],
    warnings: Sequence[str],
    other_metrics: Mapping[str, Sequence[Experiment]],
) -> str:
    by_metric = {experiments[0].yardstick.shown.name: experiments, **other_metrics}
    with_cells = [rule for rule in request.rules if any(any(row.by_domain) for row in all_rows(experiments, rule))]
    request = replace(request, rules=with_cells or request.rules)
    figures = [figure for figure in figures if _rule_of(figure) in ("", *request.rules)]
    sections, sets = [_findings(by_metric, request)], []
    for name in _SECTIONS:
        try:
            section, own_sets = _section(name, by_metric, request)
        except InputError as error:  # the sweep has no baseline, or no variants
            note("the report has no %s table: %s", name, error)
            continue
        sets += own_sets
        if any(table.rows for view in section.views for table in view.tables):
            sections.append(section)
    if figures:
        sections.append(_Section("Figures", _only_for(by_metric), list(map(_view_of, figures)), is_folded=True))
    all_warnings = dict.fromkeys(chain(warnings, *(built.warnings for built in sets)))
    facts = [_without_folders(text, inputs) for text in all_warnings]
    sections += [_Section("Warnings", views=[_View(facts=facts or ["None."])]), _provenance(experiments, inputs)]
    title = "Results on " + ", ".join(dict.fromkeys(experiment.dataset for experiment in experiments))
    rules = {rule: _RULES[rule] for rule in request.rules}
    metrics = {name: METRICS[name].__doc__ if name in METRICS.builtins else "" for name in by_metric}
    templates = Environment(loader=PackageLoader(__package__), autoescape=True, trim_blocks=True)
    templates.filters |= {"layout": layout_of, "meanings": meanings_in, "one_line": one_line}
    return templates.get_template("page.html").render(title=title, sections=sections, rules=rules, metrics=metrics)


def _findings(by_metric: Mapping[str, Sequence[Experiment]], request: Request) -> _Section:
    section = _Section("Findings")
    for metric, rule in product(by_metric, request.rules):
        found = [findings_on(group, rule, request) for group in by_dataset(by_metric[metric])]
        section.views.append(_View(rule, metric, findings=found))
    return section


def _section(
    name: str, by_metric: Mapping[str, Sequence[Experiment]], request: Request
) -> tuple[_Section, list[TableSet]]:
    """Also the sets of the first metric, whose warnings the page lists."""
    heading, about = _SECTIONS[name]
    section, first_sets = _Section(heading, about, is_folded=name not in _FOR_EVERY_METRIC), []
    first_metric = next(iter(by_metric))
    metrics, rules = [first_metric] if section.is_folded else list(by_metric), request.rules
    if name == "complexity":  # no rule or metric enters it
        rules = [""]
    elif section.is_folded:
        section.about += f" {_only_for(by_metric)}"
    for metric, rule in product(metrics, rules):
        experiments = by_metric[metric]
        own = replace(request, rules=[rule], quoted=request.quoted and metric == ACCURACY)
        sets = default_tables(experiments, own) if name == "benchmark" else [TABLES[name](experiments, own)]
        tables = [table for built in sets for table in built.tables]
        section.views.append(_View(rule, "" if section.is_folded else metric, tables))
        if metric == first_metric:
            first_sets += sets
    return section, first_sets


def _only_for(by_metric: Mapping[str, object]) -> str:
    return f"This section always shows {next(iter(by_metric))}." * (len(by_metric) > 1)


def _rule_of(figure: Drawing) -> str:
    return next((rule for rule in _RULES if figure.name.endswith(rule)), "")


def _view_of(figure: Drawing) -> _View:
    return _View(_rule_of(figure), figures=[(figure.caption, base64.b64encode(figure.image("png")).decode())])


def _without_folders(text: str, inputs: Sequence[Path]) -> str:
    """A warning names its runs by their paths, in which any folder may bear a user's name. The job's id is enough."""
    for root in sorted(inputs, key=lambda root: -len(str(root))):
        folder = root.parent if root.suffix == ".jsonl" else root
        start = rf"(?<![\w/]){re.escape(str(folder))}"
        text = re.sub(rf"{start}/(?:[^/,;:]+/)*?(?=[0-9a-f]{{32}})", "", text)
        text = re.sub(start if len(folder.parts) > 1 else rf"{start}(?=/)", "…", text)
    return text


def _provenance(experiments: Sequence[Experiment], inputs: Sequence[Path]) -> _Section:
    software: Counter[str] = Counter()
    for last in (run.details.last for run in all_runs(experiments)):
        parts = [f"{name} {version}" for name, version in (last.get("versions") or {}).items()]
        parts += [f"plugin {name} {str(digest)[:12]}" for name, digest in (last.get("plugins") or {}).items()]
        software[", ".join(parts) or "DomainBed, which records no version"] += 1
    facts = [f"Built by domainbed_drm {__version__} from {counted(len(inputs), 'input')}."]
    facts += [f"{counted(count, 'run')} made with {what}." for what, count in software.items()]
    table = Table("Runs in the tables", ["Dataset", "Algorithm", "Runs", "Draws", "Trials", "Setting"], [], [])
    for e in experiments:
        sizes = [str(size) for size in (len(e.runs), e.search_size(), len(e.trials))]
        table.rows.append([dataset_title([e]), name_of(e), *sizes, describe_setting(e.setting, list(e.setting))])
    return _Section("Provenance", "A draw is one setting of the hyperparameters.", [_View(tables=[table], facts=facts)])
