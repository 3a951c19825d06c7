"""Which words steering made likelier."""

from functools import partial
from typing import Any

from reasonscope.evidence.phrases import LONGEST
from reasonscope.store import Results
from reasonscope.views import charts
from reasonscope.views.exhibit import Exhibit
from reasonscope.views.scores import trial_name

PHRASES_SHOWN = 10
HOW = (
    "Blue tokens became likelier under steering, and orange ones less likely. The underlined span "
    "has the largest total. Hover for a token's change in log-probability."
)


def vectors(run: Results, table: str = "judged_arms") -> dict[str, list[str]]:
    """Returns, by task, the vectors that a table has rows for, with the task's own first."""
    rows = run.rows(
        """SELECT task, list(arm ORDER BY coalesce(parent, arm) <> task, arm) AS arms
        FROM (SELECT DISTINCT task, arm FROM query_table(?)) JOIN tasks USING (task)
        LEFT JOIN (SELECT name, parent FROM judged_vectors) ON name = arm
        GROUP BY task, position ORDER BY position""",
        [table],
    )
    return {row["task"]: row["arms"] for row in rows}


def wordy(run: Results) -> dict[str, list[str]]:
    """Returns, by task, the vectors with spans whose usual reply is longer than one phrase."""
    rows = run.rows(
        """SELECT task, list(arm ORDER BY arm) AS arms
        FROM (SELECT task, arm FROM spans GROUP BY ALL HAVING median(len(pieces)) > ?)
        JOIN tasks USING (task) GROUP BY task, position ORDER BY position""",
        [LONGEST],
    )
    return {row["task"]: row["arms"] for row in rows}


def judged(run: Results) -> list[tuple[str, str]]:
    """Returns each judged vector on each of its tasks, as the task and the vector's name."""
    return [(task, vector) for task, own in vectors(run).items() for vector in own]


def why_none(run: Results, task: str, vector: str) -> str | None:
    """Returns why a judged vector has no spans on a task, or None if it has some."""
    if vector in vectors(run, "spans").get(task, ()):
        return None
    return f"{vector} has no spans on {task}. {run.missing('spans') or 'Its replies are empty.'}"


def phrases(run: Results, task: str, vector: str) -> Exhibit:
    """Returns the phrases that gain most in the most replies. Its table may be empty."""
    count = run.value("SELECT count(*) FROM spans WHERE task = ? AND arm = ?", [task, vector])
    table = run.frame(
        """SELECT phrase AS "Phrase", wins AS "Replies", total AS "Mean total shift",
            wins / ? AS "Share of replies"
        FROM phrases WHERE task = ? AND arm = ? ORDER BY wins DESC, total DESC, phrase LIMIT ?""",
        [count, task, vector, PHRASES_SHOWN],
    )
    if table.empty:
        found = f"made no phrase likelier in {count:,} replies"
    elif (wins := table["Replies"][0]) == 1 < count:
        found = "favours a different phrase in every reply"
    else:
        found = f"favours “{table['Phrase'][0]}” most, in {wins:,} of {count:,} replies"
    bars = partial(charts.intervals, table, "Phrase", "Share of replies")
    return Exhibit(
        "phrases",
        f"Steering with {trial_name(run, vector, task)} {found}",
        f"A reply's phrase is the run of at most {LONGEST} tokens whose log-probability steering "
        "raised most. Click a bar for its replies.",
        table,
        partial(bars, value_format=".0%", pick=True),
        f"{run.run['model']}, greedy test replies at the strength chosen on dev.",
    )


def items(run: Results, task: str, vector: str, phrase: str | None) -> list[str]:
    """Returns the ids of the items with a span, or with this phrase, the largest total first."""
    return run.column(
        """SELECT item_id FROM spans
        WHERE task = $1 AND arm = $2 AND ($3::VARCHAR IS NULL OR lower(phrase) = $3)
        ORDER BY total DESC, item_id""",
        [task, vector, phrase],
    )


def replies(run: Results, task: str, vector: str, item_ids: list[str]) -> list[Any]:
    """Returns the rows of `spans` for these items, in the order of `items`."""
    sql = "FROM spans WHERE task = ? AND arm = ? AND item_id IN ? ORDER BY total DESC, item_id"
    return run.rows(sql, [task, vector, item_ids])


def sentences(run: Results) -> list[str]:
    """Returns, for a report, the title of each vector's phrases, or why it has none."""
    arms = [] if run.missing("spans") else judged(run)
    return [why_none(run, *arm) or f"{phrases(run, *arm).title}." for arm in arms]
