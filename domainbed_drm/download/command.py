"""Download datasets into --data_dir, in the layout that runs read."""

import os
import shlex
import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from domainbed_drm.cli.parsing import Parser, path, say
from domainbed_drm.datasets.layouts import LAYOUTS, WILDS_FILES
from domainbed_drm.download.arranging import arrange, check_in_place, folder_of
from domainbed_drm.download.sources import SOURCES, TERMS, Remote, Source
from domainbed_drm.download.transfer import fetch
from domainbed_drm.download.unpacking import unpack
from domainbed_drm.errors import InputError, describe, unknown
from domainbed_drm.files import make_folder
from domainbed_drm.locks import claim

_ALIASES = {"ColoredMNIST": "MNIST", "RotatedMNIST": "MNIST"}
_BUILT_IN = ("ColoredDigits", "Debug28", "Debug224")


def download(argv: Sequence[str]) -> int:
    parser = Parser("python -m domainbed_drm download", __doc__)
    parser.add_argument("names", nargs="+", metavar="NAME", help=", ".join(SOURCES))
    parser.add_argument("--data_dir", type=path, default="datasets", metavar="DIR", help="default: datasets")
    parser.add_argument(
        "--from", dest="own", nargs="+", action="extend", metavar="FILE_OR_URL", help="your own archive, or its parts"
    )
    options = parser.read(argv)
    names = list(dict.fromkeys(_ALIASES.get(name, name) for name in options.names))
    for name in names:
        if name not in SOURCES and name not in _BUILT_IN:
            raise unknown("dataset to download", name, [*SOURCES, *_ALIASES])
    own = [given if _is_url(given) else os.path.expanduser(given) for given in options.own or ()]
    if own and len(names) > 1:
        raise InputError("--from takes the archive of one dataset, and several are named")
    for given in own:
        if not _is_url(given) and not os.path.isfile(given):
            raise InputError(f"--from {given}: there is no such file")
    arrived = [_provide(name, Path(options.data_dir), own) for name in names]
    return 0 if all(arrived) else 1


def _is_url(text: str) -> bool:
    return text.lower().startswith(("http://", "https://"))


def _provide(name: str, data_dir: Path, own: Sequence[str]) -> bool:
    if name in _BUILT_IN:
        print(f"{name} needs no download.")
        return True
    if _is_present(name, data_dir):
        return True
    work = data_dir / ".download" / name
    make_folder(work, "data folder")
    sources = [Source(", ".join(own), lambda: [Remote(given) for given in own])] if own else SOURCES[name]
    reasons = []
    try:
        with claim(work / "lock", wait=0):
            for source in sources:
                say(f"Getting {name} from {source.name}")
                try:
                    _install(name, source, data_dir, work)
                except InputError as error:
                    reasons.append(f"  {source.name}\n    {error}")
                    continue
                shutil.rmtree(work)
                terms = f" It is offered {TERMS[name]}." if name in TERMS else ""
                print(f"{name} is in {data_dir / folder_of(name)}.{terms}")
                return True
            (work / "lock").unlink()
    finally:
        _remove_empty(work.parent)
    if own and not any(map(_is_url, own)):
        raise InputError(f"can't use {', '.join(own)} as {name}: {reasons[0].rpartition('    ')[2]}")
    say("\n".join([f"error: no source gave {name}:", *reasons, _manual_steps(name, data_dir)]))
    return False


def _is_present(name: str, data_dir: Path) -> bool:
    folder = data_dir / folder_of(name)
    if not (folder.is_dir() and any(folder.iterdir())):
        return False
    try:
        check_in_place(name, data_dir)
    except InputError as error:
        if name == "MNIST":  # four known files, which can be replaced
            return False
        problem = str(error).partition(". To get it")[0]
        raise InputError(f"{folder} is in the way, and isn't a usable {name}: {problem}. Move it first") from error
    print(f"{name} is already in {folder}.")
    return True


def _install(name: str, source: Source, data_dir: Path, work: Path) -> None:
    """Everything happens in `work`, until one rename puts the checked dataset in place."""
    try:
        remotes = source.files()
    except Exception as error:
        raise InputError(f"can't list its files ({describe(error)})") from error
    files = [fetch(remote, work) if _is_url(remote.url) else Path(remote.url) for remote in remotes]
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
            if work in file.parents and "free space" not in str(error):
                shutil.rmtree(file.parent)  # or the next attempt would take it for good
        raise InputError(str(error).replace(f"{staging}/", "").partition(". To get it")[0]) from error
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
    elif name in WILDS_FILES:
        layout = ", ".join(WILDS_FILES[name])
    else:
        layout = f"DOMAIN/CLASS/IMAGE, with the domains {', '.join(LAYOUTS[name].domains)}"
    return (
        "To do it manually, get the archive with a browser or from a colleague, and run:\n"
        f"  python -m domainbed_drm download {name} --data_dir {shlex.quote(str(data_dir))} --from FILE\n"
        f"Or unpack it yourself into {data_dir / folder_of(name)}, as {layout}."
    )
