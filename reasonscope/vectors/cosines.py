"""Angles between vectors, beside what chance would give."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from scipy import special

from reasonscope.vectors import Floats, Vector


def cosine(a: Floats, b: Floats) -> float | None:
    length = np.linalg.norm(a) * np.linalg.norm(b)
    return float(np.clip(a @ b / length, -1, 1)) if length else None


def between(a: Vector, b: Vector) -> float | None:
    """The cosine of two vectors, or None if they act where they cannot be compared.

    The layers of the residual stream share their directions, so two single layers may differ.
    Several layers must be the same ones, and count by how hard each is pushed.
    """
    single = len(a.weights) == len(b.weights) == 1 and a.site == b.site == "resid"
    if not single and (set(a.weights), a.site, a.head) != (set(b.weights), b.site, b.head):
        return None
    pushes = ({**v.weights, **v.at(1)} for v in (a, b))  # `at` leaves out layers of zeros
    x, y = (np.concatenate([push[layer] for layer in sorted(push)]) for push in pushes)
    return cosine(x, y)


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
