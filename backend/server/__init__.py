"""The live backend: an OpenAI-compatible server that steers."""

from functools import partial
from pathlib import Path

from reasonscope import store
from reasonscope.backend.server.door import Door, open_door
from reasonscope.errors import UserError
from reasonscope.study import Study

BATCH_ROWS = 256  # further rows wait; a larger cache would leave a study on this GPU no room


def serve(
    run: Path | None,
    model: str | None,
    host: str = "127.0.0.1",
    port: int = 8000,
    device: str = "auto",
    dtype: str = "auto",
    memory_gb: float | None = None,
) -> None:
    """Serves until interrupted. Given `model`, the run need not have published anything yet."""
    with open_door(host, port) as door:
        _serve(door, run, *_model_to_serve(run, model), device, dtype, memory_gb)


def serve_study(study: Study, run: Path, host: str, port: int) -> None:
    """The study's model, even while `run` still holds the results of an earlier one."""
    assert study.model
    with open_door(host, port) as door:
        weights = study.device, study.dtype, study.memory_gb, study.random_weights
        _serve(door, run, study.model, study.revision, *weights)


def _serve(
    door: Door,
    run: Path | None,
    model: str,
    revision: str | None,
    device: str,
    dtype: str,
    memory_gb: float | None,
    random_weights: bool = False,
) -> None:
    # Imported only now, so that a busy port or a wrong run is reported at once.
    from reasonscope.backend.engine import load_engine
    from reasonscope.backend.model import read_card
    from reasonscope.backend.model.devices import memory_cap
    from reasonscope.backend.server.app import make_app
    from reasonscope.backend.server.batcher import Batcher

    card, say = read_card(model, revision), partial(print, flush=True)
    engine = load_engine(card, device, dtype, random_weights, memory_gb, BATCH_ROWS, say=say)
    with memory_cap(engine.device, memory_gb):
        batcher = Batcher(engine)
        door.app = make_app(batcher, run)
        say(f"Serving {model} on {engine.device.type} at {door.url}")
        batcher.run()


def _model_to_serve(run: Path | None, model: str | None) -> tuple[str, str | None]:
    """Its name and revision."""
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
    results = store.Results(run)
    if model and results.run["model"] != model:
        results.close()
        raise UserError(
            f"The run in {run} is of {results.run['model']}, so its vectors do not fit {model}: "
            "leave out --model or --run."
        )
    return results
