"""What a verdict needs besides replies: control vectors, and the divergence on neutral text."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from reasonscope.backend.analysis.likelihood import reply_kl
from reasonscope.backend.steering import steering_edits
from reasonscope.precompute.runtime.stage import Output, Part, Plan, Stage, Worker, number
from reasonscope.precompute.stages.vectors import Pairs, fill_in, training_pairs
from reasonscope.precompute.sweep.neutral import neutral_rows
from reasonscope.store import Tables
from reasonscope.study import Study
from reasonscope.vectors import Floats, Vector

JUDGED = ["naive", "complementary", "contrast", "imported"]
OVERFLOW = 1e4  # stands in for the divergence of a model that steering drove past its precision

_CASES = """
SELECT c.task, arm, strength,
    (SELECT list(DISTINCT r.strength ORDER BY r.strength) FROM replies r
        WHERE (r.task, r.arm, r.split) = (c.task, c.arm, 'dev')) AS strengths
FROM choices c JOIN tasks USING (task)
JOIN (SELECT DISTINCT name, kind, task AS own FROM vectors) ON name = arm
WHERE criterion <> 'given' AND kind IN $1 AND coalesce(own, c.task) = c.task
ORDER BY position, list_position($1, kind), arm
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
    """A task's naive and refined vectors push equally hard, so they share their controls."""
    vectors, found = results.vectors(*JUDGED), []
    for row in results.rows(_CASES, [JUDGED]):
        vector = vectors[row["arm"]]
        parent = vectors[row["task"]] if vector.kind == "complementary" else vector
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
    return replace(parent, name=name, kind="random", weights=by_layer, control_of=parent.name)


def cost_task(study: Study, results: Tables) -> str | None:
    first = "SELECT task FROM tasks WHERE NOT behaviour ORDER BY position"
    return study.verdict.cost_task or results.value(first)


def shuffled(pairs: Pairs, seed: int) -> Floats:
    """Labels where half of the pairs change sides, so neither keeps more of the strong prompt."""
    flip = np.random.default_rng(seed).permutation(len(pairs.strong)) % 2 == 1
    return np.where(np.tile(flip, 2), 1 - pairs.y, pairs.y)


def _extractors(study: Study, results: Tables, naive: Vector) -> list[Part]:
    """Other vectors from the same pairs."""
    (layer,) = naive.weights
    pairs = training_pairs(results, naive.name, layer)
    assert pairs is not None

    def part(kind: str, method: str, labels: dict[str, Floats]) -> Part:
        blank = replace(naive, kind=kind, weights={}, control_of=naive.name)
        blanks = [replace(blank, name=f"{naive.name}/{name}") for name in labels]
        extraction = study.extraction.model_copy(update={"method": method})
        return Part(fill_in, (blanks, layer, extraction, pairs.x, np.stack([*labels.values()])))

    shuffles = {
        f"shuffled-{i + 1}": shuffled(pairs, number(study.seed, naive.name, i))
        for i in range(study.verdict.shuffled_probes)
    }
    parts = [part("shuffled", "probe", shuffles)] if shuffles else []
    if study.verdict.mean_difference and study.extraction.method == "probe":
        parts.append(part("mean_difference", "mean_difference", {"mean-difference": pairs.y}))
    return parts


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
        *(part for vector in naive for part in _extractors(study, results, vector)),
        *(
            Part(diverge, (vector, strength, study.chat_template), study.model, 8, packed=True)
            for (_, strength), vector in arms.items()
        ),
    ]


# It follows every stage that sweeps, so that the verdicts write none of their replies twice.
STAGE = Stage("controls", plan, needs=("sweep",), uses=("refine", "ablations", "transfer"))
