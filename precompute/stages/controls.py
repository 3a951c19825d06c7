"""What a verdict needs beyond the sweep: control vectors, swapped options, cost and divergence."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from reasonscope.arms import Floats, Vector, vector_rows
from reasonscope.backend.likelihood import reply_kl
from reasonscope.backend.steering import steering_edits
from reasonscope.precompute.neutral import neutral_rows
from reasonscope.precompute.stage import Output, Part, Plan, Stage, Worker, number, ready
from reasonscope.precompute.stages.vectors import Pairs, fill_in, training_pairs
from reasonscope.precompute.sweep import Ask, Trial, sweep
from reasonscope.store import Tables
from reasonscope.study import Study

JUDGED = ["naive", "complementary", "contrast", "imported"]
OVERFLOW = 1e4  # stands in for the divergence of a model that steering drove past its precision

_CASES = """
SELECT c.task, arm, strength, behaviour,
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
    behaviour: bool
    vector: Vector
    strength: float
    strengths: list[float]  # what it chose among, and so do its controls
    model: Vector  # its random directions are this one's, which may be itself

    def trial(self, control: Vector) -> Trial:
        return Trial(control, self.task, self.strengths)


def cases(results: Tables) -> list[Case]:
    """A task's naive and refined vectors push equally hard, so they share random directions."""
    vectors, found = results.vectors(*JUDGED), []
    for row in results.rows(_CASES, [JUDGED]):
        vector = vectors[row["arm"]]
        model = vectors[row["task"]] if vector.kind == "complementary" else vector
        found.append(
            Case(row["task"], row["behaviour"], vector, row["strength"], row["strengths"], model)
        )
    return found


def random_direction(model: Vector, index: int, seed: int) -> Vector:
    """The vector turned at random. Its layers keep their norms and the angles between them."""
    name = f"{model.name}/random-{index + 1}"
    weights = np.stack(list(model.weights.values()), axis=1)  # [d_model, layer]
    _, shape = np.linalg.qr(weights)  # [axis, layer]
    noise = np.random.default_rng(number(seed, name)).normal(size=(len(weights), len(shape)))
    axes, signs = np.linalg.qr(noise)
    turned = (axes * np.sign(np.diag(signs)) @ shape).astype(np.float32)
    by_layer = dict(zip(model.weights, np.ascontiguousarray(turned.T), strict=True))
    return replace(model, name=name, kind="random", weights=by_layer, control_of=model.name)


def add_random(
    study: Study, results: Tables, judged: Sequence[Case], count: int
) -> tuple[Part, list[Trial]]:
    """The part that stores the directions not yet stored, and the trials of all `count`."""
    models = {case.model.name: case.model for case in judged}
    made = {
        name: [random_direction(model, index, study.seed) for index in range(count)]
        for name, model in models.items()
    }
    stored = set(results.column("SELECT name FROM vectors"))
    new = [vector for vectors in made.values() for vector in vectors if vector.name not in stored]
    trials = {(c.task, v.name): c.trial(v) for c in judged for v in made[c.model.name]}
    return ready({"vectors": vector_rows(new)}), list(trials.values())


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
    naive = {case.vector.name: case for case in judged if case.vector.kind == "naive"}
    store, trials = add_random(study, results, judged, study.verdict.random_directions)
    yield [store, *(part for c in naive.values() for part in _extractors(study, results, c.vector))]
    fitted = results.vectors("shuffled", "mean_difference").values()
    trials += [naive[vector.control_of].trial(vector) for vector in fitted if vector.control_of]

    also, other = [], cost_task(study, results)
    for case in judged:
        if study.verdict.swap:
            also.append(Ask(case.task, "test", variant="swapped"))
            also.append(Ask(case.task, "test", case.vector, [case.strength], "swapped"))
        if case.behaviour and other not in (None, case.task):
            also.append(Ask(str(other), "test", case.vector, [case.strength]))

    arms = {(case.vector.name, case.strength): case.vector for case in judged}
    divergences = [
        Part(diverge, (vector, strength, study.chat_template), study.model, 8, packed=True)
        for (_, strength), vector in arms.items()
    ]
    yield [sweep(study, results, trials, also), *divergences]


# It follows every stage that sweeps, so that none of their replies is written twice.
STAGE = Stage("controls", plan, needs=("sweep",), uses=("refine", "ablations", "transfer"))
