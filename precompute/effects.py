"""What each arm did to the score, and what a reader must know before trusting that."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from reasonscope import stats
from reasonscope.arms import UNSTEERED, Vector
from reasonscope.measures import CUT_OFF_ADVICE, CUT_OFF_SHARE
from reasonscope.precompute.stage import card_of
from reasonscope.precompute.tasks.task import Task
from reasonscope.store import Tables
from reasonscope.study import Study

FIRST_TOKEN_SHARE = 0.5

_ARM = "task, split, variant, arm, strength, decoding"

# A row for each arm, with lists over its items. Decimals make sums independent of row order.
_NEW_ARMS = f"""
WITH by_item AS (
    SELECT {_ARM}, item_id, avg(score::DECIMAL(18, 12)) AS score, count(*) AS replies,
        count(answer) AS parsed, count(*) FILTER (finish = 'length') AS cut
    FROM generations WHERE task = ? AND split <> 'train' GROUP BY ALL
)
SELECT a.task, a.split, a.variant, a.arm, a.strength, a.decoding,
    (a.task, a.arm, a.strength) IN (SELECT task, arm, strength FROM choices) AS chosen,
    sum(a.parsed) / sum(a.replies) AS parse_rate,
    sum(a.cut) / sum(a.replies) AS cut_off,
    list(a.score ORDER BY position) AS scores,
    list(b.score ORDER BY position) AS baseline,
    list(group_id ORDER BY position) AS groups
FROM (FROM by_item ANTI JOIN effects USING ({_ARM})) a
JOIN items USING (task, item_id)
LEFT JOIN (FROM by_item WHERE arm = '{UNSTEERED}') b
    ON (b.task, b.item_id, b.decoding) = (a.task, a.item_id, a.decoding)
    AND b.variant = replace(a.variant, 'strong', 'weak')
GROUP BY a.task, a.split, a.variant, a.arm, a.strength, a.decoding
ORDER BY a.task, a.split, a.variant, a.arm, a.strength, a.decoding
"""


def effect_rows(results: Tables, task: str) -> tuple[list[dict[str, Any]], list[dict[str, str]]]:
    """Effects and notes, for the arms that have replies on dev or test and no effects yet."""
    effects = [_effect(**arm) for arm in results.rows(_NEW_ARMS, [task])]
    # Controls, variants and transfers are many, and their `cut_off` column is flag enough.
    main = results.rows(
        "SELECT name, task FROM vectors WHERE control_of IS NULL AND kind <> 'variant'"
    )
    homes = {UNSTEERED: None} | {vector["name"]: vector["task"] for vector in main}
    cut: dict[str, list[dict[str, Any]]] = {}
    for effect in effects:
        arm = effect["arm"]
        at_home = arm in homes and homes[arm] in (None, task) and effect["variant"] != "swapped"
        if at_home and effect["split"] == "test" and effect["cut_off"] > CUT_OFF_SHARE:
            cut.setdefault(arm, []).append(effect)
    return effects, [_cut_off_note(task, *each) for each in cut.items()]


def _effect(
    scores: list[float], baseline: list[float | None], groups: list[str], **arm: Any
) -> dict[str, Any]:
    new, old = np.array(scores, float), np.array(baseline, float)
    mean = stats.mean(new, groups, stats.SHARE)
    arm |= {"items": len(new), "score": mean.value, "score_low": mean.low, "score_high": mean.high}
    if arm["parse_rate"]:
        arm["parsed_score"] = mean.value / arm["parse_rate"]
    is_baseline = arm["arm"] == UNSTEERED and arm["variant"] != "strong"
    if is_baseline or np.isnan(old).all():
        return arm
    delta = stats.difference(new, old, groups, stats.SHARE)
    arm |= {"delta": delta.value, "delta_low": delta.low, "delta_high": delta.high, "p": delta.p()}
    return arm | {"fixed": int((new > old).sum()), "broken": int((new < old).sum())}


def _cut_off_note(task: str, arm: str, effects: list[dict[str, Any]]) -> dict[str, str]:
    if arm == UNSTEERED:
        where = "with the " + " and ".join(sorted({e["variant"] for e in effects})) + " prompt"
    else:
        where = "at strength " + ", ".join(
            f"{s:g}" for s in sorted({e["strength"] for e in effects})
        )
    worst = max(effect["cut_off"] for effect in effects)
    message = (
        f"On {task}, up to {worst:.0%} of test replies hit the token limit ({arm}, {where}). "
        f"{CUT_OFF_ADVICE}"
    )
    return {"task": task, "arm": arm, "kind": "cut_off", "message": message}


def first_token_share(study: Study, results: Tables, task: str) -> float:
    """The share of unsteered answers that the first token already begins."""
    card = card_of(study)
    rows = results.rows(
        """SELECT tokens[1] AS token, answer_start AS start, count(*) AS n FROM generations
        WHERE task = ? AND arm = ? AND variant = 'weak' AND answer IS NOT NULL GROUP BY ALL""",
        [task, UNSTEERED],
    )
    first = sum(
        row["n"]
        for row in rows
        if row["start"] is not None and row["start"] < len(card.decode([row["token"]]))
    )
    return first / max(1, sum(row["n"] for row in rows))


def first_token_notes(
    study: Study, results: Tables, task: Task, tried: Sequence[Vector]
) -> list[dict[str, str]]:
    noted = results.column("SELECT task FROM notes WHERE kind = 'first_token'")
    reached = all(vector.steer_from != "generated" for vector in tried)
    if reached or task.name in noted or task.scorer.kind == "meteor":  # an open answer goes on
        return []
    if (share := first_token_share(study, results, task.name)) <= FIRST_TOKEN_SHARE:
        return []
    message = (
        f"On {task.name}, {share:.0%} of answers come in the first token, which steering cannot "
        "reach, so a flat curve says nothing about the vector. Set steer_from = "
        '"last_prompt_token", or ask for the reasoning first.'
    )
    return [{"task": task.name, "kind": "first_token", "message": message}]
