"""The part that refines the tasks' vectors together, in every variant that is compared."""

from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import torch
from torch import Tensor

from reasonscope.backend.sae import SaeInfo
from reasonscope.precompute.inside import saes
from reasonscope.precompute.methods import Pairs, refinement
from reasonscope.precompute.methods.probe import fit_probes
from reasonscope.precompute.methods.refinement import Weights
from reasonscope.precompute.runtime.stage import Output, Worker, number
from reasonscope.study.sae import RefineSettings
from reasonscope.vectors import Vector, vector_rows

METHOD = "refinement"
COMPLEMENTARY, RANDOM = "complementary", "random-subspace"


@dataclass(frozen=True)
class Inputs:
    """What to refine, and the settings of the optimiser."""

    sae: SaeInfo
    tasks: list[tuple[Vector, Pairs, list[int]]]  # each one's vector, pairs and subspace features
    variants: list[tuple[str, Weights]]
    steps: int
    lr: float
    seed: int


def variants(settings: RefineSettings) -> list[tuple[str, Weights]]:
    """The name and loss weights of each variant, beginning with the full refinement."""
    full = Weights(settings.complementary_weight, settings.subspace_weight)
    grid = product(settings.complementary_grid, settings.subspace_grid)
    return [
        (COMPLEMENTARY, full),
        ("no-complementary", full._replace(complementary=0.0)),
        ("no-subspace", full._replace(subspace=0.0)),
        ("neither", Weights(0.0, 0.0)),  # This shows what longer training does alone.
        *(("grid", Weights(*pair)) for pair in dict.fromkeys(grid)),
    ]


def fit(inputs: Inputs, worker: Worker) -> Output:
    """Refine every variant. Returns their rows of `vectors` and `refinements`."""
    sae, naive = saes.load(inputs.sae, worker), [vector for vector, _, _ in inputs.tasks]
    bases = [refinement.span(sae.directions(features)) for _, _, features in inputs.tasks]
    randoms = [refinement.random_span(b, number(inputs.seed, i)) for i, b in enumerate(bases)]
    xs = [torch.from_numpy(pairs.x).to(worker.device) for _, pairs, _ in inputs.tasks]
    ys = [torch.from_numpy(pairs.y) for _, pairs, _ in inputs.tasks]
    # The probes are fitted again, as a study may have made its naive vectors by another method.
    probes = fit_probes(xs, ys, inputs.steps, inputs.lr)

    # Variants with equal weights share one vector, and so its replies.
    names: dict[Weights, str] = {}
    for variant, weights in inputs.variants:
        cell = f"grid-{weights.complementary}-{weights.subspace}"
        names.setdefault(weights, cell if variant == "grid" else variant)
    full = inputs.variants[0][1]
    fitted = [
        *refinement.refine(xs, ys, probes, bases, list(names), inputs.steps, inputs.lr),
        *refinement.refine(xs, ys, probes, randoms, [full], inputs.steps, inputs.lr),
    ]
    sets = {
        name: [_vector(own, name, w) for own, w in zip(naive, weights.cpu(), strict=True)]
        for name, weights in zip([*names.values(), RANDOM], fitted, strict=True)
    }
    described = [
        ("naive", None, naive),
        *((variant, weights, sets[names[weights]]) for variant, weights in inputs.variants),
        (RANDOM, full, sets[RANDOM]),
    ]
    return {
        "vectors": vector_rows(vector for vectors in sets.values() for vector in vectors),
        "refinements": [row for each in described for row in _describe(*each, naive, bases)],
    }


def _vector(naive: Vector, name: str, weights: Tensor) -> Vector:
    """A task's refined vector. Only the full refinement is judged; the rest are its children."""
    by_layer, full = dict.fromkeys(naive.weights, weights.numpy()), f"{naive.task}/{COMPLEMENTARY}"
    vector = replace(naive, weights=by_layer, name=f"{naive.task}/{name}", method=METHOD)
    if name == COMPLEMENTARY:
        return replace(vector, kind=COMPLEMENTARY, parent=naive.name)
    if name == RANDOM:
        return replace(vector, role="control", kind="random_subspace", parent=full)
    return replace(vector, role="variant", kind="variant", parent=full)


def _describe(
    variant: str,
    weights: Weights | None,
    vectors: list[Vector],
    naive: list[Vector],
    bases: list[Tensor],
) -> list[dict[str, Any]]:
    """Rows of `refinements`: where a variant's vectors lie, one for each task."""

    def units(of: list[Vector]) -> Tensor:
        stacked = torch.stack([torch.tensor(w) for vector in of for w in vector.weights.values()])
        return torch.nn.functional.normalize(stacked, dim=-1).to(bases[0])

    unit, start = units(vectors), units(naive)
    others = refinement.other_cosines(unit) / (len(unit) - 1)
    return [
        {
            "task": vector.task,
            "variant": variant,
            "vector": vector.name,
            "complementary_weight": weights.complementary if weights else None,
            "subspace_weight": weights.subspace if weights else None,
            "naive_cosine": float(unit[i] @ start[i]),
            "other_cosine": float(others[i]),
            "outside": float(refinement.outside(unit[i], bases[i])),
        }
        for i, vector in enumerate(vectors)
    ]
