"""Reports as text, Markdown, LaTeX, HTML, CSV and JSON. Names from users stay text in each."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tabulate import tabulate

from domainbed_drm.results.cells import Cell, Difference
from domainbed_drm.results.escaping import escape_latex, escape_markdown, guard_formula, one_line
from domainbed_drm.results.report import DIVERGED_MARK, Entry, Report, Table


@dataclass(frozen=True)
class _Style:
    escape: Callable[[str], str]
    plus_minus: str
    layout: str

    def entry(self, entry: Entry, decimals: int) -> str:
        if not isinstance(entry, Cell):
            return "X" if entry is None else self.escape(entry)
        number = f"{{:{'+z' * isinstance(entry, Difference)}.{decimals}f}}".format
        text = number(entry.mean)
        if isinstance(entry, Difference) and entry.interval:
            text += f" [{number(entry.interval[0])}, {number(entry.interval[1])}]"
        elif entry.stderr is not None:
            text += f" {self.plus_minus} {number(entry.stderr)}"
        return text + f" {DIVERGED_MARK}" * entry.diverged

    def grid(self, table: Table) -> str:
        rows = [[self.entry(entry, table.decimals) for entry in row] for row in table.rows]
        return tabulate(rows, [self.escape(h) for h in table.headers], self.layout, disable_numparse=True)


def as_text(tables: Sequence[Table]) -> str:
    style = _Style(one_line, "+/-", "simple")
    blocks = []
    for table in tables:
        grid = [style.grid(table)] if table.rows else []
        blocks.append("\n".join([one_line(table.title), *grid, *map(one_line, table.notes + table.commands)]))
    return "\n\n".join(blocks)


def as_markdown(tables: Sequence[Table]) -> str:
    style = _Style(escape_markdown, "±", "github")
    blocks = []
    for table in tables:
        blocks.append(f"### {style.escape(table.title)}")
        if table.rows:
            blocks.append(style.grid(table))
        blocks += map(style.escape, table.notes)
        if commands := "\n".join(map(one_line, table.commands)):
            fence = "```" + max(re.findall("`*", commands), key=len)
            blocks.append(f"{fence}sh\n{commands}\n{fence}")
    return "\n\n".join(blocks)


def as_latex(tables: Sequence[Table]) -> str:
    """A document that compiles as it is."""
    style = _Style(escape_latex, r"$\pm$", "latex_raw")  # tabulate's booktabs layout would escape a second time
    body = []
    for table in tables:
        body.append(rf"\subsection*{{{style.escape(table.title)}}}")
        if table.rows:
            rules = iter([r"\toprule", r"\midrule", r"\bottomrule"])
            grid = [next(rules) if line == r"\hline" else line for line in style.grid(table).splitlines()]
            body += [r"\fitwidth{%", *grid, "}", r"\par\smallskip"]
        body += [rf"{{\footnotesize {style.escape(note)}\par}}" for note in table.notes]
        for command in table.commands:
            typed = style.escape(command).replace("'", r"\textquotesingle{}")
            body.append(rf"{{\smallskip\footnotesize\ttfamily\raggedright {typed}\par}}")
    preamble = [
        r"\documentclass{article}",
        r"\usepackage{booktabs,graphicx}",
        r"\setlength{\parindent}{0pt}",
        r"\newcommand{\fitwidth}[1]{\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{#1}}",
    ]
    # pdfLaTeX stops at a character that it has no glyph for; it then shows the code point instead.
    for character in sorted({character for line in body for character in line if ord(character) > 127}):
        preamble.append(
            rf"\ifdefined\DeclareUnicodeCharacter\ifcsname u8:\detokenize{{{character}}}\endcsname\else"
            rf"\DeclareUnicodeCharacter{{{ord(character):04X}}}{{[U+{ord(character):04X}]}}\fi\fi"
        )
    if len(preamble) > 4:
        preamble.insert(1, r"\ifdefined\Umathcode\else\usepackage[T1]{fontenc}\fi")
    return "\n".join([*preamble, r"\begin{document}", *body, r"\end{document}"])


def as_html(tables: Sequence[Table]) -> str:
    """A part of a page."""
    return render_template("tables.html", tables=tables)


def render_template(name: str, **values: object) -> str:
    from jinja2 import Environment, PackageLoader

    templates = Environment(loader=PackageLoader(__package__), autoescape=True, trim_blocks=True)
    templates.filters |= {"entry": _Style(one_line, "±", "").entry, "one_line": one_line}
    return templates.get_template(name).render(values)


def as_csv(report: Report) -> str:
    import pandas as pd  # its import takes longer than a small sweep's tables

    def field(value: object) -> object:
        if isinstance(value, dict):
            return json.dumps(value)
        return guard_formula(value) if isinstance(value, str) else value

    rows = [[field(line[column]) for column in report.columns] for line in report.lines]
    frame = pd.DataFrame(rows, columns=list(report.columns), dtype=object)
    return frame.to_csv(index=False, lineterminator="\n").removesuffix("\n")


def as_json(report: Report) -> str:
    lines = (json.dumps({column: line[column] for column in report.columns}) for line in report.lines)
    return "[\n" + ",\n".join(lines) + "\n]"


FOR_READING = {"text": as_text, "latex": as_latex, "markdown": as_markdown}
LONG_FORM = {"csv": as_csv, "json": as_json}
