"""More arms for the sweep: the refinement's variants, and every vector on the other tasks."""

from typing import Any

import numpy as np

from reasonscope.evidence import stats
from reasonscope.precompute.inside import refining, saes
from reasonscope.precompute.runtime.stage import Plan, Stage, ready
from reasonscope.precompute.sweep.replay import task_vectors
from reasonscope.precompute.sweep.trials import Trial, sweep
from reasonscope.store import Tables
from reasonscope.study import Study
from reasonscope.vectors import Vector

# Each variant's scores, beside those of the full refinement on the same items.
_PAIRED = f"""
WITH tested AS (
    SELECT task, arm, strength, item_id, score, group_id, position
    FROM generations JOIN choices USING (task, arm, strength) JOIN items USING (task, item_id)
    WHERE items.split = 'test' AND variant = 'weak' AND sample = 0
        AND (task, arm) IN (SELECT task, vector FROM refinements)
    QUALIFY row_number() OVER (PARTITION BY task, arm ORDER BY position) <= $1 OR $1 IS NULL
)
SELECT a.task, a.arm AS vector, a.strength, a.arm = b.arm AS itself,
    list(a.score ORDER BY a.position) AS scores, list(b.score ORDER BY a.position) AS baseline,
    list(a.group_id ORDER BY a.position) AS groups
FROM tested a JOIN tested b USING (task, item_id)
JOIN judged_vectors v ON v.name = b.arm AND v.method = '{refining.METHOD}'
GROUP BY a.task, a.arm, a.strength, b.arm ORDER BY a.task, a.arm
"""


def _trial(study: Study, results: Tables, vector: Vector, task: str, like: str | None) -> Trial:
    """A trial that chooses its own strength, or takes the one chosen for the vector `like`."""
    sql = "SELECT strength FROM choices WHERE task = ? AND arm = ?"
    at = None if study.refine.own_strength else results.value(sql, [vector.task, like])
    return Trial(vector, task, at=at, items=study.refine.items)


def plan_ablations(study: Study, results: Tables) -> Plan:
    """Sweep each variant of the refinement, and compare it with the full one."""
    # The candidate that dev chose is not listed, as it is the complementary vector again.
    listed = results.column("SELECT vector FROM refinements")
    variants = results.vectors(name=listed, role=["variant", "control"]).values()
    trials = [_trial(study, results, v, v.task, v.parent) for v in variants if v.task]
    yield from sweep(study, results, trials)
    paired = results.rows(_PAIRED, [study.refine.items])
    yield [ready({"ablations": [_compare(**row) for row in paired]})]


def _compare(
    itself: bool, scores: list[float], baseline: list[float], groups: list[str], **arm: Any
) -> dict[str, Any]:
    """A row of `ablations`. `itself` says that the arm is the full refinement."""
    arm |= {"items": len(scores), "score": float(np.mean(scores)), "delta": 0.0}
    if itself:
        return arm
    delta = stats.difference(scores, baseline, groups, stats.SHARE)
    return arm | {"delta": delta.value, "delta_low": delta.low, "delta_high": delta.high}


def plan_transfer(study: Study, results: Tables) -> Plan:
    """Sweep each task's vectors on every other task."""
    trials = [
        _trial(study, results, vector, task, vector.name)
        for vector in task_vectors(results)
        for task in study.tasks
        if task != vector.task
    ]
    yield from sweep(study, results, trials)


def _transfers(study: Study) -> bool:
    extracts = any(task.extract for task in study.tasks.values())
    return study.refine.transfer and extracts and len(study.tasks) > 1


ABLATIONS = Stage("ablations", plan_ablations, needs=("refine",), wanted=saes.refines)
TRANSFER = Stage("transfer", plan_transfer, needs=("sweep",), uses=("refine",), wanted=_transfers)
