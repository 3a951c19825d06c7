"""The bar for a stage, whose total grows as its plan goes on."""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from rich import progress
from rich.console import Console, RenderableType

_SHOWN: list["Bar"] = []
_SHOWING = threading.Lock()


@contextmanager
def set_aside() -> Iterator[None]:
    """Meanwhile the stage's bar leaves the terminal to others, such as those of a download."""
    with _SHOWING:
        for bar in _SHOWN:
            bar.live.stop()
    try:
        yield
    finally:
        with _SHOWING:
            for bar in _SHOWN:
                bar.live.start(refresh=True)


class Bar(progress.Progress):
    """Jobs end far apart, so between them it follows the rows that the engine has finished."""

    def __init__(self, title: str, rows: Callable[[], int], console: Console) -> None:
        self.planned = self.saved = 0
        self._rows, self._rows_before = rows, rows()
        super().__init__(
            progress.SpinnerColumn(),
            progress.TextColumn("{task.description}"),
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TimeElapsedColumn(),
            progress.TextColumn("spent,"),
            progress.TimeRemainingColumn(),
            progress.TextColumn("left"),
            console=console,
            transient=True,
            refresh_per_second=1,
            speed_estimate_period=3600,
            disable=not console.is_terminal,
        )
        self.advance(self.add_task(title, total=None), 0)  # a first sample for the rate

    def start(self) -> None:
        with _SHOWING:
            super().start()
            if not self.disable:
                _SHOWN.append(self)

    def stop(self) -> None:
        with _SHOWING:
            _SHOWN[:] = [bar for bar in _SHOWN if bar is not self]
            super().stop()

    def get_renderables(self) -> Iterable[RenderableType]:
        for task in self.tasks:
            running = min(self._rows() - self._rows_before, self.planned - 1)
            # Given to `update`, a new total would make it forget the rate.
            task.total, task.finished_time = self.planned, None
            self.update(task.id, completed=max(self.saved, running))
        return super().get_renderables()
