"""Several vectors with weights, as the fewest vectors that steer in the same way."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from reasonscope.vectors import Floats, Vector
from reasonscope.vectors.files import parse_seen, seen_text


def mixed(weighted: Sequence[tuple[Vector, float]]) -> list[Vector]:
    """Vectors that together do at any strength what these do at that strength times their weights.

    Those that are added at one site from one position on become one vector, called "mix".
    """
    groups: dict[object, list[tuple[Vector, float]]] = defaultdict(list)
    for n, (vector, weight) in enumerate(weighted):
        if vector.at(weight):
            place = (vector.site, vector.head, vector.steer_from) if vector.mode == "add" else n
            groups[place].append((vector, weight))
    return [total for group in groups.values() if (total := _summed(group)).at(1)]


def _summed(group: Sequence[tuple[Vector, float]]) -> Vector:
    first, weight = group[0]
    if len(group) == 1:
        return (
            first if weight == 1 else replace(first, weights=first.at(weight), residual_norm=None)
        )
    weights: dict[int, Floats] = {}
    seen: dict[str, set[str]] = defaultdict(set)
    for vector, weight in group:
        for layer, values in vector.at(weight).items():
            weights[layer] = weights[layer] + values if layer in weights else values
        # A verdict on the mix must not ask what any of its vectors was trained on.
        for split, hashes in parse_seen(vector.seen or "").items():
            seen[split] |= hashes
    return Vector(
        dict(sorted(weights.items())),
        "mix",
        site=first.site,
        head=first.head,
        steer_from=first.steer_from,
        seen=seen_text(seen),
    )
