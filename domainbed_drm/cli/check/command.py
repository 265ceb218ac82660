"""python -m domainbed_drm check"""

from collections.abc import Iterable, Sequence
from functools import partial
from pkgutil import resolve_name

from domainbed_drm.cli.parsing import Parser, dispatch
from domainbed_drm.core.plugins.loading import load_plugins
from domainbed_drm.core.registry import ADAPTERS, ALGORITHMS, HOOKS, Registry
from domainbed_drm.core.spec.options import JSON


def check(argv: Sequence[str]) -> int:
    commands = {
        "dataset": (
            "count a dataset's samples, and find unreadable images and leaks",
            "cli.check.dataset:check_dataset",
        ),
        "machine": ("find out whether a sweep will work here, on each GPU", "cli.check.machine:check_machine"),
        "algorithm": ("find out in seconds whether a method is fit for a sweep", "cli.check.command:check_algorithms"),
        "hook": ("the same for a hook", "cli.check.command:check_hooks"),
        "adapter": ("the same for an adapter", "cli.check.command:check_adapters"),
    }
    return dispatch("python -m domainbed_drm check", commands, argv)


def _check(registry: Registry, checks: str, argv: Sequence[str]) -> int:
    parser = Parser(f"python -m domainbed_drm check {registry.kind}", "Find out whether a method is fit for a sweep.")
    parser.add_argument("names", nargs="+", metavar="NAME", help="built in, or from a --plugin")
    parser.add_argument("--hparams", type=JSON, help="hyperparameters to check it with")
    if registry is not ALGORITHMS:
        parser.add_argument("--algorithm", default="ERM", metavar="NAME", help="to check it on (default: ERM)")
    parser.add_run_options("plugin")
    options = parser.read(argv)
    load_plugins(options.plugin or ())
    classes = {name: registry[name] for name in options.names}
    host = [] if registry is ALGORITHMS else [ALGORITHMS[options.algorithm]]
    status = 0
    for name, cls in classes.items():
        status |= print_verdicts(name, resolve_name(f"domainbed_drm.{checks}")(cls, options.hparams, *host))
    return status


def print_verdicts(heading: str, verdicts: Iterable[tuple[str, str]]) -> bool:
    """Returns whether any check failed."""
    print(heading)
    failed = False
    for title, problem in verdicts:
        print(f"  FAILED  {title}: {problem}" if problem else f"  ok      {title}", flush=True)
        failed |= bool(problem)
    return failed


check_algorithms = partial(_check, ALGORITHMS, "testing.algorithm:run_checks")
check_hooks = partial(_check, HOOKS, "testing.hook:run_hook_checks")
check_adapters = partial(_check, ADAPTERS, "testing.adapter:run_adapter_checks")
