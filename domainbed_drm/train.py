"""Train one algorithm on one dataset, with some of its domains held out."""

import sys
import traceback
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from domainbed_drm.cli.parsing import Parser, path, run_command, say, whole
from domainbed_drm.cli.run_flags import add_run_flags
from domainbed_drm.errors import InputError, describe
from domainbed_drm.files import check_writable, make_folder
from domainbed_drm.locks import check_locking
from domainbed_drm.plugins import load_plugins
from domainbed_drm.processes import StopRequest
from domainbed_drm.records import read_records
from domainbed_drm.run_folder import RunFolder
from domainbed_drm.spec import RunSpec


def _parser() -> Parser:
    parser = Parser(prog="python -m domainbed_drm.train", description=__doc__)
    add, seed = parser.add_argument, whole(0, 2**32 - 1)
    add("--dataset", metavar="NAME", help="a name, folder:PATH or manifest:FILE (default: ColoredDigits)")
    add("--algorithm", metavar="NAME", help="default: ERM")
    add("--test_envs", type=int, nargs="+", metavar="I", help="the held-out domains, by index (default: 0)")
    add("--output_dir", type=path, metavar="DIR", help="the run's folder (default: train_output)")
    add("--hparams_seed", type=seed, metavar="N", help="which draw of hyperparameters; 0 (default) is the defaults")
    add("--trial_seed", type=seed, metavar="N", help="seeds the splits and the draw (default: 0)")
    add("--seed", type=seed, metavar="N", help="seeds everything else (default: 0)")
    parser.switch("single_source", "mark the run for the collector's source × target table")
    add_run_flags(parser)
    return parser


def _train(argv: Sequence[str]) -> int:
    spec = RunSpec.from_options(vars(_parser().read(argv)))
    spec = replace(spec, plugin=load_plugins(spec.plugin)).resolved()
    folder = RunFolder(Path(spec.output_dir))
    check_writable(folder.path)
    folder.refuse_other_run(spec.args())

    from domainbed_drm.training import report

    if folder.is_done():
        say(f"{folder.path} holds this run, finished.")
    elif not _run(spec, folder):
        return 1
    print(report.conclusion(spec, list(read_records(folder.results))))
    return 0


def _run(spec: RunSpec, folder: RunFolder) -> bool:
    from domainbed_drm.progress import Progress
    from domainbed_drm.training import report
    from domainbed_drm.training.run import Run

    with Run(spec, check_images=True) as run:
        make_folder(folder.path)
        check_locking(folder.path)
        with folder.claim(wait=3), StopRequest().on_signals(insist=True) as stop:
            folder.refuse_other_run(run.args)
            if folder.is_done():
                return True
            print(report.domains_table(spec, run.data.splits), flush=True)
            try:
                with Progress(spec.steps, "step", lines=False) as progress:
                    finished = run.train(stop, lambda line, steps: progress.move_to(steps, line))
            except Exception as error:
                folder.write_failure(describe(error), traceback.format_exc())
                if isinstance(error, InputError | OSError):
                    raise
                say(f"error: the run failed: {describe(error)}\nThe traceback is in {folder.err_log}")
                return False
    if not finished:
        say(f"Stopped after {run.position.steps_done:,} steps. Run the same command again to go on.")
    return finished


def main(argv: Sequence[str] | None = None) -> int:
    return run_command(_train, argv)


if __name__ == "__main__":
    sys.exit(main())
