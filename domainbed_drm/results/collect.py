"""The whole path from records to tables, figures, a report or a pack."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from domainbed_drm.core.errors import InputError, note, recording_warnings
from domainbed_drm.core.metrics import ACCURACY
from domainbed_drm.core.store.files import check_output_file, check_writable, make_folder
from domainbed_drm.core.store.records import RESULTS
from domainbed_drm.results.reading.inputs import stored_runs
from domainbed_drm.results.reading.loading import load_runs
from domainbed_drm.results.reading.pack import write_pack
from domainbed_drm.results.reading.slim import refuse_slim, slimmed
from domainbed_drm.results.rendering.formats import render
from domainbed_drm.results.rendering.latex import with_verbatim
from domainbed_drm.results.selection.experiments import all_runs
from domainbed_drm.results.selection.grouping import group_runs
from domainbed_drm.results.selection.request import Request
from domainbed_drm.results.selection.rows import rename
from domainbed_drm.results.tables import NEED_DETAILS, build_table, check_row_names, default_tables
from domainbed_drm.results.tables.compare import check_baseline
from domainbed_drm.results.tables.quoted import refuse_quoting

_FIRST_BYTES = {"--report": b"<!doctype html>", "--pack": b"\xfd7zXZ"}


def collect(
    inputs: Sequence[str | Path],
    request: Request,
    *,
    table: str | None = None,
    metric: str = ACCURACY,
    select_by: str = ACCURACY,
    format: str = "text",
    include_incomplete: bool = False,
    latex_names: Mapping[str, str] | None = None,
    figures: str | Path | None = None,
    report: str | Path | None = None,
    pack: str | Path | None = None,
    slim: bool = False,
) -> str:
    """The rendered tables. What is missing, and what a format has no place for, is logged as warnings."""
    roots = list(dict.fromkeys(map(Path, inputs)))
    _check_outputs(roots, figures, report, pack)
    if slim and not pack:
        raise InputError("--slim says how to write a pack, so it needs --pack FILE")
    refuse_quoting(request.quoted, metric)
    with recording_warnings() as warnings:
        details = bool(figures or report or table in NEED_DETAILS)
        experiments = group_runs(*load_runs(roots, details, metric, select_by), include_incomplete)
        if figures or report:
            refuse_slim(all_runs(experiments), "--report" if report else "--figures")
        # A sweep without ERM still gets a report.
        if report and (request.baseline, request.baseline_variant) != ("ERM", ""):
            check_baseline(experiments, request)
        printed = replace(request, renamed={**request.renamed, **(latex_names or {})})
        rename(experiments, printed.renamed)
        sets = [build_table(table, experiments, printed)] if table else default_tables(experiments, printed)
        check_row_names(experiments, printed, sets)
        text = with_verbatim(render(sets, format), (latex_names or {}).values())
    if pack:
        make_folder(Path(pack).parent)
        runs = (run for root in roots for run in stored_runs(root))
        write_pack(Path(pack), map(slimmed, runs) if slim else runs, sort=slim)
        note("wrote %s", pack)
    if figures or report:
        # matplotlib's import takes longer than most sweeps' tables.
        from domainbed_drm.results.figures import draw_figures, save_figures
        from domainbed_drm.results.report.page import write_report

        rename(experiments, request.renamed)
        drawings = list(draw_figures(experiments, request.rules))
        if figures:
            save_figures(drawings, Path(figures))
        if report:
            write_report(Path(report), experiments, roots, include_incomplete, request, drawings, warnings)
    return text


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
