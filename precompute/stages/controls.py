"""What a verdict needs besides replies: control vectors, and the divergence on neutral text."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from reasonscope.evidence.rounds import rival_size
from reasonscope.precompute.methods import Pairs
from reasonscope.precompute.runtime.stage import Part, Plan, Stage, number
from reasonscope.precompute.sweep.candidates import candidates
from reasonscope.precompute.sweep.divergence import divergence_parts
from reasonscope.precompute.sweep.pairs import extraction_part, training_pairs
from reasonscope.precompute.sweep.trials import Trial
from reasonscope.store import Tables
from reasonscope.study import Study
from reasonscope.vectors import Vector

_CASES = """
SELECT c.task, arm, strength,
    (SELECT list(DISTINCT r.strength ORDER BY r.strength) FROM replies r
        WHERE (r.task, r.arm, r.split) = (c.task, c.arm, 'dev')) AS strengths
FROM judged_arms c JOIN tasks USING (task)
ORDER BY position, list_position(['trained', 'naive', 'complementary', 'contrast'], kind), arm
"""


@dataclass(frozen=True)
class Case:
    """A vector to be judged on a task."""

    task: str
    vector: Vector
    strength: float
    strengths: list[float]  # what dev chose among
    parent: Vector  # the vector that its controls are made from, which may be itself


def cases(results: Tables) -> list[Case]:
    """Every judged arm. A refined vector pushes as hard as its parent, and shares its controls."""
    vectors, found = results.vectors(role="judged"), []
    for row in results.rows(_CASES):
        vector = vectors[row["arm"]]
        parent = vectors[vector.parent or vector.name]
        strengths = row["strengths"] or [row["strength"]]  # A task may have no dev items.
        found.append(Case(row["task"], vector, row["strength"], strengths, parent))
    return found


def random_sources(study: Study, results: Tables, case: Case) -> list[tuple[Vector, float]]:
    """Returns the vectors whose random turns a claim must beat, each with its size of strength.

    The first is at the case's own layer. The others are the candidates that dev passed over.
    """
    searched, layer = candidates(results), min(case.parent.weights)
    own = searched.get(case.parent.name, {})
    found = [(own.get(layer, case.parent), abs(case.strength))]
    for other in sorted(own.keys() - {layer}):
        sql = "FROM layer_map WHERE task = ? AND vector = ? AND layer = ?"
        cells = results.rows(sql, [case.task, case.parent.name, other])
        found.append((own[other], rival_size(cells, case.strength)))

    # A random turn keeps nothing of a vector but its push, so a contrast's methods share theirs.
    families = (contrast.methods(name) for name, contrast in study.contrasts.items())
    family = next((names for names in families if case.parent.name in names), {})
    judged = results.vectors(role="judged")
    peers = [each for name in family for each in searched.get(name, {0: judged[name]}).values()]
    return [(next((p for p in peers if _same_push(p, v)), v), size) for v, size in found]


def _same_push(one: Vector, other: Vector) -> bool:
    """Whether both add a vector of one length at one place, at any strength."""
    ours, theirs = (
        (list(v.weights), v.site, v.head, v.mode, v.steer_from, v.residual_norm)
        for v in (one, other)
    )
    scaled = one.mode == "add" and one.residual_norm is not None and len(one.weights) == 1
    return scaled and ours == theirs


def random_name(parent: Vector, index: int) -> str:
    return f"{parent.name}/random-{index + 1}"


def random_direction(parent: Vector, name: str, seed: int) -> Vector:
    """The vector turned at random. Its layers keep their norms and the angles between them."""
    weights = np.stack(list(parent.weights.values()), axis=1)  # [d_model, layer]
    _, shape = np.linalg.qr(weights)  # [axis, layer]
    noise = np.random.default_rng(number(seed, name)).normal(size=(len(weights), len(shape)))
    axes, signs = np.linalg.qr(noise)
    turned = (axes * np.sign(np.diag(signs)) @ shape).astype(np.float32)
    by_layer = dict(zip(parent.weights, np.ascontiguousarray(turned.T), strict=True))
    control = replace(parent, name=name, role="control", parent=parent.name)
    return replace(control, weights=by_layer, kind="random", method="random", seen=None)


def shuffled(pairs: Pairs, seed: int) -> Pairs:
    """Half of the pairs change sides, so neither side keeps more of the strong prompt."""
    return pairs.flipped(np.random.default_rng(seed).permutation(len(pairs.positive)) % 2 == 1)


def _refitted(study: Study, results: Tables, naive: Vector) -> Iterator[Part]:
    """Other vectors from the same pairs."""
    pairs = training_pairs(results, naive.name, min(naive.weights))
    assert pairs is not None
    part = partial(extraction_part, study, role="control", task=naive.task, parent=naive.name)
    for n in range(study.verdict.shuffled_probes):
        mixed = shuffled(pairs, number(study.seed, naive.name, n))
        yield part("probe", mixed, name=f"{naive.name}/shuffled-{n + 1}", kind="shuffled")
    if study.verdict.mean_difference and naive.method != (method := "mean_difference"):
        yield part(method, pairs, name=f"{naive.name}/mean-difference", kind=method)


def plan(study: Study, results: Tables) -> Plan:
    judged = cases(results)
    naive = [case.vector for case in judged if case.vector.kind == "naive"]
    trials = [Trial(case.vector, case.task, case.strengths) for case in judged]
    yield [
        *(part for vector in naive for part in _refitted(study, results, vector)),
        *divergence_parts(study, results, trials),
    ]


# It follows every stage that sweeps, so that the verdicts write none of their replies twice.
STAGE = Stage("controls", plan, needs=("sweep",), uses=("refine", "ablations", "transfer"))
