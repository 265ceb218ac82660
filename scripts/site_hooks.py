"""MkDocs hooks. The manual links to files outside docs/, and the site gets a copy of each."""

import os
import re
from pathlib import Path
from typing import Any

from mkdocs.structure.files import File, Files

ROOT = Path(__file__).resolve().parent.parent
DOCS = ROOT / "docs"
_LINK = re.compile(r"(?<=\]\()(?!http)[^)#]+")


def on_files(files: Files, config: Any) -> Files:
    pages = list(DOCS.glob("*.md"))
    for page in pages:
        for link in _LINK.findall(page.read_text("utf-8")):
            target = (page.parent / link).resolve()
            if target.is_file() and _place_of(target) not in files.src_uris:
                files.append(File.generated(config, _place_of(target), abs_src_path=str(target)))
                if target.suffix == ".md":
                    pages.append(target)
    return files


def on_page_markdown(markdown: str, page: Any, **_: Any) -> str:
    def moved(link: re.Match[str]) -> str:
        target = (Path(page.file.abs_src_path).parent / link[0]).resolve()
        return os.path.relpath(_place_of(target), Path(page.file.src_uri).parent)

    return _LINK.sub(moved, markdown)


def _place_of(file: Path) -> str:
    return str(file.relative_to(DOCS if file.is_relative_to(DOCS) else ROOT))
