"""Run one of DomainBed's own scripts, with DRM's family and any --plugin added to its registries."""

import runpy
import sys
from collections.abc import Sequence
from contextlib import redirect_stderr

from domainbed_drm.cli.parsing import Parser, run_command
from domainbed_drm.compat import install
from domainbed_drm.core.errors import unknown

SCRIPTS = ("train", "sweep", "collect_results")

# If the garbage collector takes a script's data loaders, it waits 5 s for each of their dozens of workers.
_kept_until_exit: list[dict[str, object]] = []


def _run_script(argv: Sequence[str]) -> int:
    parser = Parser("python -m domainbed_drm.compat", __doc__)
    parser.add_argument("script", metavar="|".join(SCRIPTS))
    parser.add_argument("--plugin", action="append", default=[], metavar="FILE_OR_MODULE")
    parser.add_argument_group("any other argument goes to the script")
    asks_script_for_help = bool(argv) and argv[0] in SCRIPTS and any(word in ("-h", "--help") for word in argv)
    ours, theirs = parser.parse_known_args([argv[0]] if asks_script_for_help else argv)
    if ours.script not in SCRIPTS:
        raise unknown("script", ours.script, SCRIPTS)
    install(ours.plugin)
    sys.argv = [ours.script, *(["--help"] if asks_script_for_help else theirs)]
    with redirect_stderr(sys.stderr):  # the script sends it to standard output, where our errors don't belong
        try:
            variables = runpy.run_module(f"domainbed.scripts.{ours.script}", run_name="__main__", alter_sys=True)
        except SystemExit as ending:  # its help, a flag that it doesn't know, or a declined launch
            if not isinstance(ending.code, int):
                raise  # the scripts end with a number, so this is a plugin's
            return ending.code
    _kept_until_exit.append(variables)
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    return run_command(_run_script, argv)


if __name__ == "__main__":
    sys.exit(main())
