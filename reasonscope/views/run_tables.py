"""A run as a whole: its verdicts in one line, and how it was made."""

from collections import Counter

import pandas as pd

from reasonscope.evidence import verdict
from reasonscope.store import Results


def tally(verdicts: list[str]) -> str:
    counts = Counter(verdicts).most_common()
    if len(counts) == 1:
        subject = "The verdict" if len(verdicts) == 1 else f"Each of the {len(verdicts)} verdicts"
        return f"{subject} is “{verdicts[0]}”"
    parts = [f"{count} say{'s' * (count == 1)} “{label}”" for label, count in counts]
    return f"Of {len(verdicts)} verdicts, {', '.join(parts)}"


def legend(verdicts: list[str]) -> str:
    """What the verdicts that occur mean."""
    found = [label for label in verdict.MEANINGS if label in verdicts]
    return " ".join(f"{label.capitalize()}: {verdict.MEANINGS[label]}." for label in found)


def stages(run: Results) -> pd.DataFrame:
    return run.frame(
        """SELECT stage AS "Stage", state AS "State", seconds AS "Seconds", tokens AS "Tokens run"
        FROM stages ORDER BY position"""
    )


def splits(run: Results) -> pd.DataFrame:
    return run.frame(
        """SELECT task AS "Task", source AS "Source", count(*) FILTER (split = 'train') AS "Train",
            count(*) FILTER (split = 'dev') AS "Dev", count(*) FILTER (split = 'test') AS "Test",
            count(*) FILTER (split = 'extra') AS "Extra",
            split_note AS "Splits"
        FROM tasks t JOIN items USING (task) GROUP BY task, source, split_note, t.position
        ORDER BY t.position"""
    )
