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

_ARM = "task, split, variant, arm, strength"


def _new_arms(table: str, scored: str, kind: str, more: str = "") -> str:
    """A query for the arms that have more scored items than `table` knows, with lists over those.

    The column `kind` of the replies in `scored` tells an arm's rows apart. `more` adds columns.
    """
    arm = f"{_ARM}, {kind}"
    # Decimals make sums independent of row order.
    return f"""
    WITH by_item AS (
        SELECT {arm}, item_id, avg(score::DECIMAL(18, 12)) AS score, count(*) AS replies,
            count(answer) AS parsed, count(*) FILTER (finish = 'length') AS cut
        FROM {scored} WHERE task = ? AND split IN ('dev', 'test', 'extra') AND score IS NOT NULL
        GROUP BY ALL
    ), grown AS (
        SELECT {arm}, count(*) AS items FROM by_item GROUP BY ALL
        EXCEPT SELECT {arm}, items FROM {table}
    ), unsteered AS (
        SELECT item_id, {kind}, variant AS compared, score AS baseline
        FROM by_item WHERE arm = '{UNSTEERED}'
    )
    SELECT {arm}, {more}
        list(score ORDER BY position) AS scores,
        list(baseline ORDER BY position) AS baseline,
        list(group_id ORDER BY position) AS groups
    FROM (
        SELECT *, replace(variant, 'strong', 'weak') AS compared
        FROM by_item SEMI JOIN grown USING ({arm})
    ) JOIN items USING (task, split, item_id) LEFT JOIN unsteered USING (item_id, {kind}, compared)
    GROUP BY {arm} ORDER BY {arm}
    """


_MAIN = _new_arms(
    "effects",
    "generations",
    "decoding",
    """(task, arm, strength) IN (SELECT (task, arm, strength) FROM choices) AS chosen,
    sum(parsed) / sum(replies) AS parse_rate, sum(cut) / sum(replies) AS cut_off,""",
)
_OTHER = _new_arms(
    "other_effects",
    """(SELECT *, NULL AS answer FROM replies JOIN other_scores USING (reply_id)
    WHERE sample = 0)""",
    "name",
)


def effect_tables(results: Tables, task: str) -> dict[str, list[dict[str, Any]]]:
    """Return the new rows of `effects` and `other_effects` for a task, by the table's name.

    An arm gets a row when it has gained dev or test items. Replies without a score are left out.
    """
    others = [_effect(**arm) for arm in results.rows(_OTHER, [task])]
    return {"effects": _main_effects(results, task), "other_effects": others}


def _main_effects(results: Tables, task: str) -> list[dict[str, Any]]:
    rows = []
    for arm in results.rows(_MAIN, [task]):
        rows.append(row := _effect(**arm))
        if row["parse_rate"]:
            row["parsed_score"] = row["score"] / row["parse_rate"]
        if "delta" in row:
            change = np.array(arm["scores"], float) - np.array(arm["baseline"], float)
            row |= {"fixed": int((change > 0).sum()), "broken": int((change < 0).sum())}
    return rows


def _effect(
    scores: list[float], baseline: list[float | None], groups: list[str], **arm: Any
) -> dict[str, Any]:
    new, old = np.array(scores, float), np.array(baseline, float)
    mean = stats.mean(new, groups, stats.SHARE)
    arm |= {"items": len(new), "score": mean.value, "score_low": mean.low, "score_high": mean.high}
    is_baseline = arm["arm"] == UNSTEERED and arm["variant"] != "strong"
    if is_baseline or np.isnan(old).all():
        return arm
    delta = stats.difference(new, old, groups, stats.SHARE)
    arm |= {"delta": delta.value, "delta_low": delta.low, "delta_high": delta.high}
    return arm | {"p": delta.p()}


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
