"""How the command line starts the dashboard, and how the dashboard reads what it was given."""

import os
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from reasonscope.errors import UserError
from reasonscope.processes import listening
from reasonscope.processes.policy import HOME, Policy, studies

DEFAULT_BACKEND = "http://127.0.0.1:8000"
PYTHON_M = (sys.executable, "-P", "-m")  # without -P, a user's own files could shadow libraries

_PACKAGE = Path(__file__).parents[1]
EXAMPLE = _PACKAGE / "example"
_INSTALLED_APP = _PACKAGE / "dashboard" / "app.py"
APP = _INSTALLED_APP if _INSTALLED_APP.exists() else _PACKAGE.parent / "app.py"
_USUAL = Policy()


def dashboard_command(
    folders: Sequence[Path], backend: str | None, host: str, port: int, policy: Policy = _USUAL
) -> tuple[list[str], dict[str, str]]:
    """The arguments and environment of a dashboard process."""
    argv = [*PYTHON_M, "reasonscope.ui.warm_start", "run", str(APP)]
    argv += [f"--server.address={host}", f"--server.port={port}"]
    argv += ["--browser.gatherUsageStats=false"]
    argv += ["--logger.hideWelcomeMessage=true"]  # and Streamlit's offers, in console and page
    if listening.token():  # it guards the pages, so they may be reached under any host name
        argv += ["--server.allowedHosts=*"]
    return argv, {
        **os.environ,
        "REASONSCOPE_RUNS": os.pathsep.join(str(folder.resolve()) for folder in folders),
        "REASONSCOPE_BACKEND": backend or "",
        **replace(policy, on=policy.allows(host)).environment(),
    }


def run_folders() -> list[Path]:
    """The runs to offer, whether or not they have published yet: those given, or `./runs/*`.

    The studies that the page made follow those given, where it may make any.
    """
    if given := os.environ.get("REASONSCOPE_RUNS"):
        own = [folder.resolve() for folder in studies().values()] if Policy.given().on else []
        return list(dict.fromkeys([*map(Path, given.split(os.pathsep)), *own]))
    folders = [folder.absolute() for folder in HOME.glob("[!.]*") if folder.is_dir()]
    return sorted(folders, key=os.path.getmtime, reverse=True)


def backend_url() -> str:
    return os.environ.get("REASONSCOPE_BACKEND") or DEFAULT_BACKEND


def become_dashboard(
    folders: Sequence[Path], backend: str | None, host: str, port: int, policy: Policy
) -> None:
    """Check the arguments, then replace this process with Streamlit's server."""
    for folder in folders:
        if not folder.exists() or folder.suffix == ".toml":
            raise UserError(f"There is no run at {folder}. Give a folder that `run --out` wrote.")
        if not (folder / "results.duckdb").exists() and any(folder.glob("*/results.duckdb")):
            raise UserError(f"{folder} is a folder of runs. For all of them, give {folder}/*")
    if backend and not backend.startswith(("http://", "https://")):
        raise UserError(f"--backend {backend} is no URL. Write it like http://127.0.0.1:8000.")
    listening.bind(host, port).close()
    argv, environment = dashboard_command(folders, backend, host, port, policy)
    print(f"Dashboard: {listening.url(host, port)}", flush=True)
    os.execve(argv[0], argv, environment)
