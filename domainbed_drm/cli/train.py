"""Train one algorithm on one dataset, with some of its domains held out."""

from collections.abc import Sequence
from functools import partial

from domainbed_drm.cli.parsing import Parser, run_command
from domainbed_drm.core.spec.run_spec import RUN_OPTIONS, RunSpec


def _train(argv: Sequence[str]) -> int:
    parser = Parser("python -m domainbed_drm.train", __doc__)
    parser.add_options(RUN_OPTIONS)
    spec = RunSpec.from_options(vars(parser.read(argv)))

    from domainbed_drm.training.foreground import train_here

    train_here(spec, partial(print, flush=True))
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    return run_command(_train, argv)
