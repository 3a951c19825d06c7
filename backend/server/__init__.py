"""The live backend: an OpenAI-compatible server that steers."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from reasonscope import store
from reasonscope.backend.server.gateway import open_gateway
from reasonscope.errors import UserError
from reasonscope.study import Study

# Further rows wait. A larger KV cache would leave no room for a study on the same GPU.
BATCH_ROWS = 256

Extension = Callable[[Any, Any], None]  # adds routes, given the FastAPI app and its `Service`


def serve(
    run: Path | None,
    model: str | None,
    host: str = "127.0.0.1",
    port: int = 8000,
    device: str = "auto",
    dtype: str = "auto",
    memory_gb: float | None = None,
    study: Study | None = None,
    extend: Extension | None = None,
) -> None:
    """Serve a model and the vectors of `run` until interrupted.

    The model is the run's, unless `model` names it; the run then need not have published anything
    yet. With a `study`, its model is served even while the run holds an earlier study's results.
    """
    with open_gateway(host, port) as gateway:
        model, revision = (study.model, study.revision) if study else _model_to_serve(run, model)
        assert model
        # These are imported only now, so that a busy port or a wrong run is reported at once.
        from reasonscope.backend.engine import load_engine
        from reasonscope.backend.model import read_card
        from reasonscope.backend.model.devices import memory_cap
        from reasonscope.backend.server.app import make_app
        from reasonscope.garbage import short_collections

        card, say = read_card(model, revision), partial(print, flush=True)
        random_weights = bool(study and study.random_weights)
        engine = load_engine(card, device, dtype, random_weights, memory_gb, BATCH_ROWS, say=say)
        with memory_cap(engine.device, memory_gb), short_collections():
            gateway.app = make_app(engine, run, extend)
            say(f"Serving {model} on {engine.device.type} at {gateway.url}")
            try:
                gateway.wait()
            finally:
                engine.cancel_all()  # so that open requests are told why they end


def serve_study(
    study: Study, run: Path, host: str, port: int, extend: Extension | None = None
) -> None:
    """Serve a study's model, on its device and in its precision, with the vectors of `run`."""
    serve(run, None, host, port, study.device, study.dtype, study.memory_gb, study, extend)


def _model_to_serve(run: Path | None, model: str | None) -> tuple[str, str | None]:
    """The name and revision of the model, from the run if it has published results."""
    if model and Path(model, "config.json").is_file():
        model = str(Path(model).resolve())  # as a run records it
    revision = None
    if run and (store.stamp(run) or not model):
        with open_run(run, model) as results:
            model, revision = results.run["model"], results.run["revision"]
    if not model:
        raise UserError("There is no model to serve: give --model ID, or --run DIR.")
    return model, revision


def open_run(run: Path, model: str | None) -> store.Results:
    """Open a run's results. If `model` is given, a run of another model is refused."""
    results = store.Results(run)
    if model and results.run["model"] != model:
        results.close()
        raise UserError(
            f"The run in {run} is of {results.run['model']}, so its vectors do not fit {model}: "
            "leave out --model or --run."
        )
    return results
