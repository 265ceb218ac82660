"""The whole path from records to tables, figures, a report or a pack."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from domainbed_drm.core.errors import InputError, counted, log, note, recording_warnings
from domainbed_drm.core.files import atomic_writer, check_output_file, check_writable, make_folder
from domainbed_drm.core.metrics import ACCURACY
from domainbed_drm.core.records import RESULTS
from domainbed_drm.core.registry import METRICS
from domainbed_drm.results.experiments import Experiment, group_runs
from domainbed_drm.results.inputs import stored_runs
from domainbed_drm.results.loading import load_runs
from domainbed_drm.results.pack import write_pack
from domainbed_drm.results.quoted import refuse_quoting
from domainbed_drm.results.rendering import FOR_READING, LONG_FORM
from domainbed_drm.results.report import Report, Request
from domainbed_drm.results.selection import RULES
from domainbed_drm.results.tables import NEED_DETAILS, TABLES, check_row_names, default_reports
from domainbed_drm.results.tables.compare import check_baseline

if TYPE_CHECKING:
    from domainbed_drm.results.plotting import Drawing

_FIRST_BYTES = {"--report": b"<!doctype html>", "--pack": b"\xfd7zXZ"}


def collect(
    inputs: Sequence[str | Path],
    *,
    rules: Sequence[str] = tuple(RULES),
    table: str | None = None,
    metric: str = ACCURACY,
    select_by: str = ACCURACY,
    format: str = "text",
    include_incomplete: bool = False,
    quoted: bool = False,
    baseline: str = "ERM",
    baseline_variant: str = "",
    interval: str = "t",
    rows: Sequence[str] = (),
    renamed: Mapping[str, str] | None = None,
    figures: str | Path | None = None,
    report: str | Path | None = None,
    pack: str | Path | None = None,
) -> str:
    """The rendered tables. What is missing, and what a format has no place for, is logged as warnings."""
    roots = list(dict.fromkeys(map(Path, inputs)))
    _check_outputs(roots, figures, report, pack)
    refuse_quoting(quoted, metric)
    request = Request(list(dict.fromkeys(rules)), quoted, baseline, baseline_variant, interval, rows, renamed or {})
    with recording_warnings() as warnings:
        details = bool(figures or report or table in NEED_DETAILS)
        experiments = group_runs(*load_runs(roots, details, metric, select_by), include_incomplete)
        if report and (baseline, baseline_variant) != ("ERM", ""):  # a sweep without ERM still gets a report
            check_baseline(experiments, request)
        reports = [TABLES[table](experiments, request)] if table else default_reports(experiments, request)
        check_row_names(experiments, request, reports)
        text = render(reports, format)
    if pack:
        make_folder(Path(pack).parent)
        write_pack(Path(pack), (run for root in roots for run in stored_runs(root)))
        note("wrote %s", pack)
    if figures or report:
        drawings = _figures(experiments, request, figures)
        if report:
            _write_report(Path(report), experiments, roots, include_incomplete, request, drawings, warnings)
    return text


def render(reports: Sequence[Report], format: str) -> str:
    for warning in dict.fromkeys(warning for report in reports for warning in report.warnings):
        log.warning("%s", warning)
    tables = [table for report in reports for table in report.tables]
    if format == "fragment":  # it has the notes only as comments
        if not any(table.rows for table in tables):
            raise InputError("--fragment has no table to write, since no cell can be computed")
        for text in dict.fromkeys(text for table in tables for text in table.notes):
            note("%s", text)
    if format in FOR_READING and tables:
        return FOR_READING[format](tables)
    more = ["There are single-source runs too: see --table single_source."] * (len(reports) > 1)
    for text in dict.fromkeys(reports[0].notes + more):
        note("%s", text)
    return LONG_FORM[format](reports[0]) if format in LONG_FORM else ""


def _check_outputs(
    roots: Sequence[Path], figures: str | Path | None, report: str | Path | None, pack: str | Path | None
) -> None:
    if figures:
        check_writable(Path(figures), "--figures folder")
    taken = {root.resolve() for root in roots} | ({Path(figures).resolve()} if figures else set())
    for flag, file in (("--report", report), ("--pack", pack)):
        if file:
            check_output_file(Path(file), flag)
            if Path(file).resolve() in taken or Path(file).name == RESULTS:
                raise InputError(f"{flag} {file} would overwrite an input or another output; choose another name")
            taken.add(Path(file).resolve())
            if Path(file).is_file():
                with open(file, "rb") as existing:
                    start = existing.read(len(_FIRST_BYTES[flag]))
                if start not in (b"", _FIRST_BYTES[flag]):
                    raise InputError(f"{flag} {file} would overwrite a file of another kind; choose another name")


def _figures(experiments: Sequence[Experiment], request: Request, folder: str | Path | None) -> list["Drawing"]:
    # matplotlib's import takes longer than most sweeps' tables.
    from domainbed_drm.results.figures import draw_figures
    from domainbed_drm.results.plotting import save_figure

    figures = list(draw_figures(experiments, request.rules))
    if folder:
        make_folder(Path(folder), "--figures folder")
        for figure in figures:
            save_figure(figure, Path(folder))
        note("wrote %s to %s, as PNG and PDF", counted(len(figures), "figure"), folder)
    return figures


def _write_report(
    page: Path,
    experiments: Sequence[Experiment],
    roots: Sequence[Path],
    include_incomplete: bool,
    request: Request,
    figures: Sequence["Drawing"],
    warnings: Sequence[str],
) -> None:
    from domainbed_drm.results.page import html_page

    def under(metric: str, details: bool) -> list[Experiment]:
        loaded = load_runs(roots, details, metric, experiments[0].yardstick.select_by.name, to_share=True)
        return group_runs(*loaded, include_incomplete)

    shown, others = experiments[0].yardstick.shown.name, {}
    recorded = (name for experiment in experiments for run in experiment.runs.values() for name in run.details.metrics)
    for metric in sorted({ACCURACY, *recorded} - {shown}, key=METRICS.rank):
        with suppress(InputError):  # its versions, or its groups, differ between the records
            others[metric] = under(metric, details=False)
    make_folder(page.parent)
    with atomic_writer(page) as file:
        text = html_page(under(shown, details=True), request, figures, roots, warnings, others)
        file.write(text.encode(errors="backslashreplace"))
    note("wrote %s", page)
