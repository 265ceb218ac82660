"""python -m domainbed_drm check"""

from collections.abc import Sequence

from domainbed_drm.cli.parsing import Parser, dispatch, json_object
from domainbed_drm.cli.run_flags import add_plugin_flag
from domainbed_drm.plugins import load_plugins
from domainbed_drm.registry import ALGORITHMS


def check(argv: Sequence[str]) -> int:
    commands = {
        "dataset": ("count a dataset's images, and find those that can't be read", "cli.check_dataset:check_dataset"),
        "algorithm": ("find out in seconds whether a method is fit for a sweep", "cli.check:check_algorithms"),
    }
    return dispatch("python -m domainbed_drm check", commands, argv)


def check_algorithms(argv: Sequence[str]) -> int:
    parser = Parser("python -m domainbed_drm check algorithm", "Find out whether a method is fit for a sweep.")
    parser.add_argument("names", nargs="+", metavar="NAME")
    parser.add_argument("--hparams", type=json_object, metavar="JSON", help="hyperparameters to check it with")
    add_plugin_flag(parser)
    options = parser.read(argv)
    load_plugins(options.plugin or ())
    classes = {name: ALGORITHMS[name] for name in options.names}

    from domainbed_drm.testing import run_checks

    status = 0
    for name, cls in classes.items():
        print(name)
        for title, problem in run_checks(cls, options.hparams):
            print(f"  FAILED  {title}: {problem}" if problem else f"  ok      {title}", flush=True)
            status |= bool(problem)
    return status
