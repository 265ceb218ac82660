"""A progress bar with the time left, which turns into occasional lines where standard error is a log."""

import sys
import time
from typing import Self

from tqdm import tqdm

_SECONDS_BETWEEN_LINES = 10


class Progress:
    def __init__(self, total: int, unit: str, title: str = "", *, lines: bool = True, visible: bool = True):
        self.total, self.unit, self.title, self.done = total, unit, title, 0
        self._bar = tqdm(
            total=total,
            unit=unit,
            desc=title,
            disable=None if visible else True,
            leave=False,
            smoothing=0,
            unit_scale=unit == "B",
        )
        self._lines = lines and visible and self._bar.disable
        self._start = self._last_line = time.monotonic()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.close()

    def advance(self, amount: int = 1) -> None:
        self.done += amount
        self._bar.update(amount)
        now = time.monotonic()
        if self._lines and now - self._last_line >= _SECONDS_BETWEEN_LINES:
            self._last_line = now
            meter = tqdm.format_meter(
                self.done,
                self.total,
                now - self._start,
                ncols=0,
                prefix=self.title,
                unit=self.unit,
                unit_scale=self.unit == "B",
            )
            print(meter, file=sys.stderr, flush=True)

    def move_to(self, done: int, message: str) -> None:
        self.advance(done - self.done)
        tqdm.write(message, file=sys.stderr)
