"""One run in this process, for someone who watches it."""

import sys
import traceback
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from domainbed_drm.core.console import progress_bar, say
from domainbed_drm.core.errors import InputError, Unfinished, describe, kind_of, log
from domainbed_drm.core.files import check_writable, make_folder
from domainbed_drm.core.locks import check_locking
from domainbed_drm.core.plugins import load_plugins, plugin_digests
from domainbed_drm.core.processes import StopRequest
from domainbed_drm.core.records import read_records, recorded_steps
from domainbed_drm.core.run_folder import RunFolder
from domainbed_drm.core.spec import RunSpec
from domainbed_drm.runtime.randomness import side_stream
from domainbed_drm.training.data import refuse_other_copy
from domainbed_drm.training.run import Run
from domainbed_drm.training.run_log import conclusion, domains_table


def train_here(spec: RunSpec, show: Callable[[str], None]) -> None:
    """`show` gets the table of domains and the conclusion. Raises Unfinished if the run fails or is stopped."""
    spec = replace(spec, plugin=load_plugins(spec.plugin)).resolved()
    folder = RunFolder(Path(spec.output_dir))
    check_writable(folder.path)
    folder.refuse_other_run(spec.args())
    refuse_other_copy(spec, folder.data_of_work(), folder.path)
    steps = recorded_steps(spec.steps, spec.checkpoint_freq)
    if folder.is_done() and not folder.has_all_records(steps):
        log.warning("records are missing from %s, so it runs again", folder.path)
        folder.reopen(steps)
    if folder.is_done():
        say(f"{folder.path} holds this run, finished.")
        if (header := folder.header()) and sorted(header["plugins"].values()) != sorted(plugin_digests(spec).values()):
            log.warning(
                "it was made with a different version of a plugin or class. To redo it, use another --output_dir"
            )
    else:
        try:
            with side_stream(0), Run(spec, check_images=True) as run:  # the caller's random streams stay as they are
                _train(run, show)
        except SystemExit as error:
            raise Unfinished(f"the run failed, since a plugin called sys.exit({error.code!r})") from error
    if folder.is_done():
        show(conclusion(spec, list(read_records(folder.results))))
    else:
        show("Paused. Without --pause_at, the same command goes on.")


def _train(run: Run, show: Callable[[str], None]) -> None:
    folder = run.folder
    make_folder(folder.path)
    check_locking(folder.path)
    with folder.claim(wait=3), StopRequest().on_signals(insist=True) as stop:
        folder.refuse_other_run(run.args)
        if folder.is_done():
            return
        show(domains_table(run.spec, run.data.splits))
        progress = progress_bar(run.spec.steps, "step", visible=sys.stderr.isatty())

        def on_record(line: str, steps_done: int) -> None:
            progress.update(steps_done - progress.n)
            say(line)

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
