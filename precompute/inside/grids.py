"""The grids of head patching: each head's effect, averaged over a task's items."""

from typing import Any

import numpy as np
import pandas as pd

from reasonscope.evidence import stats
from reasonscope.precompute.inside import head_means
from reasonscope.precompute.runtime.stage import Output
from reasonscope.precompute.tasks.stored import read_task
from reasonscope.store import Tables

_CONTROL_LAYER = -1  # The two controls are averaged with the heads, as cells of this layer.


def _effects(results: Tables, task: str) -> dict[tuple[str, str | None], pd.DataFrame]:
    """Each vector's effects, keyed by its name and by that of the vector subtracted, if any.

    A table has a row for each item and option, and a column for each layer and head.
    """
    effects = results.frame(
        """WITH own AS (FROM patched_replies WHERE task = $1 AND all_heads IS NOT NULL),
        cells AS (
            SELECT arm, item_id, layer, head, coalesce(leads, [effect]) AS figures
            FROM head_effects JOIN own USING (reply_id)
            UNION ALL SELECT arm, item_id, $2, 0, coalesce(all_heads_leads, [all_heads]) FROM own
            UNION ALL SELECT arm, item_id, $2, 1, coalesce(no_steering_leads, [no_steering])
            FROM own)
        SELECT arm, item_id, layer, head, unnest(figures) AS effect,
            generate_subscripts(figures, 1) - 1 AS option FROM cells""",
        [task, _CONTROL_LAYER],
    )
    found: dict[tuple[str, str | None], pd.DataFrame] = {
        (str(arm), None): own.pivot_table("effect", ["item_id", "option"], ["layer", "head"])
        for arm, own in effects.groupby("arm")
    }
    for arm in results.rows("FROM judged_vectors WHERE task = ? ORDER BY name", [task]):
        refined, parent = arm["name"], arm["parent"]
        if parent and (refined, None) in found and (parent, None) in found:
            found[refined, parent] = (found[refined, None] - found[parent, None]).dropna()
    return {key: table for key, table in found.items() if len(table)}


def grids(results: Tables, task: str) -> Output:
    """A task's grids: each vector's, and each refined vector's minus its parent's."""
    effects, every = _effects(results, task), read_task(results, task).items
    patched = {id for table in effects.values() for id, _ in table.index}
    items = {item.id: item for item in every if item.id in patched}
    options = any(item.options for item in items.values())
    preferred = head_means.preferences(every, list(items.values())) if options else {}
    tables: dict[str, list[Any]] = {"head_grids": [], "preference_grids": [], "head_questions": []}
    for (arm, minus), table in effects.items():
        if options:
            means = head_means.means(table, items, preferred)
        else:
            distance = stats.mean(table, [items[id].group for id, _ in table.index])
            means = {None: head_means.Mean(distance, len(table), False)}
        for preference, (mean, count, separated) in means.items():
            named = {"task": task, "arm": arm} | ({"preference": preference} if preference else {})
            cells = table.columns.to_frame(index=False).assign(
                **named, minus=minus, items=count, groups=mean.n
            )
            cells = cells.assign(effect=mean.value, low=mean.low, high=mean.high)
            # The controls' columns sort before those of the heads.
            all_heads, removed, *each = cells.replace([-np.inf, np.inf], None).to_dict("records")
            tables["preference_grids" if preference else "head_grids"] += each
            if options and minus is None:
                question = {"preference": preference, "separated": separated}
                controls = _control("all_heads", all_heads) | _control("no_steering", removed)
                tables["head_questions"].append(named | controls | question)
    tables["preferred_options"] = [
        {"task": task, "preference": preference, "item_id": id, "option": option}
        for preference, chosen in preferred.items()
        for id, option in chosen.items()
    ]
    return tables


def _control(name: str, cell: dict[Any, Any]) -> dict[str, float | None]:
    return {name: cell["effect"], f"{name}_low": cell["low"], f"{name}_high": cell["high"]}
