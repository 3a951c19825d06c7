"""The studies that the page makes. Each is a study file that `reasonscope run` computes."""

import io
import json
import os
import subprocess
import threading
import zipfile
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal

from filelock import FileLock

from reasonscope.errors import UserError
from reasonscope.processes import launch, uploads
from reasonscope.processes.policy import HOME, MAX_STUDIES, Policy, studies
from reasonscope.processes.watching import ERROR, LOG, STOP
from reasonscope.store import Results, State, activity
from reasonscope.store.activity import PAGE
from reasonscope.study.drafts import INPUTS, Draft

_FORM = f"{PAGE}/form.json"
_LOG_BYTES = 20_000


@dataclass(frozen=True)
class Status:
    """Where a study stands."""

    state: State | Literal["stopping"]
    error: str | None = None
    stoppable: bool = False  # a study that was resumed from a terminal is stopped there


def start(draft: Draft, name: str, taken: Collection[str], form: Mapping[str, Any]) -> Path:
    """Writes a study into a new folder, starts it, and returns the folder.

    The name gets a number if it is in use, or among those `taken`. `form` is kept with it.
    """
    stem = uploads.plain_name(name)
    with _alone():
        _check_limits(sum(path.stat().st_size for path in draft.inputs))
        if len(studies()) >= MAX_STUDIES:
            raise UserError(f"This dashboard keeps at most {MAX_STUDIES} studies. Delete one.")
        names = (f"{stem}-{n}" if n > 1 else stem for n in count(1))
        name = next(n for n in names if n not in taken and not os.path.lexists(HOME / n))
        with TemporaryDirectory(prefix=".draft-", dir=HOME) as scratch:
            draft.write(whole := Path(scratch, name), name)
            (whole / PAGE).mkdir()
            (whole / _FORM).write_text(json.dumps(form))
            folder = whole.rename(HOME.absolute() / name)
        _launch(folder)
    return folder


def resume(folder: Path) -> None:
    """Starts a study again, which goes on from its finished work."""
    with _alone():
        if not activity.is_running(folder):  # a second click, or a second visitor, does nothing
            _check_limits()
            _launch(folder)


def stop(folder: Path) -> None:
    """Asks a study to stop, which takes it a few seconds."""
    with _alone():
        if activity.is_held(folder / activity.LAUNCHED):
            (folder / STOP).touch()


def delete(folder: Path) -> None:
    """Deletes a study that is not running, with its inputs and results."""
    with _alone(), TemporaryDirectory(prefix=".draft-", dir=HOME) as scratch:
        if activity.is_running(folder):
            raise UserError(f"{folder.name} is running. Stop it first.")
        folder.rename(Path(scratch, folder.name))  # so that no reader meets half of it


def status(folder: Path, results: Results | None) -> Status:
    """Returns where a study stands, given its newest results if it has any."""
    launched = activity.is_held(folder / activity.LAUNCHED)
    if launched and (folder / STOP).exists():
        return Status("stopping")
    if launched or activity.is_running(folder):
        return Status("running", stoppable=launched)
    state = results.state() if results else None
    if state == "finished":
        return Status(state)
    if (folder / ERROR).exists():
        return Status("failed", _read(folder / ERROR))
    # The results may be those of an earlier stop, if the resumed study was killed before a publish.
    return Status("stopped" if (folder / STOP).exists() else "interrupted")


def log(folder: Path) -> str:
    """Returns the end of what the study printed since it was last started."""
    return _read(folder / LOG)


def reopen(folder: Path) -> dict[str, Any]:
    """Returns the selections from which a study was made, and holds its uploads again."""
    for path in folder.glob(f"{INPUTS}/*"):
        with suppress(OSError, UserError):  # the form then names the file as missing
            uploads.hold(path.name, path.read_bytes(), [path.suffix])
    with suppress(OSError, ValueError):
        return dict(json.loads((folder / _FORM).read_bytes()))
    return {}


def study_file(folder: Path) -> Path:
    """Returns a study's file, which keeps its name if the folder is renamed."""
    own = folder / f"{folder.name}.toml"
    return own if own.exists() else min(folder.glob("*.toml"), default=own)


def bundle(folder: Path) -> bytes:
    """Returns a ZIP archive of a study's file and its inputs, which runs on any machine."""
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED) as archive:
        for path in filter(Path.is_file, [study_file(folder), *folder.glob(f"{INPUTS}/*")]):
            archive.write(path, path.relative_to(folder.parent))
    return content.getvalue()


def bundle_draft(draft: Draft, name: str) -> bytes:
    """Returns the same archive for a study that has not been started."""
    with TemporaryDirectory() as scratch:
        draft.write(folder := Path(scratch, name), name)
        return bundle(folder)


@contextmanager
def _alone() -> Iterator[None]:
    """Visitors take turns, even those of two dashboards, so that none slips past a limit."""
    try:
        HOME.mkdir(exist_ok=True)
        with FileLock(HOME / ".lock"):
            yield
    except OSError as error:
        raise UserError(f"Cannot write to the folder of runs: {error.strerror}.") from None


def _check_limits(more: int = 0) -> None:
    policy = Policy.given()
    running = [name for name, folder in studies().items() if activity.is_running(folder)]
    if len(running) >= policy.at_once:
        most = "one study" if policy.at_once == 1 else f"{policy.at_once} studies"
        raise UserError(
            f"This dashboard runs {most} at a time, and is busy with {', '.join(running)}. "
            "Wait for it, or stop it."
        )
    if full := policy.out_of_room(more):
        raise UserError(full)


def _launch(folder: Path) -> None:
    for name in (STOP, ERROR):
        (folder / name).unlink(missing_ok=True)
    (folder / activity.PARTS).mkdir(exist_ok=True)
    out = HOME / folder.name
    command = ["run", str(out / study_file(folder).name), "--out", str(out), "--watched"]
    # The child inherits the lock, so it counts as running from its first instant to its last.
    with activity.hold(folder / activity.LAUNCHED) as held, (folder / LOG).open("wb") as printed:
        child = subprocess.Popen(
            [*launch.PYTHON_M, "reasonscope", *command],
            stdin=subprocess.DEVNULL,
            stdout=printed,
            stderr=subprocess.STDOUT,
            pass_fds=[held.fileno()],
            process_group=0,  # so that Ctrl-C in the dashboard's terminal does not reach it
        )
    threading.Thread(target=child.wait, daemon=True).start()


def _read(path: Path) -> str:
    with suppress(OSError), path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - _LOG_BYTES))
        return file.read().decode(errors="replace").strip()
    return ""
