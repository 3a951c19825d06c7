"""What each arm did to the score, and what a reader must know before trusting that."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from reasonscope.evidence import stats
from reasonscope.precompute.runtime.stage import card_of
from reasonscope.precompute.tasks.task import Task
from reasonscope.store import Tables
from reasonscope.study import Study
from reasonscope.vectors import UNSTEERED, Vector

FIRST_TOKEN_SHARE = 0.5  # A note is left if more of the answers than this are in the first token.

_ARM = "task, split, variant, arm, strength, decoding"

# A row for each arm, with lists over its items. Decimals make sums independent of row order.
_NEW_ARMS = f"""
WITH by_item AS (
    SELECT {_ARM}, item_id, avg(score::DECIMAL(18, 12)) AS score, count(*) AS replies,
        count(answer) AS parsed, count(*) FILTER (finish = 'length') AS cut
    FROM generations WHERE task = ? AND split <> 'train' GROUP BY ALL
), grown AS (
    SELECT {_ARM}, count(*) AS items FROM by_item GROUP BY ALL
    EXCEPT SELECT {_ARM}, items FROM effects
)
SELECT a.task, a.split, a.variant, a.arm, a.strength, a.decoding,
    (a.task, a.arm, a.strength) IN (SELECT task, arm, strength FROM choices) AS chosen,
    sum(a.parsed) / sum(a.replies) AS parse_rate,
    sum(a.cut) / sum(a.replies) AS cut_off,
    list(a.score ORDER BY position) AS scores,
    list(b.score ORDER BY position) AS baseline,
    list(group_id ORDER BY position) AS groups
FROM (FROM by_item SEMI JOIN grown USING ({_ARM})) a
JOIN items USING (task, item_id)
LEFT JOIN (FROM by_item WHERE arm = '{UNSTEERED}') b
    ON (b.task, b.item_id, b.decoding) = (a.task, a.item_id, a.decoding)
    AND b.variant = replace(a.variant, 'strong', 'weak')
GROUP BY a.task, a.split, a.variant, a.arm, a.strength, a.decoding
ORDER BY a.task, a.split, a.variant, a.arm, a.strength, a.decoding
"""


def effect_rows(results: Tables, task: str) -> list[dict[str, Any]]:
    """Rows of `effects` for a task's arms that have new dev or test items since they got theirs."""
    return [_effect(**arm) for arm in results.rows(_NEW_ARMS, [task])]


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


def first_token_notes(
    study: Study, results: Tables, task: Task, tried: Sequence[Vector]
) -> list[dict[str, str]]:
    """A note if most of a task's answers come before any of the `tried` vectors can act."""
    noted = results.column("SELECT task FROM notes WHERE kind = 'first_token'")
    reached = all(vector.steer_from != "generated" for vector in tried)
    # A continuous scorer such as METEOR reads the whole reply, and steering reaches most of that.
    if reached or task.name in noted or task.scorer.code.continuous:
        return []
    rows = results.rows(
        """SELECT tokens[1] AS token, answer_start AS start, count(*) AS n FROM generations
        WHERE task = ? AND arm = ? AND variant = 'weak' AND answer IS NOT NULL GROUP BY ALL""",
        [task.name, UNSTEERED],
    )
    card, located = card_of(study), [row for row in rows if row["start"] is not None]
    first = sum(row["n"] for row in located if row["start"] < len(card.decode([row["token"]])))
    if (share := first / max(1, sum(row["n"] for row in rows))) <= FIRST_TOKEN_SHARE:
        return []
    message = (
        f"On {task.name}, {share:.0%} of answers come in the first token, which steering cannot "
        "reach, so a flat curve says nothing about the vector. Set steer_from = "
        '"last_prompt_token", or ask for the reasoning first.'
    )
    return [{"task": task.name, "kind": "first_token", "message": message}]
