"""python -m domainbed_drm.sweep"""

import sys
from collections.abc import Sequence
from functools import partial

from domainbed_drm.cli.parsing import dispatch, run_command

COMMANDS = {
    "launch": ("run a sweep's unfinished jobs, and print its table", "sweep.launch:launch"),
    "status": ("show where a sweep stands", "sweep.status:status"),
    "delete_incomplete": ("remove the folders of failed and interrupted jobs", "sweep.cleanup:delete_incomplete"),
    "cancel": ("cancel a sweep's Slurm jobs", "sweep.cleanup:cancel"),
}


def main(argv: Sequence[str] | None = None) -> int:
    return run_command(partial(dispatch, "python -m domainbed_drm.sweep", COMMANDS), argv)


if __name__ == "__main__":
    sys.exit(main())
