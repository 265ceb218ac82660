"""Runs that were made by other code than this process has: finding them, and making way for new ones."""

import shutil
from collections.abc import Mapping
from itertools import count
from pathlib import Path

from domainbed_drm.core.errors import InputError, abridged, counted
from domainbed_drm.core.hparams import declared_hparams
from domainbed_drm.core.plugins.code_parts import Digests, has_only_files, has_same_files, parts_of, recorded_code
from domainbed_drm.core.plugins.loading import plugin_digests
from domainbed_drm.core.registry import ALGORITHMS
from domainbed_drm.core.run_folder import RunFolder
from domainbed_drm.core.spec.run_spec import RunSpec
from domainbed_drm.core.store.files import digest_of


def changed_code(folder: RunFolder, spec: RunSpec, now: Digests | None = None) -> list[str]:
    """What made the work in this folder, and isn't as it was. A metric's numbers carry their own version."""
    if not (folder.has_work() and (header := folder.header())):
        return []
    then, now = recorded_code(header), plugin_digests(spec) if now is None else now
    if has_only_files(then):
        files = [name for name in then if then[name] not in ("", *now.values())]
        return [] if has_same_files(then, now) else files or [*parts_of(now)]
    then, now = parts_of(then), parts_of(now)
    changed = [name for name in then | now if then.get(name) != now.get(name) and not name.startswith("metric:")]
    # A selector that comes or goes changes no other's numbers.
    scored = then.keys() & now if changed and "drm_selector" in declared_hparams(ALGORITHMS[spec.algorithm]) else ()
    return [name for name in changed if name in scored or not name.startswith("selector:")]


def refuse_other_code(changes: Mapping[RunFolder, list[str]], where: Path) -> None:
    if runs := [folder for folder in changes if changes[folder]]:
        names = abridged(sorted({name for folder in runs for name in changes[folder]}))
        raise InputError(
            f"{where} holds {counted(len(runs), 'run')} of other code ({names}). Either add --other_code keep, which "
            "sets them aside as a row of their own, or --other_code redo, which deletes them; both train the new code. "
            'In Python, pass other_code="keep" or "redo". With the code as it was, they go on as they are'
        )


def make_way(folder: RunFolder, spec: RunSpec, how: str | None, *, in_sweep: bool) -> None:
    """Delete its run, or keep it where tables read it too. A run of this code that was kept earlier comes back."""

    def place_of(digests: Digests) -> str:
        version = digest_of(parts_of(digests) or digests)[:8]
        return f"{folder.path}.{version}" if in_sweep else f"{folder.path}/kept.{version}"

    with folder.claim(wait=3):
        if not changed_code(folder, spec):  # another launcher has seen to it
            return
        name = place_of(recorded_code(folder.header() or {}))
        kept = next(path for n in count() if not (path := Path(name + f"-{n}" * bool(n))).exists())
        kept.mkdir()
        for file in folder.files(in_sweep):
            file.rename(kept / file.name)
        if how == "redo":
            shutil.rmtree(kept)
        if (earlier := Path(place_of(plugin_digests(spec)))).is_dir():
            for file in RunFolder(earlier).files(True):
                file.rename(folder.path / file.name)
            shutil.rmtree(earlier)
