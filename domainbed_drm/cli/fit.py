"""Train on all of a dataset's domains, and write one model file for predict and load_model."""

import shlex
from collections.abc import Sequence

from domainbed_drm.cli.parsing import Parser
from domainbed_drm.sweep.finished.fit import FIT_OPTIONS, fit


def fit_command(argv: Sequence[str]) -> int:
    parser = Parser("python -m domainbed_drm fit", __doc__)
    parser.add_options(FIT_OPTIONS)
    output = fit(vars(parser.read(argv)))
    command = f"python -m domainbed_drm predict --probabilities --model {shlex.quote(str(output))} INPUTS"
    print(f"Wrote {output}. To use it: {command}")
    return 0
