"""Angles between vectors, beside what chance would give."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from scipy import special

from reasonscope.vectors import Floats, Vector


def cosine(a: Floats, b: Floats) -> float | None:
    length = np.linalg.norm(a) * np.linalg.norm(b)
    return float(np.clip(a @ b / length, -1, 1)) if length else None


def cosine_rows(vectors: Iterable[Vector]) -> list[dict[str, Any]]:
    """Rows of `cosines`, for every ordered pair of vectors that act on one and the same place."""
    single = [(v, x) for v in vectors if len(v.weights) == 1 for x in v.weights.values()]
    return [
        {"a": a.name, "b": b.name, "cosine": cosine(x, y) or 0.0, "chance": _chance(len(x))}
        for a, x in single
        for b, y in single
        if a.place == b.place
    ]


def _chance(d_model: int) -> float:
    """The squared cosine of two random directions is Beta(1/2, (d - 1)/2)."""
    return float(np.sqrt(special.betaincinv(0.5, (d_model - 1) / 2, 0.95)))
