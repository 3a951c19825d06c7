"""What a verdict needs besides replies: control vectors, and the divergence on neutral text."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from reasonscope.backend.analysis.likelihood import reply_kl
from reasonscope.backend.steering import steering_edits
from reasonscope.precompute.methods import Pairs
from reasonscope.precompute.runtime.stage import Output, Part, Plan, Stage, Worker, number
from reasonscope.precompute.sweep.neutral import neutral_rows
from reasonscope.precompute.sweep.pairs import extraction_part, training_pairs
from reasonscope.store import Tables
from reasonscope.study import Study
from reasonscope.vectors import Vector

OVERFLOW = 1e4  # stands in for the divergence of a model that steering drove past its precision

_CASES = """
SELECT c.task, arm, strength,
    (SELECT list(DISTINCT r.strength ORDER BY r.strength) FROM replies r
        WHERE (r.task, r.arm, r.split) = (c.task, c.arm, 'dev')) AS strengths
FROM judged_arms c JOIN tasks USING (task)
ORDER BY position, list_position(['naive', 'complementary', 'contrast'], kind), arm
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
        found.append(Case(row["task"], vector, row["strength"], row["strengths"], parent))
    return found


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
    return replace(control, weights=by_layer, kind="random", method="random")


def cost_task(study: Study, results: Tables) -> str | None:
    first = "SELECT task FROM tasks WHERE NOT behaviour ORDER BY position"
    return study.verdict.cost_task or results.value(first)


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


def diverge(arms: Sequence[tuple[Vector, float, dict[str, Any]]], worker: Worker) -> list[Output]:
    plain = neutral_rows(worker.card, arms[0][2])
    edits = [steering_edits(vector, strength) for vector, strength, _ in arms]
    kl = iter(reply_kl(worker.engine, [replace(row, edits=e) for e in edits for row in plain]))
    outputs: list[Output] = []
    for vector, strength, _ in arms:
        means = [next(kl).mean().nan_to_num(OVERFLOW, OVERFLOW).item() for _ in plain]
        arm = {"arm": vector.name, "strength": strength}
        outputs.append(
            {"divergences": [arm | {"passage": n, "kl": x} for n, x in enumerate(means)]}
        )
    return outputs


def plan(study: Study, results: Tables) -> Plan:
    judged = cases(results)
    naive = [case.vector for case in judged if case.vector.kind == "naive"]
    arms = {(case.vector.name, s): case.vector for case in judged for s in case.strengths}
    yield [
        *(part for vector in naive for part in _refitted(study, results, vector)),
        *(
            Part(diverge, (vector, strength, study.chat_template), study.model, 8, packed=True)
            for (_, strength), vector in arms.items()
        ),
    ]


# It follows every stage that sweeps, so that the verdicts write none of their replies twice.
STAGE = Stage("controls", plan, needs=("sweep",), uses=("refine", "ablations", "transfer"))
