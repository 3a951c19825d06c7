"""The user's own vectors, read from files and applied as their makers meant."""

from dataclasses import replace
from typing import Any

from reasonscope.backend.engine.edits import site_width
from reasonscope.errors import UserError
from reasonscope.precompute.runtime.stage import Output, Part, Plan, Stage, Worker, card_of, ready
from reasonscope.precompute.sweep.checks import check_layer
from reasonscope.precompute.sweep.neutral import neutral_rows
from reasonscope.precompute.sweep.replies import median, pooling_taps
from reasonscope.store import Tables
from reasonscope.study import Study
from reasonscope.vectors import Vector, vector_rows
from reasonscope.vectors.files import read_metadata


def load(study: Study, name: str) -> Vector:
    """At the file's own scale, checked against the model."""
    spec, card, key = study.vectors[name], card_of(study), f"vectors.{name}"
    layers = range(card.n_layers) if spec.layers == "all" else spec.layers
    vector = Vector.load(spec.file, layers, card.n_layers)
    for layer, values in vector.weights.items():
        check_layer(card, layer, f"{key}: layer")
        width = site_width(card, (vector.site, layer), vector.head)
        if len(values) != width:
            raise UserError(
                f"{key}: {spec.file.name} has width {len(values)}, but {card.name} has "
                f"{width}. Use the model that the vector was made for."
            )
    if spec.scale == "residual" and len(vector.weights) > 1:
        raise UserError(f'{key}: scale = "residual" takes one layer. Set layers, or remove scale.')
    mode = spec.mode or vector.mode
    everywhere = mode == "ablate" or spec.file.suffix.lower() == ".gguf"
    start = spec.steer_from or read_metadata(spec.file).get("steer_from")
    return replace(
        vector,
        name=name,
        mode=mode,
        steer_from=start or ("prompt" if everywhere else study.steer_from),
    )


def rescale(inputs: tuple[Vector, dict[str, Any]], worker: Worker) -> Output:
    """Such a vector has no training replies, so the residual norm comes from neutral text."""
    vector, template = inputs
    rows = neutral_rows(worker.card, template)
    _, norms = pooling_taps(next(iter(vector.weights)))
    worker.engine.run(rows, [norms])
    return {"vectors": vector_rows([replace(vector, residual_norm=median(norms, len(rows)))])}


def check(study: Study) -> None:
    for name in study.vectors:
        load(study, name)


def plan(study: Study, results: Tables) -> Plan:
    parts = []
    for name, spec in study.vectors.items():
        vector = load(study, name)
        if spec.scale == "residual":
            parts.append(Part(rescale, (vector, study.chat_template), study.model))
        else:
            parts.append(ready({"vectors": vector_rows([vector])}))
        parts.append(
            ready({"example_prompts": [{"vector": name, "prompt": p} for p in spec.examples]})
        )
        if len(study.layers) > 1:
            parts.append(ready({"notes": [_own_layers_note(vector)]}))
    yield parts


def _own_layers_note(vector: Vector) -> dict[str, str]:
    message = (
        f"{vector.name} is imported, so it acts at {vector.place} whichever layer dev chooses."
    )
    return {"kind": "own_layers", "message": message}


STAGE = Stage("imports", plan, wanted=lambda study: study.vectors, check=check)
