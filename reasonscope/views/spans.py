"""Which words steering made likelier."""

from typing import Any

import pandas as pd

from reasonscope.store import Results
from reasonscope.views.score_tables import trial_name

PHRASES_SHOWN = 10
HOW = (
    "Blue tokens became likelier under steering, and orange ones less likely. The underlined span "
    "has the largest total. Hover for a token's change in log-probability."
)


def vectors(run: Results, table: str = "spans") -> dict[str, list[str]]:
    """By task, the vectors that a table has rows for: its own first."""
    rows = run.rows(
        """SELECT task, list(arm ORDER BY NOT starts_with(arm, task), arm) AS arms
        FROM (SELECT DISTINCT task, arm FROM query_table(?)) JOIN tasks USING (task)
        GROUP BY task, position ORDER BY position""",
        [table],
    )
    return {row["task"]: row["arms"] for row in rows}


def phrases(run: Results, task: str, vector: str) -> pd.DataFrame:
    return run.frame(
        """SELECT phrase AS "Phrase", wins AS "Replies", total AS "Mean total shift",
            wins / (SELECT count(*) FROM spans WHERE task = $1 AND arm = $2) AS "Share of replies"
        FROM phrases WHERE task = $1 AND arm = $2
        ORDER BY wins DESC, total DESC, phrase LIMIT $3""",
        [task, vector, PHRASES_SHOWN],
    )


def replies(run: Results, task: str, vector: str, phrase: str | None, most: int) -> list[Any]:
    """Those with the largest totals, among the ones that a phrase wins if it is given."""
    return run.rows(
        """FROM spans WHERE task = $1 AND arm = $2 AND ($3::VARCHAR IS NULL OR lower(phrase) = $3)
        ORDER BY total DESC, item_id LIMIT $4""",
        [task, vector, phrase, most],
    )


def sentence(run: Results, task: str, vector: str) -> str:
    count = run.value("SELECT count(*) FROM spans WHERE task = ? AND arm = ?", [task, vector])
    top = next(iter(phrases(run, task, vector).to_dict("records")), None)
    steering = f"Steering with {trial_name(vector, task)}"
    if top is None:
        return f"{steering} made no phrase likelier in {count:,} replies"
    if top["Replies"] == 1 < count:
        return f"{steering} favours a different phrase in every reply"
    share = f"{top['Replies']:,} of {count:,} replies"
    return f"{steering} favours “{top['Phrase']}” most, in {share}"


def sentences(run: Results) -> list[str]:
    """For the report."""
    return [f"{sentence(run, task, arm)}." for task, arms in vectors(run).items() for arm in arms]
