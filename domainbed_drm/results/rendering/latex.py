"""Tables as LaTeX with booktabs: a whole document, or fragments for a paper."""

import re
from collections.abc import Iterable, Sequence

from domainbed_drm.results.rendering.escaping import escape_latex, one_line
from domainbed_drm.results.rendering.layout import Piece, layout_of
from domainbed_drm.results.tables.base import Table

# pdfLaTeX has no glyphs for them, and a fragment has no preamble in which to declare any.
_NAMES = "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi pi rho sigma tau phi chi psi omega"
_GREEK = {ord(letter): f"$\\{name}$" for letter, name in zip("αβγδεζηθικλμνξπρστφχψω", _NAMES.split(), strict=True)}


def as_fragment(tables: Sequence[Table]) -> str:
    """A tabular for each, to `\\input` into the paper's own table. Its title and notes are comments."""
    blocks = []
    for table in tables:
        comments = [f"% {one_line(text)}" for text in (table.title, *table.notes, *table.commands)]
        blocks.append("\n".join([*comments, *(_tabular(table) if table.rows else ())]))
    return "\n\n".join(blocks).translate(_GREEK)


def as_latex(tables: Sequence[Table]) -> str:
    """A document that compiles as it is."""
    body = []
    for table in tables:
        body.append(rf"\subsection*{{{escape_latex(table.title)}}}")
        if table.rows:
            body += [r"\fitwidth{%", *_tabular(table), "}", r"\par\smallskip"]
        body += [rf"{{\footnotesize {escape_latex(note)}\par}}" for note in table.notes]
        for command in table.commands:
            typed = escape_latex(command).replace("'", r"\textquotesingle{}")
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


def with_verbatim(text: str, names: Iterable[str]) -> str:
    """A rendered document or fragment, in which these names of rows stand as the LaTeX that they are."""
    typed = {form: name for name in names for form in (escape_latex(name), escape_latex(name).translate(_GREEK))}
    forms = "|".join(map(re.escape, sorted(typed, key=len, reverse=True)))
    return re.sub(forms, lambda found: typed[found[0]], text) if typed else text


def _tabular(table: Table) -> list[str]:
    layout = layout_of(table)
    sides = "".join("r" if is_numeric else "l" for is_numeric in layout.is_numeric)
    lines = [rf"\begin{{tabular}}{{{sides}}}", r"\toprule", " & ".join(map(escape_latex, table.headers)) + r" \\"]
    for heading, rows in layout.blocks:
        lines.append(r"\midrule")
        lines += [rf"\multicolumn{{{len(sides)}}}{{l}}{{\textit{{{heading}}}}} \\"] * bool(heading)
        lines += [" & ".join(map(_cell, row, layout.is_numeric)) + r" \\" for row in rows]
    return [*lines, r"\bottomrule", r"\end{tabular}"]


def _cell(piece: Piece, is_numeric: bool) -> str:
    if not is_numeric:
        return escape_latex(piece.main)
    main = rf"\textbf{{{piece.main}}}" if piece.is_best else piece.main
    text = main + piece.rest + (rf"\phantom{{{piece.filler}}}" if piece.filler else "")
    return re.sub(r"-(?=\d)", "$-$", text).replace("±", r"$\pm$")
