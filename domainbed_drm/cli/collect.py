"""Build the tables and figures of one or more sweeps, ours or DomainBed's."""

from collections.abc import Sequence

from domainbed_drm.cli.parsing import Parser, run_command
from domainbed_drm.core.errors import InputError
from domainbed_drm.core.metrics import ACCURACY
from domainbed_drm.core.registry import METRICS
from domainbed_drm.core.spec.options import PATH
from domainbed_drm.results.collect import collect
from domainbed_drm.results.rendering.formats import LONG_FORM
from domainbed_drm.results.selection.differences import INTERVALS
from domainbed_drm.results.selection.request import Request
from domainbed_drm.results.selection.rules import RULES
from domainbed_drm.results.tables import TABLES

_PASSED_ON = ("table", "metric", "select_by", "include_incomplete", "figures", "report", "pack", "slim")


def _collect(argv: Sequence[str]) -> int:
    parser = Parser(prog="python -m domainbed_drm.collect_results", description=__doc__)
    add = parser.add_argument
    add(
        "--input_dir", type=PATH, nargs="+", action="extend", required=True, metavar="DIR", help="sweeps, runs or packs"
    )
    add("--table", choices=list(TABLES), help="default: benchmark, and single_source for such runs")
    add("--selection", choices=list(RULES), nargs="+", action="extend", help="default: all three rules")
    metrics = f"{', '.join(METRICS.builtins)} or a plugin's"
    add("--metric", default=ACCURACY, metavar="NAME", help=f"what the tables show: {metrics} (default: accuracy)")
    add("--select_by", default=ACCURACY, metavar="NAME", help="the metric that picks the models (default: accuracy)")
    add("--format", choices=["text", "latex", "markdown", *LONG_FORM], help="default: text")
    add("--latex", action="store_true", help="the same as --format latex")
    add("--fragment", action="store_true", help="LaTeX to \\input: only the tabular, by default under training_domain")
    add("--rows", nargs="+", action="extend", metavar="ROW", help="show only these, in this order, as in 'DRM (mix)'")
    add("--rename", nargs=2, action="append", metavar=("ROW", "NAME"), help="give a row another name; repeatable")
    add("--rename_latex", nargs=2, action="append", metavar=("ROW", "LATEX"), help="the same, with a name in LaTeX")
    add("--include_incomplete", action="store_true", help="count unfinished runs as if they had finished")
    add("--quoted", action="store_true", help="add published rows to benchmark, and the DRM paper's to train_test")
    add("--baseline", default="ERM", metavar="NAME", help="what gains and costs are measured against (default: ERM)")
    add("--baseline_variant", default="", metavar="NAME", help="compare with this variant of it, such as uniform")
    add("--interval", choices=list(INTERVALS), default="t", help="the 95%% interval of compare and gains (default: t)")
    add("--figures", type=PATH, metavar="DIR", help="also draw the figures there, as PNG and PDF")
    add("--report", type=PATH, metavar="FILE.html", help="also write the findings, tables and figures as one page")
    add("--pack", type=PATH, metavar="FILE", help="also write the records as one file, which --input_dir accepts")
    add("--slim", action="store_true", help="pack only what benchmark, summary, compare and gains need")
    options = parser.read(argv)
    if (options.latex or options.fragment) and options.format not in (None, "latex"):
        raise InputError(f"--{'latex' if options.latex else 'fragment'} contradicts --format {options.format}")
    if (options.rows or options.rename) and options.format in LONG_FORM:
        raise InputError(
            f"--rows and --rename shape a table for reading, and {options.format} lists every row as it is"
        )
    format = "fragment" if options.fragment else "latex" if options.latex else options.format or "text"
    if options.rename_latex and format not in ("latex", "fragment"):
        raise InputError("--rename_latex needs --latex or --fragment; --rename gives a name for every format")
    if options.quoted and options.table not in (None, "benchmark", "train_test") and not options.report:
        raise InputError(f"--quoted has no rows for --table {options.table}, only for benchmark and train_test")
    rules = list(dict.fromkeys(options.selection or list(RULES)[: 1 if options.fragment else None]))
    compared = options.baseline, options.baseline_variant, options.interval
    request = Request(rules, options.quoted, *compared, options.rows or (), dict(options.rename or ()))
    passed_on = {name: getattr(options, name) for name in _PASSED_ON}
    print(collect(options.input_dir, request, format=format, latex_names=dict(options.rename_latex or ()), **passed_on))
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    return run_command(_collect, argv)
