"""Show what is registered, or one entry's details."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from tabulate import tabulate

from domainbed_drm.cli.parsing import Parser
from domainbed_drm.core.catalogue import DatasetInfo
from domainbed_drm.core.errors import unknown
from domainbed_drm.core.hparams import Hparam, declared_hparams
from domainbed_drm.core.plugins.loading import load_plugins
from domainbed_drm.core.registry import ALGORITHMS, DATASETS, REGISTRIES, dataset_class, dataset_info, is_own_data
from domainbed_drm.core.seeding import plain
from domainbed_drm.core.spec.search import space_of
from domainbed_drm.core.summaries import summary_of

_DRAWS = 2000
_MOST_CHOICES = 6


def list_entries(argv: Sequence[str]) -> int:
    parser = Parser("python -m domainbed_drm list", __doc__)
    parser.add_argument("what", nargs="?", metavar="KIND_OR_NAME", help=f"{', '.join(REGISTRIES)}, or one entry's name")
    parser.add_argument("--dataset", metavar="NAME", help="show an algorithm's search space on this dataset")
    parser.add_run_options("dataset_options", "plugin")
    options = parser.read(argv)
    load_plugins(options.plugin or ())
    what = options.what
    if what is None or what in REGISTRIES:
        print("\n\n".join(_kind(kind) for kind in REGISTRIES if what == kind or (not what and any(REGISTRIES[kind]))))
    elif what in DATASETS or is_own_data(what):
        print(_dataset(what, options.dataset_options))
    elif what in ALGORITHMS or ":" in what:
        print(_algorithm(what, options.dataset and dataset_info(options.dataset, options.dataset_options)))
    else:
        entries = [registry[what] for registry in REGISTRIES.values() if what in registry]
        if not entries:
            raise unknown("name", what, [*REGISTRIES, *(name for names in REGISTRIES.values() for name in names)])
        for entry in entries:
            print(f"{what}: {summary_of(entry)}")
            if declared := declared_hparams(entry):
                print(_space_table({"": declared}))
    return 0


def _kind(kind: str) -> str:
    registry = REGISTRIES[kind]
    return tabulate([[name, summary_of(registry[name])] for name in registry], [kind, ""], disable_numparse=True)


def _dataset(reference: str, options: Mapping[str, Any] | None) -> str:
    info = dataset_info(reference, options)
    lines = [
        f"{info.name}: {summary_of(dataset_class(reference, options)) or 'your own data'}",
        f"Domains: {info.listing}",
        f"The search space for {'small' if info.small_images else 'large'} inputs; {info.steps:,} steps, "
        f"with a checkpoint every {info.checkpoint_freq:,}.",
    ]
    return "\n".join(lines + ([_space_table({"": info.hparams})] if info.hparams else []))


def _algorithm(name: str, dataset: DatasetInfo | None) -> str:
    cls = ALGORITHMS[name]
    kinds = {"": DatasetInfo("Debug224", ()), "small images: ": DatasetInfo("Debug28", (), small_images=True)}
    spaces = {title: space_of(cls, info).entries for title, info in ({"": dataset} if dataset else kinds).items()}
    return f"{name}: {summary_of(cls)}\n{_space_table(spaces)}\nRanges are those of {_DRAWS:,} draws."


def _space_table(spaces: Mapping[str, Mapping[str, Hparam]]) -> str:
    """Later spaces show only where they differ from the first."""
    rows = []
    for name in next(iter(spaces.values())):
        first, *others = ([json.dumps(plain(space[name].default)), _range(space[name])] for space in spaces.values())
        rows.append([name, *first, *(cell for other in others for cell in (["", ""] if other == first else other))])
    headers = ["hyperparameter", *(heading for title in spaces for heading in (f"{title}default", "range"))]
    return tabulate(rows, headers, disable_numparse=True)


def _range(hparam: Hparam) -> str:
    """A draw is any function, so its range is found by drawing."""
    if hparam.candidates:
        return f"by validation: {', '.join(json.dumps(plain(value)) for value in hparam.candidates)}"
    if hparam.draw is None:
        return "fixed"
    stream = np.random.RandomState(0)
    values = [plain(hparam.draw(stream)) for _ in range(_DRAWS)]
    distinct = sorted({json.dumps(value, default=str) for value in values})
    if len(distinct) == 1:
        return "fixed" if values[0] == hparam.default else distinct[0]
    if len(distinct) <= _MOST_CHOICES or not all(isinstance(value, int | float) for value in values):
        return ", ".join(distinct[:_MOST_CHOICES]) + ", …" * (len(distinct) > _MOST_CHOICES)
    low, high = (f"{v}" if isinstance(v, int) else f"{float(f'{v:.2g}'):g}" for v in (min(values), max(values)))
    return f"{low} to {high}"
