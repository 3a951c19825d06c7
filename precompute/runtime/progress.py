"""Progress, shown in a terminal or a notebook, and told to the dashboard."""

import sys
import threading
import time
from collections.abc import Callable
from typing import Self

from tqdm import tqdm

from reasonscope.store.activity import Progress

_FORMAT = "{desc:<14}{bar:30} {n_fmt}/{total_fmt} {elapsed} spent, {remaining} left"


def say(line: str) -> None:
    """Print a line above any bars."""
    tqdm.write(line)
    sys.stdout.flush()


class Bar:
    """Counts rows. `planned` grows as a plan goes on, and `saved` as its jobs end.

    Jobs end far apart, so each second the bar also asks how many `rows` the engine has finished.
    """

    def __init__(
        self,
        title: str,
        rows: Callable[[], int],
        shown: bool,
        planned: int = 0,
        tell: Callable[[Progress], None] = lambda _: None,
    ) -> None:
        self.planned, self.saved = planned, 0
        self._rows, self._rows_before = rows, rows()
        watched = sys.stderr.isatty() or "ipykernel" in sys.modules
        self._title, self._ended = title, threading.Event()
        self._shown, self._tell = shown and watched, tell
        self._thread = threading.Thread(target=self._show, daemon=True)

    @property
    def done(self) -> int:
        return max(self.saved, min(self._rows() - self._rows_before, self.planned - 1))

    def _show(self) -> None:
        began = time.monotonic()
        with tqdm(
            desc=self._title,
            bar_format=_FORMAT,
            leave=False,
            smoothing=0,
            miniters=0,
            delay=0.5,  # which keeps quick calls from flashing a bar
            disable=not self._shown,
        ) as bar:
            self._tell(Progress(self._title, 0, self.planned))
            while not self._ended.wait(1):
                bar.total, done = self.planned, self.done
                bar.update(done - bar.n)
                self._tell(Progress(self._title, done, bar.total, int(time.monotonic() - began)))

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._ended.set()
        self._thread.join()
