"""What the scheduler gave up for lack of memory, and when it tries to take that back."""

from typing import NamedTuple

import torch

_PATIENCE, _MOST_PATIENCE = 64, 4096  # steps


def out_of_memory(error: BaseException) -> bool:
    """Whether an error means that a device or the host had too little memory."""
    words = ("out of memory", "ALLOC_FAILED", "can't allocate memory")  # GPUs; cuBLAS; the CPU
    failed = isinstance(error, RuntimeError) and any(each in str(error) for each in words)
    return failed or isinstance(error, (MemoryError, torch.OutOfMemoryError))


class Limits(NamedTuple):
    rows: int
    pass_tokens: int


class Backoff:
    """Growing restarts the rows under way, so each try that fails doubles the next wait."""

    def __init__(self) -> None:
        self.before: list[Limits] = []  # each cut
        self.cells = 0  # of the cache, given up in all cuts
        self._patience, self._calm, self._grew = _PATIENCE, 0, False

    @property
    def share(self) -> int:
        """The cells that undoing one cut takes back."""
        return self.cells // len(self.before)

    def cut(self, limits: Limits) -> None:
        if self._grew:
            self._patience = min(2 * self._patience, _MOST_PATIENCE)
        self.before.append(limits)
        self._calm, self._grew = 0, False

    def due(self) -> bool:
        """Count a step, and say whether it is time to try a larger batch."""
        self._calm += 1
        return bool(self.before) and self._calm % self._patience == 0

    def undo(self) -> Limits:
        self._grew = True
        return self.before.pop()
