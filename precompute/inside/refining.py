"""The parts that refine the tasks' vectors together, in every variant that is compared."""

from dataclasses import dataclass, replace
from itertools import chain, product
from typing import Any

import torch
from torch import Tensor

from reasonscope.backend.sae import SaeInfo
from reasonscope.precompute.inside import saes
from reasonscope.precompute.methods import Pairs, refinement
from reasonscope.precompute.methods.probe import fit_probes
from reasonscope.precompute.methods.refinement import LADDER, PAPER, Weights
from reasonscope.precompute.runtime.stage import Output, Worker, number
from reasonscope.study.sae import RefineSettings
from reasonscope.vectors import Vector, vector_rows

METHOD = "refinement"
COMPLEMENTARY, RANDOM = "complementary", "random-subspace"

Variants = list[tuple[str, Weights]]
Tried = list[tuple[Weights, list[Vector]]]  # the settings that dev chose among, and their vectors


@dataclass(frozen=True)
class Inputs:
    """What to refine, and the settings of the optimiser."""

    sae: SaeInfo
    tasks: list[tuple[Vector, Pairs, list[int]]]  # each one's vector, pairs and subspace features
    steps: int
    lr: float
    seed: int


class Problem:
    """The tasks' pairs, probes and subspaces, on the worker's device."""

    def __init__(self, inputs: Inputs, worker: Worker) -> None:
        sae, self.fitting = saes.load(inputs.sae, worker), (inputs.steps, inputs.lr)
        self.naive = [vector for vector, _, _ in inputs.tasks]
        self.bases = [refinement.span(sae.directions(features)) for _, _, features in inputs.tasks]
        self.xs = [torch.from_numpy(pairs.x).to(worker.device) for _, pairs, _ in inputs.tasks]
        self.ys = [torch.from_numpy(pairs.y) for _, pairs, _ in inputs.tasks]
        # The probes are fitted again, as a study may have made its naive vectors by another method.
        self.probes = fit_probes(self.xs, self.ys, *self.fitting)

    def solve(self, settings: list[Weights], bases: list[Tensor]) -> dict[Weights, Tensor]:
        """Each setting's refined weights, [task, d_model], on the CPU."""
        if not settings:
            return {}
        fitted = refinement.refine(self.xs, self.ys, self.probes, bases, settings, *self.fitting)
        return dict(zip(settings, fitted.cpu(), strict=True))

    def vectors(self, name: str, weights: Tensor) -> list[Vector]:
        """Refined weights, [task, d_model], as each task's vector of that name."""
        return [_vector(own, name, w) for own, w in zip(self.naive, weights, strict=True)]


def grid(settings: RefineSettings) -> list[Weights]:
    """The cells of the sensitivity grid."""
    pairs = product(settings.complementary_grid, settings.subspace_grid)
    return [Weights(*pair) for pair in dict.fromkeys(pairs)]


def cell(weights: Weights) -> str:
    """What follows the task in the name of a vector that is known by its weights."""
    return f"grid-{weights.complementary}-{weights.subspace}"


def variants(full: Weights, cells: list[Weights], start: Weights | None) -> Variants:
    """The name and loss weights of each variant, beginning with the full refinement.

    If dev chose, from a `start`, that and the paper's setting are variants unless they won.
    """
    passed_over = [("apart", start), ("paper", PAPER)] if start else []
    return [
        (COMPLEMENTARY, full),
        *((variant, weights) for variant, weights in passed_over if weights != full),
        ("no-complementary", full._replace(complementary=0.0)),
        ("no-subspace", full._replace(subspace=0.0)),
        ("neither", Weights(0.0, 0.0)),  # This shows what longer training does alone.
        *(("grid", weights) for weights in cells),
    ]


def fit_candidates(job: tuple[Inputs, list[Weights]], worker: Worker) -> Output:
    """Refine the settings that dev chooses among: the start, the paper's and the grid's cells."""
    inputs, cells = job
    problem = Problem(inputs, worker)
    fitted = problem.solve(list(dict.fromkeys(LADDER + cells)), problem.bases)
    tried = list(dict.fromkeys([refinement.first_apart(fitted), PAPER, *cells]))
    rows = [
        {"position": n, "complementary_weight": w.complementary, "subspace_weight": w.subspace}
        | {"cosine": refinement.largest_cosine(fitted[w])}
        for n, w in enumerate(tried)
    ]
    vectors = [vector for w in tried for vector in problem.vectors(cell(w), fitted[w])]
    return {"vectors": vector_rows(vectors), "_weights_tried": rows}


def fit(job: tuple[Inputs, Variants, Tried], worker: Worker) -> Output:
    """Refine every variant that dev has not tried. Returns rows of `vectors` and `refinements`."""
    inputs, variants, tried = job
    problem, full = Problem(inputs, worker), variants[0][1]
    naive, bases = problem.naive, problem.bases
    randoms = [refinement.random_span(b, number(inputs.seed, i)) for i, b in enumerate(bases)]

    # Variants with equal weights share one vector, and so its replies.
    sets, names = dict(tried), {full: COMPLEMENTARY}
    for variant, weights in variants:
        if weights not in sets:
            names.setdefault(weights, cell(weights) if variant == "grid" else variant)
    # The chosen vectors are copied, since a second fit could round differently from what dev saw.
    fitted = {full: _stacked(sets[full])} if full in sets else {}
    fitted |= problem.solve([weights for weights in names if weights not in fitted], bases)
    new = {weights: problem.vectors(name, fitted[weights]) for weights, name in names.items()}
    control = problem.vectors(RANDOM, problem.solve([full], randoms)[full])
    sets |= new
    described = [
        ("naive", None, naive),
        *((variant, weights, sets[weights]) for variant, weights in variants),
        (RANDOM, full, control),
    ]
    return {
        "vectors": vector_rows(chain(*new.values(), control)),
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


def _stacked(vectors: list[Vector]) -> Tensor:
    """The weights of one-layer vectors, as [task, d_model]."""
    return torch.stack([torch.tensor(w) for vector in vectors for w in vector.weights.values()])


def _describe(
    variant: str,
    weights: Weights | None,
    vectors: list[Vector],
    naive: list[Vector],
    bases: list[Tensor],
) -> list[dict[str, Any]]:
    """Rows of `refinements`: where a variant's vectors lie, one for each task."""

    def units(of: list[Vector]) -> Tensor:
        return torch.nn.functional.normalize(_stacked(of), dim=-1).to(bases[0])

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
