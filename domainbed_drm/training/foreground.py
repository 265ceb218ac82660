"""One run in this process, for someone who watches it."""

import sys
import traceback
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from domainbed_drm.core.console import progress_bar, say
from domainbed_drm.core.errors import InputError, Unfinished, describe, kind_of, log
from domainbed_drm.core.plugins.loading import load_plugins
from domainbed_drm.core.plugins.other_code import changed_code, make_way, refuse_other_code
from domainbed_drm.core.processes import StopRequest
from domainbed_drm.core.run_folder import RunFolder
from domainbed_drm.core.spec.run_spec import RunSpec
from domainbed_drm.core.store.files import check_writable, make_folder
from domainbed_drm.core.store.locks import check_locking
from domainbed_drm.core.store.records import read_records
from domainbed_drm.runtime.randomness import side_stream
from domainbed_drm.training.batches.run_data import refuse_other_copy
from domainbed_drm.training.run import Run
from domainbed_drm.training.run_log import conclusion, domains_table


def train_here(spec: RunSpec, show: Callable[[str], None], show_record: Callable[[str], None] = say) -> None:
    """`show` gets the table of domains and the conclusion. Raises Unfinished if the run fails or is stopped."""
    spec = replace(spec, plugin=load_plugins(spec.plugin)).resolved()
    folder = RunFolder(Path(spec.output_dir))
    check_writable(folder.path)
    folder.refuse_other_run(spec.args())
    refuse_other_copy(spec, folder.data_of_work(), folder.path)
    if changes := changed_code(folder, spec):
        if not spec.other_code:
            refuse_other_code({folder: changes}, folder.path)
        with side_stream(0), Run(spec):  # nothing is given up for code that can't even be built
            make_way(folder, spec, spec.other_code, in_sweep=False)
    steps = spec.record_steps
    if folder.is_done() and not spec.selection.patience and not folder.has_all_records(steps):
        log.warning("records are missing from %s, so it runs again", folder.path)
        folder.reopen(steps)
    if folder.is_done():
        say(f"{folder.path} holds this run, finished.")
    else:
        try:
            with side_stream(0), Run(spec, check_images=True) as run:  # the caller's random streams stay as they are
                _train(run, show, show_record)
        except SystemExit as error:
            raise Unfinished(f"the run failed, since a plugin called sys.exit({error.code!r})") from error
    if folder.is_done():
        show(conclusion(spec, list(read_records(folder.results))))
    else:
        show("Paused. Without --pause_at, the same command goes on.")


def _train(run: Run, show: Callable[[str], None], show_record: Callable[[str], None]) -> None:
    folder = run.folder
    make_folder(folder.path)
    check_locking(folder.path)
    with folder.claim(wait=3), StopRequest().on_signals(insist=True) as stop:
        folder.refuse_other_run(run.args)
        if folder.is_done():
            return
        show(domains_table(run.spec, run.data.splits))
        progress = progress_bar(run.spec.steps, "step", visible=sys.stderr.isatty() and not run.spec.fits_once)

        def on_record(line: str, steps_done: int) -> None:
            progress.update(steps_done - progress.n)
            show_record(line)

        try:
            with progress:
                finished = run.train(stop, on_record)
        except (Exception, SystemExit) as error:
            folder.write_failure(describe(error), traceback.format_exc(), kind_of(error))
            if isinstance(error, InputError | OSError):
                raise
            raise Unfinished(f"the run failed: {describe(error)}\nThe traceback is in {folder.err_log}") from error
    if not (finished or run.is_paused):
        raise Unfinished(f"stopped after {run.learner.steps_done:,} steps. Run the same command again to go on.")
