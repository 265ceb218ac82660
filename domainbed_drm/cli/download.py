"""Download datasets into --data_dir, in the layout that runs read."""

import os
from collections.abc import Sequence
from pathlib import Path

from domainbed_drm.cli.parsing import Parser
from domainbed_drm.core.console import say
from domainbed_drm.core.errors import InputError, Unfinished, unknown
from domainbed_drm.core.spec.options import PATH
from domainbed_drm.datasets.download.installing import is_url, provide
from domainbed_drm.datasets.download.sources import SOURCES

_ALIASES = {"ColoredMNIST": "MNIST", "RotatedMNIST": "MNIST"}


_BUILT_IN = ("ColoredDigits", "PaintedDigits", "Debug28", "Debug224")


def download(argv: Sequence[str]) -> int:
    parser = Parser("python -m domainbed_drm download", __doc__)
    parser.add_argument("names", nargs="+", metavar="NAME", help=", ".join(SOURCES))
    parser.add_argument("--data_dir", type=PATH, default="datasets", metavar="DIR", help="default: datasets")
    parser.add_argument(
        "--from", dest="own", nargs="+", action="extend", metavar="FILE_OR_URL", help="your own archive, or its parts"
    )
    options = parser.read(argv)
    names = list(dict.fromkeys(_ALIASES.get(name, name) for name in options.names))
    for name in names:
        if name not in SOURCES and name not in _BUILT_IN:
            raise unknown("dataset to download", name, [*SOURCES, *_ALIASES])
    own = [given if is_url(given) else os.path.expanduser(given) for given in options.own or ()]
    if own and len(names) > 1:
        raise InputError("--from takes the archive of one dataset, and several are named")
    for given in own:
        if not is_url(given) and not os.path.isfile(given):
            raise InputError(f"--from {given}: there is no such file")
    arrived = True
    for name in names:
        try:
            print(f"{name} needs no download." if name in _BUILT_IN else provide(name, Path(options.data_dir), own))
        except Unfinished as error:
            say(f"error: {error}")
            arrived = False
    return 0 if arrived else 1
