"""Keeps users' text from being read as markup or as a formula."""

import re

from domainbed_drm.core.catalogue import CATALOGUE

_LATEX = {character: "\\" + character for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "×": r"$\times$",
    "[": "{[}",  # after \\, these two would be read as its arguments
    "*": "{*}",
    "`": r"\textasciigrave{}",
}


def one_line(text: str) -> str:
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", text)


def escape_latex(text: str) -> str:
    return re.sub("-(?=-)", "-{}", "".join(_LATEX.get(character, character) for character in one_line(text)))


def escape_markdown(text: str) -> str:
    # An underscore inside a word is no emphasis.
    return re.sub(r"([\\`*\[\]<>|~&$]|(?<![^\W_])_|_(?![^\W_]))", r"\\\1", one_line(text))


def guard_formula(text: str) -> str:
    """Users' text that a spreadsheet would run gets a leading apostrophe. Our own names stay as they are."""
    if text.lstrip().startswith(("=", "+", "-", "@")) or text.startswith(("\t", "\r")):
        return text if any(text in info.domains for info in CATALOGUE.values()) else f"'{text}"
    return text
