"""Joint refinement of the tasks' vectors, and the sweep of the complementary ones."""

from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import torch
from torch import Tensor

from reasonscope.backend.sae import SaeInfo
from reasonscope.backend.sae.sources import sae_for
from reasonscope.precompute.methods import Pairs, refinement
from reasonscope.precompute.methods.probe import fit_probes
from reasonscope.precompute.methods.refinement import Weights
from reasonscope.precompute.runtime.stage import Output, Part, Plan, Stage, Worker, number, ready
from reasonscope.precompute.stages import saes
from reasonscope.precompute.sweep.pairs import training_pairs
from reasonscope.precompute.sweep.trials import Trial, sweep
from reasonscope.store import Tables
from reasonscope.study import Study
from reasonscope.study.sae import RefineSettings
from reasonscope.vectors import Vector, vector_rows
from reasonscope.vectors.cosines import cosine_rows

COMPLEMENTARY, RANDOM = "complementary", "random-subspace"


@dataclass(frozen=True)
class Member:
    """A task that takes part."""

    naive: Vector
    pairs: Pairs
    features: list[int]


@dataclass(frozen=True)
class Inputs:
    sae: SaeInfo
    members: list[Member]
    variants: list[tuple[str, Weights]]
    steps: int
    lr: float
    seed: int


def variants(settings: RefineSettings) -> list[tuple[str, Weights]]:
    full = Weights(settings.complementary_weight, settings.subspace_weight)
    grid = product(settings.complementary_grid, settings.subspace_grid)
    return [
        (COMPLEMENTARY, full),
        ("no-complementary", full._replace(complementary=0.0)),
        ("no-subspace", full._replace(subspace=0.0)),
        ("neither", Weights(0.0, 0.0)),  # refinement also trains the probe for longer
        *(("grid", Weights(*pair)) for pair in dict.fromkeys(grid)),
    ]


def plan(study: Study, results: Tables) -> Plan:
    sae, naive = sae_for(results, "subspace"), results.vectors(kind="naive")
    members = [
        Member(naive[row["task"]], pairs, row["features"])
        for row in results.rows("FROM subspaces ORDER BY task")
        if sae and (pairs := training_pairs(results, row["task"], sae.layer))
    ]
    if sae is None or len(members) < 2:
        message = "Nothing was refined: that takes two tasks, each with a vector and a fitting SAE."
        yield [ready({"notes": [{"kind": "not_refined", "message": message}]})]
        return
    fitting = study.extraction.steps, study.extraction.learning_rate, study.seed
    inputs = Inputs(sae, members, variants(study.refine), *fitting)
    yield [Part(fit, inputs, study.model, files=sae.files)]

    refined = results.vectors(kind=COMPLEMENTARY)
    cosines = cosine_rows(results.vectors(kind=["naive", "contrast", COMPLEMENTARY]).values())
    yield [ready({"cosines": [row for row in cosines if {row["a"], row["b"]} & set(refined)]})]
    trials = [Trial(v, v.task, curve=True, sampled=True) for v in refined.values() if v.task]
    yield from sweep(study, results, trials)


def fit(inputs: Inputs, worker: Worker) -> Output:
    sae, members = saes.load(inputs.sae, worker), inputs.members
    bases = [refinement.span(sae.directions(member.features)) for member in members]
    randoms = [refinement.random_span(b, number(inputs.seed, i)) for i, b in enumerate(bases)]
    xs = [torch.from_numpy(member.pairs.x).to(worker.device) for member in members]
    ys = [torch.from_numpy(member.pairs.y) for member in members]
    # Fitted again, because a study may have made its naive vectors by difference of means.
    probes = fit_probes(xs, ys, inputs.steps, inputs.lr)

    names: dict[Weights, str] = {}  # variants with equal weights share one vector and its replies
    for variant, weights in inputs.variants:
        cell = f"grid-{weights.complementary}-{weights.subspace}"
        names.setdefault(weights, cell if variant == "grid" else variant)
    full = inputs.variants[0][1]
    fitted = torch.cat(
        [
            refinement.refine(xs, ys, probes, within, settings, inputs.steps, inputs.lr)
            for within, settings in ((bases, list(names)), (randoms, [full]))
        ]
    )
    sets = {
        name: [_vector(member.naive, name, w) for member, w in zip(members, weights, strict=True)]
        for name, weights in zip([*names.values(), RANDOM], fitted.cpu(), strict=True)
    }
    naive = [member.naive for member in members]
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
    by_layer, full = dict.fromkeys(naive.weights, weights.numpy()), f"{naive.task}/{COMPLEMENTARY}"
    vector = replace(naive, weights=by_layer, name=f"{naive.task}/{name}", method="refinement")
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


STAGE = Stage("refine", plan, needs=("sweep", "subspace"), wanted=saes.refines)
