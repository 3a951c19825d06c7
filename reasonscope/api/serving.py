"""Starting the live backend."""

from pathlib import Path
from typing import Any

from reasonscope import store
from reasonscope.api.studies import run_folder
from reasonscope.backend import server
from reasonscope.disk import weights
from reasonscope.study.files import load_study


def serve(
    run: str | Path | None = None,
    model: str | None = None,
    host: str = "127.0.0.1",
    port: int = 8000,
    device: str = "auto",
    dtype: str = "auto",
    memory_gb: float | None = None,
    study: str | None = None,
) -> None:
    """Answer OpenAI's API until interrupted, with a run's model and vectors or with a bare model.

    With a `study`, its own model and device are used, even before its run has any results.
    """
    folder = Path(run) if run else None
    if study:
        return server.serve_study(load_study(study), run_folder(study, folder), host, port, _extend)
    if folder and store.stamp(folder):
        with store.Results(folder) as results:
            weights.check_run(results, lambda line: print(line, flush=True))
    server.serve(folder, model, host, port, device, dtype, memory_gb, extend=_extend)


def _extend(app: Any, service: Any) -> None:
    # This is imported only now, so that a busy port or a wrong run is reported at once.
    from reasonscope.api.routes import add_routes

    add_routes(app, service)
