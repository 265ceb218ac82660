"""python -m domainbed_drm"""

from collections.abc import Sequence
from functools import partial

from domainbed_drm.cli.parsing import dispatch, run_command

COMMANDS = {
    "list": ("show what is registered, or one entry's hyperparameters", "cli.listing:list_entries"),
    "download": ("get datasets", "cli.download:download"),
    "check": (
        "check this machine, a dataset, an algorithm, a hook or an adapter before a sweep",
        "cli.check.command:check",
    ),
    "advise": ("find out which method to use on a dataset", "cli.advise:advise"),
    "fit": ("train on all domains, and write one model file", "cli.fit:fit_command"),
    "predict": ("classify images or a table's rows with a trained model", "cli.predict:predict"),
    "study": ("run the paper's counterexample or its bound, or map where the mixture works", "cli.study.command:study"),
    "train": ("the same as python -m domainbed_drm.train", "cli.train:main"),
    "score": ("do one job of sweep evaluate", "cli.score:score"),
    "sweep": ("the same as python -m domainbed_drm.sweep", "cli.sweep:main"),
    "collect_results": ("the same as python -m domainbed_drm.collect_results", "cli.collect:main"),
}


def main(argv: Sequence[str] | None = None) -> int:
    return run_command(partial(dispatch, "python -m domainbed_drm", COMMANDS), argv)
