"""python -m domainbed_drm"""

import sys
from collections.abc import Sequence
from functools import partial

from domainbed_drm.cli.parsing import dispatch, run_command

COMMANDS = {
    "list": ("show what is registered, or one entry's hyperparameters", "cli.listing:list_entries"),
    "download": ("get datasets", "download.command:download"),
    "check": ("check a dataset or an algorithm before a sweep", "cli.check:check"),
    "predict": ("classify images with a trained model", "cli.predict:predict"),
    "study": ("run the paper's counterexample or its bound", "studies.command:study"),
    "train": ("the same as python -m domainbed_drm.train", "train:main"),
    "sweep": ("the same as python -m domainbed_drm.sweep", "sweep.__main__:main"),
    "collect_results": ("the same as python -m domainbed_drm.collect_results", "collect_results:main"),
}


def main(argv: Sequence[str] | None = None) -> int:
    return run_command(partial(dispatch, "python -m domainbed_drm", COMMANDS), argv)


if __name__ == "__main__":
    sys.exit(main())
