"""A study, the live backend and the dashboard as three processes that stop as one."""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from reasonscope.errors import UserError
from reasonscope.processes.launch import PYTHON_M
from reasonscope.processes.listening import bind, url
from reasonscope.study.files import load_study

HOST = "127.0.0.1"
STUDY_NICENESS = 10  # Live then gets nine tenths of a core that both want
GRACE_SECONDS = 10


def interrupt_once() -> None:
    """Ctrl-C or a request to stop raises KeyboardInterrupt; a second cannot spoil the clean-up."""
    stops = (signal.SIGINT, signal.SIGTERM)

    def interrupt(*_: object) -> None:
        for stop in stops:
            signal.signal(stop, lambda *_: None)
        raise KeyboardInterrupt

    for stop in stops:
        signal.signal(stop, interrupt)


def run_together(source: str, out: Path, port: int, backend_port: int) -> None:
    if sys.platform == "win32":  # it has neither these signals nor niceness
        raise UserError("`reasonscope start` needs Linux or macOS. On Windows, run it in WSL 2.")
    study = load_study(source)
    with bind(HOST, port):
        bind(HOST, backend_port, "--backend-port").close()
    try:
        out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"Cannot make {out}: {error.strerror}. Give another --out.") from None
    commands = {
        "dashboard": [out, "--backend", url(HOST, backend_port), "--port", port],
        "run": [source, "--out", out],
    }
    if study.model:
        commands["serve"] = ["--run", out, "--study", source, "--port", backend_port]

    interrupt_once()
    children: dict[str, subprocess.Popen[bytes]] = {}
    try:
        for name, arguments in commands.items():
            # They stay in our session, as Linux weighs niceness only within one.
            children[name] = subprocess.Popen(
                [*PYTHON_M, "reasonscope", name, *map(str, arguments)],
                stdin=subprocess.DEVNULL,
                preexec_fn=(lambda: os.nice(STUDY_NICENESS)) if name == "run" else None,
            )
        print("Starting the study, the dashboard and the live backend. Ctrl-C stops all three.")
        # The study or the backend may fail, with its own message; the results stay on show.
        children["dashboard"].wait()
        raise UserError("The dashboard stopped; its own message is above.")
    except KeyboardInterrupt:
        pass
    finally:
        _stop(list(children.values()))


def _stop(children: list[subprocess.Popen[bytes]]) -> None:
    for child in children:
        child.terminate()
    deadline = time.monotonic() + GRACE_SECONDS
    for child in children:
        with suppress(subprocess.TimeoutExpired):
            child.wait(max(0, deadline - time.monotonic()))
    for child in children:
        child.kill()
        child.wait()
