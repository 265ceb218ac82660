"""Show how a dataset is understood, count its samples by domain and class, and find what would spoil a sweep."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image
from tabulate import tabulate

from domainbed_drm.cli.parsing import Parser
from domainbed_drm.core.errors import InputError, abridged, counted
from domainbed_drm.core.plugins.loading import load_plugins
from domainbed_drm.core.registry import dataset_class
from domainbed_drm.core.spec.options import PATH
from domainbed_drm.core.spec.run_spec import DATASET_HELP, RunSpec
from domainbed_drm.core.store.files import make_folder
from domainbed_drm.datasets.images.decoding import decode, faults_in

_MOST_IGNORED_SHOWN = 50


class _Listing(NamedTuple):
    domains: Sequence[str]
    classes: Sequence[str]
    labels: Sequence[np.ndarray]
    picture: Callable[[int, int], Image.Image] | None  # of a domain's sample; None for a table
    groups: Sequence[str] = ()
    ignored: Sequence[str] = ()
    paths: Sequence[str] = ()


def check_dataset(argv: Sequence[str]) -> int:
    parser = Parser("python -m domainbed_drm check dataset", __doc__)
    parser.add_argument("dataset", metavar="DATASET", help=DATASET_HELP)
    parser.add_argument(
        "--contact_sheet", type=PATH, metavar="FILE", help="also save samples of each class as an image"
    )
    parser.add_run_options("dataset_options", "holdout_fraction", "data_dir", "cache_dir", "plugin")
    options = parser.read(argv)
    load_plugins(options.plugin or ())
    sheet = options.contact_sheet and Path(options.contact_sheet)
    if sheet and sheet.suffix.lower() not in (".png", ".jpg", ".jpeg"):
        raise InputError(f"--contact_sheet must end in .png or .jpg, and is {sheet}")
    spec = RunSpec.from_options(vars(options))
    info, cls = spec.info, dataset_class(spec.dataset, spec.dataset_options)

    from domainbed_drm.datasets.images.domain import ImageDataset
    from domainbed_drm.training.batches.run_data import report_on_data
    from domainbed_drm.training.batches.splits import make_splits

    listing = _of_files(cls, spec) if issubclass(cls, ImageDataset) else _of_samples(cls, spec)
    if sheet and not listing.picture:
        raise InputError(f"--contact_sheet needs images, and {info.name} is a table")
    make_splits(replace(spec, test_envs=()), list(map(len, listing.labels)), ties=getattr(cls, "TIES", None))
    _print_counts(info.name, listing)
    faults = list(faults_in(listing.paths, thorough=True))
    if listing.paths:
        print(f"\nUnreadable: {counted(len(faults), 'image')}", *(f"  {fault}" for fault in faults), sep="\n")
    report_on_data(spec, find_leaks=all(map(os.path.isfile, listing.paths)))
    if sheet and listing.picture:
        from domainbed_drm.cli.check.contact_sheet import contact_sheet

        make_folder(sheet.parent)
        contact_sheet(listing.domains, listing.classes, listing.labels, listing.picture).save(sheet)
        print(f"\nContact sheet: {sheet}")
    return 1 if faults else 0


def _of_files(cls: Any, spec: RunSpec) -> _Listing:
    index = cls.list_images(spec.data_dir)
    return _Listing(
        domains=[files.name for files in index.domains],
        classes=index.classes,
        labels=[files.labels for files in index.domains],
        picture=lambda domain, sample: decode(index.domains[domain].paths[sample], cls.AS_VIEWED),
        groups=sorted({str(name) for files in index.domains if files.groups is not None for name in files.groups}),
        ignored=index.ignored,
        paths=[path for files in index.domains for path in files.paths],
    )


def _of_samples(cls: Any, spec: RunSpec) -> _Listing:
    from domainbed_drm.cli.check.contact_sheet import as_picture
    from domainbed_drm.datasets.base import FittedDataset, as_domain
    from domainbed_drm.runtime.randomness import side_stream

    names = spec.info.domains
    with side_stream(0):
        dataset = cls(spec.data_dir, range(len(names)), spec.space().values())
    domains = [as_domain(dataset[domain]) for domain in range(len(names))]
    return _Listing(
        domains=names,
        classes=getattr(dataset, "classes", ()) or [str(label) for label in range(dataset.num_classes)],
        labels=[domain.labels_at(np.arange(len(domain))) for domain in domains],
        picture=None if isinstance(dataset, FittedDataset) else lambda own, sample: as_picture(domains[own][sample][0]),
    )


def _print_counts(name: str, listing: _Listing) -> None:
    domains, classes = listing.domains, listing.classes
    counts = np.stack([np.bincount(own, minlength=len(classes)) for own in listing.labels], axis=1)
    rows = [[own, *row, row.sum()] for own, row in zip([*classes, "all"], [*counts, counts.sum(axis=0)], strict=True)]
    unit = "images" if listing.picture else "rows"
    print(f"{name}: {len(domains)} domains, {len(classes)} classes, {counts.sum():,} {unit}")
    print(tabulate(rows, ["class", *domains, "all"], disable_numparse=[0]))
    if listing.groups:
        print(f"\n{counted(len(listing.groups), 'group')}: {abridged([*map(repr, listing.groups)], 10)}")
    if listing.ignored:
        print(f"\nIgnored files and folders: {len(listing.ignored):,}")
        print("\n".join(f"  {entry}" for entry in sorted(listing.ignored)[:_MOST_IGNORED_SHOWN]))
