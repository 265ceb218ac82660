"""Puts a dataset into --data_dir, from the first of its sources that gives it."""

import os
import shlex
import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from domainbed_drm.core.catalogue import LAYOUTS
from domainbed_drm.core.console import say
from domainbed_drm.core.errors import InputError, Unfinished, describe
from domainbed_drm.core.store.files import make_folder
from domainbed_drm.core.store.locks import claim, is_claimed
from domainbed_drm.datasets.download.arranging import arrange, check_in_place, folder_of
from domainbed_drm.datasets.download.sources import SOURCES, TERMS, Remote, Source
from domainbed_drm.datasets.download.transfer import fetch
from domainbed_drm.datasets.download.unpacking import NoRoom, unpack
from domainbed_drm.datasets.images.benchmark_files import MissingData


def is_url(text: str) -> bool:
    return text.lower().startswith(("http://", "https://"))


def provide(name: str, data_dir: Path, own: Sequence[str]) -> str:
    """Says where the dataset is now. `own` lists the user's files or addresses, to use instead of our sources."""
    if _is_present(name, data_dir):
        return f"{name} is already in {data_dir / folder_of(name)}."
    work = data_dir / ".download" / name
    make_folder(work, "data folder")
    sources = [Source(", ".join(own), lambda: [Remote(given) for given in own])] if own else SOURCES[name]
    reasons = {}
    # Outside `work`, and removed only once it is closed: NFS keeps an open file, and with it the folder.
    lock = work.with_name(f"{name}.lock")
    try:
        with claim(lock, wait=0):
            for source in sources:
                say(f"Getting {name} from {source.name}")
                try:
                    _install(name, source, data_dir, work)
                except InputError as error:
                    reasons[source.name] = error
                    continue
                shutil.rmtree(work)
                terms = f" It is offered {TERMS[name]}." if name in TERMS else ""
                return f"{name} is in {data_dir / folder_of(name)}.{terms}"
    finally:
        if not is_claimed(lock):
            lock.unlink(missing_ok=True)
            _remove_empty(work.parent)
    if own and not any(map(is_url, own)):
        raise InputError(f"can't use {', '.join(own)} as {name}: {reasons[sources[0].name]}")
    tried = [f"  {source}\n    {reason}" for source, reason in reasons.items()]
    raise Unfinished("\n".join([f"no source gave {name}:", *tried, _manual_steps(name, data_dir)]))


def _is_present(name: str, data_dir: Path) -> bool:
    folder = data_dir / folder_of(name)
    if not (folder.is_dir() and any(folder.iterdir())):
        return False
    try:
        check_in_place(name, data_dir)
    except InputError as error:
        if name == "MNIST":  # four known files, which can be replaced
            return False
        problem = _problem(error)
        raise InputError(f"{folder} is in the way, and isn't a usable {name}: {problem}. Move it first") from error
    return True


def _problem(error: InputError) -> str:
    """Without the advice to download, which is under way."""
    return error.problem if isinstance(error, MissingData) else str(error)


def _install(name: str, source: Source, data_dir: Path, work: Path) -> None:
    """Everything happens in `work`, until one rename puts the checked dataset in place."""
    try:
        remotes = source.files()
    except Exception as error:
        raise InputError(f"can't list its files ({describe(error)})") from error
    files = [fetch(remote, work) if is_url(remote.url) else Path(remote.url) for remote in remotes]
    staging = work / "staging"
    shutil.rmtree(staging, ignore_errors=True)
    (staging / "unpacked").mkdir(parents=True)
    try:
        for file in files:
            unpack(file, staging / "unpacked")
        arrange(name, staging / "unpacked", staging / folder_of(name))
        check_in_place(name, staging)
        _move_into_place(name, staging / folder_of(name), data_dir / folder_of(name))
    except InputError as error:
        for file in files:
            if work in file.parents and not isinstance(error, NoRoom):
                shutil.rmtree(file.parent)  # or the next attempt would take it for good
        raise InputError(_problem(error).replace(f"{staging}/", "")) from error
    finally:
        shutil.rmtree(staging)


def _move_into_place(name: str, ready: Path, destination: Path) -> None:
    destination.parent.mkdir(parents=True, exist_ok=True)
    if not destination.is_dir():
        ready.rename(destination)
        return
    if name == "MNIST":
        from domainbed_drm.datasets.mnist import MNIST_FILES, spellings

        for old in (spelling for file in MNIST_FILES for spelling in spellings(file)):
            (destination / old).unlink(missing_ok=True)
    for entry in ready.iterdir():  # the folder may be a link to a larger disk
        shutil.move(entry, destination / entry.name)


def _remove_empty(folder: Path) -> None:
    for parent, _, _ in os.walk(folder, topdown=False):
        with suppress(OSError):
            os.rmdir(parent)


def _manual_steps(name: str, data_dir: Path) -> str:
    if name == "MNIST":
        layout = "the four idx files"
    elif LAYOUTS[name].wilds_files:
        layout = ", ".join(LAYOUTS[name].wilds_files)
    else:
        layout = f"DOMAIN/CLASS/IMAGE, with the domains {', '.join(LAYOUTS[name].domains)}"
    return (
        "To do it manually, get the archive with a browser or from a colleague, and run:\n"
        f"  python -m domainbed_drm download {name} --data_dir {shlex.quote(str(data_dir))} --from FILE\n"
        f"Or unpack it yourself into {data_dir / folder_of(name)}, as {layout}."
    )
