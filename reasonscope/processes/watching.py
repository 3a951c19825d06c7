"""Inside the process of a study from the page: obey its Stop button and its limit on disk.

The dashboard only writes a file to ask for a stop. So it needs no process id, which could be stale
after a restart, and the limit holds while no dashboard is running.
"""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from reasonscope.errors import UserError
from reasonscope.processes.policy import Policy
from reasonscope.processes.start import STUDY_NICENESS
from reasonscope.store.activity import PAGE

STOP, ERROR, LOG = f"{PAGE}/stop", f"{PAGE}/error.txt", f"{PAGE}/log.txt"
GRACE_SECONDS = 30
_LOOK_SECONDS = 0.25
_MEASURING_SHARE = 0.02  # of the time, at most, goes to adding up the sizes of files


@contextmanager
def watched(folder: Path) -> Iterator[None]:
    """Runs a study for the page. An error that ends it is left where the page can read it."""
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # the dashboard's terminal may close
    os.nice(STUDY_NICENESS)
    threading.Thread(target=_watch, args=[folder], daemon=True).start()
    try:
        yield
    except UserError as error:
        _leave(folder, str(error))
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {error}".splitlines()[0][:300]
        _leave(folder, f"It met an error that Reasonscope did not expect ({cause}). See its log.")
        raise


def _watch(folder: Path) -> None:
    policy, measure_at = Policy.given(), 0.0
    while not (folder / STOP).exists():
        if (start := time.monotonic()) > measure_at:
            if full := policy.out_of_room():
                _leave(folder, full)
                break
            measure_at = start + (time.monotonic() - start) / _MEASURING_SHARE
        time.sleep(_LOOK_SECONDS)
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(GRACE_SECONDS)
    os._exit(130)  # Every finished part is on the disk already.


def _leave(folder: Path, error: str) -> None:
    """Keeps only the first error, and none that comes of being stopped in the middle of a call."""
    if not (folder / STOP).exists():
        with suppress(OSError), (folder / ERROR).open("x", encoding="utf-8") as file:
            file.write(error)
