"""Python's garbage collector holds the GIL, and a full collection walks all of torch's objects."""

import contextlib
import gc
import threading
from collections.abc import Iterator

_YOUNG_OBJECTS = 50_000  # so many that what a step makes is gone before it is first examined

_lock = threading.Lock()
_thresholds: list[tuple[int, int, int]] = []  # as each of the callers now inside found them


@contextlib.contextmanager
def rare_collections() -> Iterator[None]:
    """Meanwhile collections are rare. The last thread to leave puts the process's setting back."""
    with _lock:
        _thresholds.append(gc.get_threshold())
        gc.set_threshold(_YOUNG_OBJECTS)
    try:
        yield
    finally:
        with _lock:
            gc.set_threshold(*_thresholds.pop())


@contextlib.contextmanager
def short_collections() -> Iterator[None]:
    """For a long job: collections are rare, and pass over the objects that exist already."""
    with rare_collections(), contextlib.ExitStack() as stack:
        if not gc.get_freeze_count():  # Otherwise the end would also thaw what the caller froze.
            stack.callback(gc.unfreeze)
            gc.freeze()
        yield
