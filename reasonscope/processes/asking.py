"""Questions for the command line. A child process answers, so the dashboard loads no torch."""

import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from subprocess import DEVNULL, PIPE, Popen, TimeoutExpired
from tempfile import TemporaryDirectory

import psutil

from reasonscope.errors import UserError
from reasonscope.processes.launch import PYTHON_M
from reasonscope.study.drafts import Draft
from reasonscope.study.previews import DryRun, Table

TABLE_SECONDS, DRY_RUN_SECONDS = 60, 300
MEMORY_GB = 4.0  # for each child
_WAIT_SECONDS, _LOOK_SECONDS = 5, 0.1
_children = threading.BoundedSemaphore(2)


def describe_table(path: Path, sheet: str | None = None) -> Table:
    """Returns a table's columns."""
    arguments = ["columns", str(path.absolute()), *([f"--sheet={sheet}"] if sheet else [])]
    return Table.model_validate_json(_ask(arguments, f"Reading {path.name}", TABLE_SECONDS))


def dry_run(draft: Draft) -> DryRun:
    """Returns what `run --dry-run` finds for a study, or raises its error."""
    with TemporaryDirectory() as folder:
        arguments = ["run", str(draft.write(Path(folder), "study")), "--dry-run", "--json"]
        return DryRun.model_validate_json(_ask(arguments, "The check", DRY_RUN_SECONDS))


def _ask(arguments: list[str], work: str, seconds: int) -> str:
    if not _children.acquire(timeout=_WAIT_SECONDS):
        raise UserError("The dashboard is busy checking other studies. Try again in a minute.")
    try:
        code, answer, printed = _within_limits(arguments, work, seconds)
    finally:
        _children.release()
    if code == 0:
        return answer.rstrip("\n").rpartition("\n")[2]  # a library may have printed before it
    before, plain, message = f"\n{printed}".partition("\nError: ")
    if not plain:
        print(printed, file=sys.stderr)
        cause = before.strip().rpartition("\n")[2][:300] or "its process was killed"
        message = f"{work} failed: {cause}"
    raise UserError(message.strip())


def _within_limits(arguments: list[str], work: str, seconds: int) -> tuple[int, str, str]:
    """Returns a command's exit code and output. A small file can unpack to fill any memory."""
    argv, deadline = [*PYTHON_M, "reasonscope", *arguments], time.monotonic() + seconds
    with Popen(argv, stdin=DEVNULL, stdout=PIPE, stderr=PIPE, text=True, errors="replace") as child:
        while True:
            with suppress(TimeoutExpired):
                answer, printed = child.communicate(timeout=_LOOK_SECONDS)
                return child.returncode, answer, printed
            late = time.monotonic() > deadline
            if late or _bytes_held(child.pid) > MEMORY_GB * 1e9:
                child.kill()
                limit = f"{seconds} seconds" if late else f"{MEMORY_GB:g} GB of memory"
                raise UserError(f"{work} was stopped at {limit}. Use fewer or shorter rows.")


def _bytes_held(pid: int) -> int:
    try:
        return psutil.Process(pid).memory_info().rss
    except psutil.Error:  # it has just ended
        return 0
