"""Vectors as JSON, on their way to or from the live backend."""

import base64
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from reasonscope.vectors import Floats, Vector

_ABOUT = ("name", "method", "site", "head", "mode", "steer_from", "seen")


def pack(values: Floats) -> str:
    """Little-endian float32 in base64, which is a quarter of the size of decimals."""
    return base64.b64encode(np.asarray(values, "<f4").tobytes()).decode()


def unpack(text: str) -> Floats:
    """The values that `pack` wrote. Any other text raises ValueError."""
    return np.frombuffer(base64.b64decode(text, validate=True), "<f4")


def to_json(vector: Vector) -> dict[str, Any]:
    """All that steering with a vector, or judging it, needs."""
    layers = [
        {"layer": layer, "values": pack(values), "residual_norm": vector.norm_at(layer)}
        for layer, values in vector.weights.items()
    ]
    return {key: getattr(vector, key) for key in _ABOUT} | {"layers": layers}


def from_json(described: Mapping[str, Any]) -> Vector:
    """The vector that `to_json` described."""
    layers = described["layers"]
    norms = {each["layer"]: each["residual_norm"] for each in layers}
    return Vector(
        {each["layer"]: unpack(each["values"]) for each in layers},
        residual_norm=None if None in norms.values() else norms,
        **{key: described[key] for key in _ABOUT},
    )


def steering_entries(vectors: Iterable[Vector], part: str = "both") -> list[dict[str, Any]]:
    """A request's `steering` for these vectors at strength 1, in this part of a thinking reply.

    They go by value, as the backend's own run may have other vectors under the same names.
    """
    return [
        {"values": pack(values), "layer": layer, "site": vector.site, "head": vector.head}
        | {"mode": vector.mode, "steer_from": vector.steer_from, "part": part}
        for vector in vectors
        for layer, values in vector.at(1).items()
    ]
