"""Do one job of `sweep evaluate`, which works out these flags. Launchers that run commands call it."""

from collections.abc import Sequence
from pathlib import Path

from domainbed_drm.cli.parsing import Parser
from domainbed_drm.core.errors import InputError, Unfinished
from domainbed_drm.core.plugins.loading import load_plugins
from domainbed_drm.core.processes import StopRequest
from domainbed_drm.core.run_folder import RunFolder
from domainbed_drm.core.spec.options import options_of
from domainbed_drm.core.spec.scoring_spec import ScoringSpec
from domainbed_drm.core.store.files import make_folder


def score(argv: Sequence[str]) -> int:
    parser = Parser("python -m domainbed_drm score", __doc__)
    parser.add_options(options_of(ScoringSpec))
    spec = ScoringSpec.from_options(vars(parser.read(argv)))
    if not (spec.models and spec.run_dir):
        raise InputError("score needs --models and --run_dir; to score a sweep, use sweep evaluate")
    load_plugins(spec.plugin)

    from domainbed_drm.training.scoring_job import Scoring

    folder = RunFolder(Path(spec.output_dir))
    if folder.path.resolve() == Path(spec.run_dir).resolve():
        raise InputError("--output_dir must not be the folder of the run that is scored")
    folder.refuse_other_run(spec.args())
    make_folder(folder.path)
    with folder.claim(wait=3):
        if folder.is_done():
            return 0
        with Scoring(spec) as scoring, StopRequest().on_signals(insist=True) as stop:
            if not scoring.work(stop):
                raise Unfinished("stopped. Run the same command again.")
    return 0
