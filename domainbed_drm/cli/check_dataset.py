"""Count a dataset's images by domain and class, and find those that can't be read."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont
from tabulate import tabulate

from domainbed_drm.cli.parsing import Parser
from domainbed_drm.core.errors import InputError, abridged, counted
from domainbed_drm.core.files import make_folder
from domainbed_drm.core.options import PATH
from domainbed_drm.core.plugins import load_plugins
from domainbed_drm.core.registry import dataset_info
from domainbed_drm.core.search import default_hparams
from domainbed_drm.datasets import get_dataset_class
from domainbed_drm.datasets.images.decoding import decode, faults_in

_MOST_IGNORED_SHOWN = 50
_SHEET_CLASSES, _SHEET_SAMPLES, _TILE = 40, 3, 72


def check_dataset(argv: Sequence[str]) -> int:
    parser = Parser("python -m domainbed_drm check dataset", __doc__)
    parser.add_argument("dataset", metavar="DATASET", help="a name, folder:PATH or manifest:FILE")
    parser.add_argument("--data_dir", type=PATH, default="datasets", metavar="DIR", help="default: datasets")
    parser.add_argument(
        "--contact_sheet", type=PATH, metavar="FILE", help="also save samples of each class as an image"
    )
    parser.add_run_options("plugin")
    options = parser.read(argv)
    load_plugins(options.plugin or ())
    sheet = options.contact_sheet and Path(options.contact_sheet)
    if sheet and sheet.suffix.lower() not in (".png", ".jpg", ".jpeg"):
        raise InputError(f"--contact_sheet must end in .png or .jpg, and is {sheet}")
    info, cls = dataset_info(options.dataset), get_dataset_class(options.dataset)
    picture: Callable[[int, int], Image.Image]

    from domainbed_drm.datasets.base import as_domain
    from domainbed_drm.datasets.images.domain import ImageDataset
    from domainbed_drm.runtime.randomness import side_stream

    if issubclass(cls, ImageDataset):
        index = cls.list_images(options.data_dir)
        names, classes = [files.name for files in index.domains], index.classes
        labels, ignored = [files.labels for files in index.domains], index.ignored
        groups = sorted({str(name) for files in index.domains if files.groups is not None for name in files.groups})
        paths = [path for files in index.domains for path in files.paths]

        def picture(domain: int, sample: int) -> Image.Image:
            return decode(index.domains[domain].paths[sample], cls.AS_VIEWED)
    else:
        with side_stream(0):
            dataset = cls(options.data_dir, range(len(info.domains)), default_hparams("ERM", options.dataset))
        names, ignored, paths, groups = list(info.domains), [], [], []
        classes = getattr(dataset, "classes", ()) or [str(label) for label in range(dataset.num_classes)]
        domains = [as_domain(dataset[domain]) for domain in range(len(names))]
        labels = [domain.labels_at(np.arange(len(domain))) for domain in domains]

        def picture(domain: int, sample: int) -> Image.Image:
            return _as_picture(domains[domain][sample][0])

    counts = np.stack([np.bincount(own, minlength=len(classes)) for own in labels], axis=1)
    rows = [[name, *row, row.sum()] for name, row in zip([*classes, "all"], [*counts, counts.sum(axis=0)], strict=True)]
    print(f"{info.name}: {len(names)} domains, {len(classes)} classes, {counts.sum():,} images")
    print(tabulate(rows, ["class", *names, "all"], disable_numparse=[0]))
    if groups:
        print(f"\n{counted(len(groups), 'group')}: {abridged([*map(repr, groups)], 10)}")
    if ignored:
        print(f"\nIgnored files and folders: {len(ignored):,}")
        print("\n".join(f"  {entry}" for entry in sorted(ignored)[:_MOST_IGNORED_SHOWN]))
    faults = list(faults_in(paths, thorough=True))
    if paths:
        print(f"\nUnreadable: {counted(len(faults), 'image')}", *(f"  {fault}" for fault in faults), sep="\n")
    if sheet:
        make_folder(sheet.parent)
        _contact_sheet(names, classes, labels, picture).save(sheet)
        print(f"\nContact sheet: {sheet}")
    return 1 if faults else 0


def _as_picture(x: Any) -> Image.Image:
    values = np.asarray(x, dtype=float)
    values = values.reshape((1,) * (3 - values.ndim) + values.shape)[:3]
    values = (values - values.min()) / (np.ptp(values) or 1)
    channels = (
        np.repeat(values, 3, axis=0) if len(values) == 1 else np.pad(values, [(0, 3 - len(values)), (0, 0), (0, 0)])
    )
    return Image.fromarray((255 * channels).astype(np.uint8).transpose(1, 2, 0))


def _contact_sheet(
    domains: Sequence[str],
    classes: Sequence[str],
    labels: Sequence[np.ndarray],
    picture: Callable[[int, int], Image.Image],
) -> Image.Image:
    """A row for each of the first classes, and a few samples from each domain."""
    left, top, block = 150, 28, _SHEET_SAMPLES * _TILE + 12
    shown = classes[:_SHEET_CLASSES]
    sheet = Image.new("RGB", (left + block * len(domains), top + (_TILE + 4) * len(shown)), "white")
    draw, font = ImageDraw.Draw(sheet), ImageFont.load_default(14)
    for domain, name in enumerate(domains):
        draw.text((left + block * domain, 6), name[:26], "black", font)
    for label, name in enumerate(shown):
        y = top + (_TILE + 4) * label
        draw.text((6, y + _TILE // 2 - 8), name[:18], "black", font)
        for domain, own in enumerate(labels):
            samples = np.flatnonzero(own == label)
            for column, sample in enumerate(samples[:: max(1, len(samples) // _SHEET_SAMPLES)][:_SHEET_SAMPLES]):
                try:
                    tile = picture(domain, int(sample)).resize((_TILE - 2, _TILE))
                except InputError:  # already reported
                    continue
                sheet.paste(tile, (left + block * domain + _TILE * column, y))
    return sheet
