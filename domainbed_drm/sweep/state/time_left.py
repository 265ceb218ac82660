"""Tells the user, while a launch runs, how long it will take."""

import threading
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from contextvars import copy_context

from domainbed_drm.core.console import say
from domainbed_drm.sweep.state.status import summary_of, time_left_text
from domainbed_drm.sweep.state.sweep_folder import SweepFolder

FIRST_LOOK = 5.0  # seconds after a launch
_WORTH_SAYING = 60  # seconds left


@contextmanager
def saying_time_left(sweep: SweepFolder, job_ids: Collection[str], addition: str = "") -> Iterator[None]:
    """Says the time that these jobs still need once their first steps are timed, and if it changes much."""
    has_ended = threading.Event()

    def watch() -> None:
        pause, expected_end = FIRST_LOOK, 0.0
        while not has_ended.wait(pause):
            summary = summary_of(sweep, {name: job for name, job in sweep.planned_jobs().items() if name in job_ids})
            seconds_left = summary["seconds_left"] if summary["running"] else None
            if seconds_left is not None and _is_news(seconds_left, expected_end - time.time()):
                say(time_left_text(summary) + addition)
                expected_end = time.time() + seconds_left
            pause = min(1.2 * pause, 300)  # a look at a large sweep takes seconds

    watcher = threading.Thread(target=copy_context().run, args=[watch], daemon=True)
    watcher.start()
    try:
        yield
    finally:
        has_ended.set()
        watcher.join()


def _is_news(seconds_left: float, expected: float) -> bool:
    less, more = sorted([seconds_left, expected])
    return more >= _WORTH_SAYING and more > 3 * less
