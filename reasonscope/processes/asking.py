"""Questions for the command line. A child process answers, so the dashboard loads no torch."""

import subprocess
import sys
import threading
from pathlib import Path
from tempfile import TemporaryDirectory

from reasonscope.errors import UserError
from reasonscope.processes.launch import PYTHON_M
from reasonscope.study.drafts import Draft
from reasonscope.study.previews import DryRun, Table

TABLE_SECONDS, DRY_RUN_SECONDS = 60, 300
_WAIT_SECONDS = 5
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
        done = subprocess.run(
            [*PYTHON_M, "reasonscope", *arguments],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=seconds,
        )
    except subprocess.TimeoutExpired:
        raise UserError(f"{work} was stopped after {seconds} seconds. Use fewer rows.") from None
    finally:
        _children.release()
    if done.returncode == 0:
        return done.stdout.rstrip("\n").rpartition("\n")[2]  # a library may have printed before it
    before, plain, message = f"\n{done.stderr}".partition("\nError: ")
    if not plain:
        print(done.stderr, file=sys.stderr)
        cause = before.strip().rpartition("\n")[2][:300] or "its process was killed"
        message = f"{work} failed: {cause}"
    raise UserError(message.strip())
