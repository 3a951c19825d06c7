"""The user's own vectors, read from files and applied as their makers meant."""

from dataclasses import replace
from typing import Any

from reasonscope.backend.engine.edits import site_width
from reasonscope.errors import UserError
from reasonscope.precompute.runtime.stage import Output, Part, Plan, Stage, Worker, card_of, ready
from reasonscope.precompute.sweep.checks import check_layer
from reasonscope.precompute.sweep.neutral import residual_norms
from reasonscope.store import Tables
from reasonscope.study import Study
from reasonscope.vectors import Vector, vector_rows
from reasonscope.vectors.files import read_metadata


def load(study: Study, name: str) -> Vector:
    """At the file's own scale, checked against the model, with every layer that it may use."""
    spec, card, key = study.vectors[name], card_of(study), f"vectors.{name}"
    layers = spec.layers or spec.layer
    vector = Vector.load(spec.file, layers, card.n_layers)
    for layer, values in vector.weights.items():
        check_layer(card, layer, f"{key}: layer")
        width = site_width(card, (vector.site, layer), vector.head)
        if len(values) != width:
            raise UserError(
                f"{key}: {spec.file.name} has width {len(values)}, but {card.name} has "
                f"{width}. Use the model that the vector was made for."
            )
    if spec.scale == "residual" and vector.site != "resid":
        raise UserError(f"{key}: {spec.file.name} acts on {vector.place}, so remove scale.")
    mode = spec.mode or vector.mode
    everywhere = mode == "ablate" or spec.file.suffix.lower() == ".gguf"
    start = spec.steer_from or read_metadata(spec.file).get("steer_from")
    return replace(
        vector,
        name=name,
        mode=mode,
        steer_from=start or ("prompt" if everywhere else study.steer_from),
    )


def rescale(inputs: tuple[list[Vector], dict[str, Any]], worker: Worker) -> Output:
    """Such vectors have no training replies, so the residual norms come from neutral text."""
    vectors, template = inputs
    norms = residual_norms(worker.engine, template, [n for each in vectors for n in each.weights])
    return {"vectors": vector_rows(vector.scaled_by(norms) for vector in vectors)}


def check(study: Study) -> None:
    """Refuse a file that does not suit the model, or layers that no task can choose among."""
    for name, spec in study.vectors.items():
        if len(_stored(study, name)) > 1 and not (study.tasks and spec.tasks != ()):
            raise UserError(
                f"vectors.{name}.layer lists several, but it has no tasks to choose one on. "
                "Add tasks, or write layers to act at all of them."
            )


def _stored(study: Study, name: str) -> list[Vector]:
    """The vector itself or, if dev is to choose its layer, a candidate for each."""
    vector = load(study, name)
    if study.vectors[name].layer is None or len(vector.weights) == 1:
        return [vector]
    return [vector.only([layer]).candidate() for layer in vector.weights]


def plan(study: Study, results: Tables) -> Plan:
    """Yield one round, which stores each file's vector or its candidates."""
    parts = []
    for name, spec in study.vectors.items():
        vectors = _stored(study, name)
        if spec.scale == "residual":
            parts.append(Part(rescale, (vectors, study.chat_template), study.model))
        else:
            parts.append(ready({"vectors": vector_rows(vectors)}))
        parts.append(
            ready({"example_prompts": [{"vector": name, "prompt": p} for p in spec.examples]})
        )
        if len(study.layers) > 1 and len(vectors) == 1:
            parts.append(ready({"notes": [_own_layers_note(vectors[0])]}))
    yield parts


def _own_layers_note(vector: Vector) -> dict[str, str]:
    message = (
        f"{vector.name} is imported, so it acts at {vector.place} whichever layer dev chooses."
    )
    return {"kind": "own_layers", "message": message}


STAGE = Stage("imports", plan, wanted=lambda study: study.vectors, check=check)
