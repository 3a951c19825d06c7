"""Whether a process is at work in a run's folder.

A published file cannot tell, as a process that is killed writes nothing more. So the process holds
a lock, which the system frees when it dies, and which no copy of the folder has. This is not the
lock that keeps a second run out: a reader who tried that one could make a starting run fail.
"""

import fcntl
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

PARTS = "parts"  # the folder of a run's finished work
WORKING = f"{PARTS}/.working"  # held by the run while it writes
LAUNCHED = f"{PARTS}/.launched"  # held by a study from the page, even while it is still loading
PAGE = ".page"  # a folder in each study that the page made, for its log and its requests
_NOTE_BYTES = 120


class Progress(NamedTuple):
    """The rows that a stage has run, of those that it has planned so far."""

    stage: str
    done: int
    planned: int
    seconds: int = 0  # since the stage began


def is_running(folder: Path) -> bool:
    """Returns whether a live process is computing this run, or is about to."""
    return is_held(folder / WORKING) or is_held(folder / LAUNCHED)


def is_held(path: Path) -> bool:
    """Returns whether a process holds this file. Asking writes nothing, and counts as no hold."""
    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def hold(path: Path) -> BinaryIO:
    """Returns the file, emptied and held until every process that has it open has closed it.

    This waits out any reader. The caller must know that no other process holds it.
    """
    file = path.open("wb", buffering=0)
    fcntl.flock(file, fcntl.LOCK_EX)
    return file


@contextmanager
def working(folder: Path) -> Iterator[Callable[[Progress], None]]:
    """Marks a run as at work. Gives a function through which it tells readers how far it is."""
    (folder / PARTS).mkdir(exist_ok=True)
    with hold(folder / WORKING) as file:

        def tell(now: Progress) -> None:
            with suppress(OSError):  # a full disk is reported by the next part that is saved
                os.pwrite(file.fileno(), " ".join(map(str, now)).ljust(_NOTE_BYTES).encode(), 0)

        try:
            yield tell
        finally:
            fcntl.flock(file, fcntl.LOCK_UN)  # a forked helper may still have it open


def progress(folder: Path) -> Progress | None:
    """Returns how far the stage at work is, or None if none has begun."""
    with suppress(OSError, ValueError):
        if is_held(folder / WORKING):
            stage, done, planned, seconds = (folder / WORKING).read_text().split()
            return Progress(stage, int(done), int(planned), int(seconds))
    return None
