"""From a stored vector and a strength to what is done at each layer. Needs no torch."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

UNSTEERED = "unsteered"

Floats = NDArray[np.float32]


@dataclass(frozen=True, eq=False)
class Vector:
    """With a `residual_norm`, strength is a share of that norm; without, a plain multiplier."""

    name: str
    kind: str
    weights: Mapping[int, Floats]  # layer -> [d_model]
    task: str | None = None
    residual_norm: float | None = None
    mode: Literal["add", "ablate"] = "add"
    steer_from: str = "generated"
    control_of: str | None = None

    def at(self, strength: float) -> dict[int, Floats]:
        """By layer, what is added; or in ablate mode the direction to project out, whole."""
        if strength == 0:
            return {}
        return {
            layer: (self._coefficient(weights, strength) * weights).astype(np.float32)
            for layer, weights in self.weights.items()
            if weights.any()
        }

    def _coefficient(self, weights: Floats, strength: float) -> float:
        if self.mode == "ablate":
            return 1.0
        if self.residual_norm is None:
            return strength
        return strength * self.residual_norm / float(np.linalg.norm(weights))


def vector_rows(vectors: Iterable[Vector]) -> list[dict[str, Any]]:
    """Rows for the `vectors` table."""
    return [
        vars(vector) | {"layer": layer, "weights": np.asarray(weights, np.float32)}
        for vector in vectors
        for layer, weights in vector.weights.items()
    ]


def from_rows(rows: Iterable[Mapping[str, Any]]) -> dict[str, Vector]:
    vectors: dict[str, Vector] = {}
    for row in rows:
        fields = {key: value for key, value in row.items() if key not in ("layer", "weights")}
        weights = {row["layer"]: np.asarray(row["weights"], np.float32)}
        if row["name"] in vectors:
            weights = {**vectors[row["name"]].weights, **weights}
        vectors[row["name"]] = Vector(weights=weights, **fields)
    return vectors
