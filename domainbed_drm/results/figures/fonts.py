"""Finds installed fonts for the characters of users' names that the usual font lacks, such as Chinese ones."""

from contextlib import suppress
from functools import cache

from matplotlib import font_manager

from domainbed_drm.core.errors import log

USUAL = "DejaVu Sans"


def fonts_for(text: str) -> list[str]:
    """The files of the fonts that draw it together, the usual one first."""
    usual = str(font_manager.findfont(USUAL))
    lacking = [character for character in text if character.isprintable() and not _has(usual, character)]
    found = [_font_with(character) for character in lacking]
    if None in found:
        log.warning(
            "no installed font has some characters of your names, so they are drawn as boxes. For Chinese, Japanese "
            "and Korean, install a font such as Noto Sans CJK (on Debian and Ubuntu: apt install fonts-noto-cjk)"
        )
    return list(dict.fromkeys([usual, *filter(None, found)]))


@cache
def family_of(file: str) -> str:
    font_manager.fontManager.addfont(file)  # matplotlib's own list is as old as its first use
    return font_manager.get_font(file).family_name


@cache
def _font_with(character: str) -> str | None:
    return next((file for file in _installed() if _has(file, character)), None)


@cache
def _installed() -> list[str]:
    return sorted(font_manager.findSystemFonts(), key=lambda file: ("regular" not in file.lower(), file))


def _has(file: str, character: str) -> bool:
    with suppress(RuntimeError, OSError):  # a font that FreeType can't read
        font = font_manager.get_font(file)
        return font.scalable and "Last Resort" not in font.family_name and font.get_char_index(ord(character)) != 0
    return False
