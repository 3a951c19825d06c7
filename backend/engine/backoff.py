"""What the scheduler gave up for lack of memory, and when it tries to take that back."""

from typing import NamedTuple

_PATIENCE, _MOST_PATIENCE = 64, 4096  # steps


class Limits(NamedTuple):
    """The most rows in a batch, and the most tokens in one forward pass."""

    rows: int
    pass_tokens: int


class Backoff:
    """A record of the cuts made for lack of memory.

    Undoing a cut restarts the rows under way, so each try that fails doubles the next wait.
    """

    def __init__(self) -> None:
        self.before: list[Limits] = []  # the limits before each cut
        self.cells = 0  # of the KV cache that all the cuts gave up
        self._patience, self._steps_since_cut, self._grew = _PATIENCE, 0, False

    @property
    def share(self) -> int:
        """How many cells of the KV cache come back when one cut is undone."""
        return self.cells // len(self.before)

    def cut(self, limits: Limits) -> None:
        """Note a cut, given the limits that held before it."""
        if self._grew:
            self._patience = min(2 * self._patience, _MOST_PATIENCE)
        self.before.append(limits)
        self._steps_since_cut, self._grew = 0, False

    def due(self) -> bool:
        """Count a step, and say whether it is time to try a larger batch."""
        self._steps_since_cut += 1
        return bool(self.before) and self._steps_since_cut % self._patience == 0

    def undo(self) -> Limits:
        """Forget the last cut, and return the limits that held before it."""
        self._grew = True
        return self.before.pop()
