"""From a set-up's sources to their vectors."""

from dataclasses import replace

from reasonscope.clients.live_client import Backend
from reasonscope.errors import UserError
from reasonscope.processes import uploads
from reasonscope.store import Results
from reasonscope.store.saes import decoder_row
from reasonscope.vectors import Vector
from reasonscope.vectors.transport import from_json
from reasonscope.views.live.setup import Feature, File, Named, Setup, Source


def at_hand(source: Source, run: Results | None, n_layers: int | None = None) -> Vector | None:
    """Returns the vector of a source that needs no backend: the run's own, or an uploaded file."""
    if isinstance(source, Named) and run:
        return run.vectors(name=source.vector).get(source.vector)
    if not isinstance(source, File):
        return None
    if not (held := uploads.find(source.upload)):
        raise UserError(f"This dashboard does not hold the file {source.name}. Upload it again.")
    try:
        return Vector.load(held.path, source.layer, n_layers)
    except UserError as error:
        raise UserError(str(error).replace("set layers = [N]", "give its layer")) from None


def fetched(source: Source, setup: Setup, run: Results | None, backend: Backend) -> Vector:
    """Returns the vector of any other source. One that is made here starts as the run's do."""
    if isinstance(source, Named):
        return from_json(backend.post("/v1/vectors/named", {"name": source.vector}))
    if isinstance(source, Feature):
        # The dashboard's run may have an SAE that the backend's run lacks.
        row = decoder_row(run, source.sae, source.feature) if run else None
        asked = source.model_dump(exclude={"weight"})
        row = row or from_json(backend.post("/v1/vectors/feature", asked))
        made = replace(row, residual_norm=dict(enumerate(backend.get("/v1/norms")["norms"])))
    else:
        asked = source.model_dump(include={"positive", "negative", "layer"})
        asked["chat_template_kwargs"] = setup.decoding.chat_template_kwargs
        made = from_json(backend.post("/v1/vectors/contrast", asked))
        made = replace(made, name=uploads.plain_name(source.name))
    return replace(made, steer_from=run.study["steer_from"]) if run else made


def check_fit(vector: Vector, source: Source, n_layers: int, d_model: int) -> None:
    """Refuses a vector that was made for a model of another shape."""
    if (last := max(vector.weights)) >= n_layers:
        raise UserError(f"{source.label} steers layer {last}, but the last is {n_layers - 1}.")
    if vector.site == "resid" and (width := len(vector.weights[last])) != d_model:
        raise UserError(f"{source.label} has {width} values a layer, but the model has {d_model}.")
