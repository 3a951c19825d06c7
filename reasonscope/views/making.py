"""How a run was made: its stages, and the splits of its tasks."""

import pandas as pd

from reasonscope.store import Results
from reasonscope.views.exhibit import Exhibit

_STAGES = {"stage": "Stage", "state": "State", "seconds": "Seconds", "tokens": "Tokens run"}
_SPLITS = """SELECT task AS "Task", source AS "Source", count(*) FILTER (split = 'train') "Train",
    count(*) FILTER (split = 'dev') AS "Dev", count(*) FILTER (split = 'test') AS "Test",
    count(*) FILTER (split = 'extra') AS "Extra", split_note AS "Splits"
FROM tasks t JOIN items USING (task) GROUP BY task, source, split_note, t.position
ORDER BY t.position"""


def stages(run: Results) -> Exhibit:
    """Returns each stage's state and cost, with the command that resumes the run."""
    table = pd.DataFrame(run.stages(), columns=list(_STAGES)).rename(columns=_STAGES)
    about = run.run
    return Exhibit(
        "stages",
        f"{(table['State'] == 'done').sum()} of {len(table)} stages are done",
        f"Pages fill in as stages finish. To compute or resume this run: {about['command']}",
        table,
        note=f"Revision: {about['revision'] or 'none'}. Hardware: {about['hardware'] or 'none'}. "
        f"Published {about['published']:%Y-%m-%d %H:%M} UTC.",
        formats={"Seconds": ",.1f", "Tokens run": ","},
    )


def splits(run: Results) -> Exhibit:
    """Returns the number of items in each split of each task."""
    return Exhibit("tasks", "Tasks", "The number of items in each split.", run.frame(_SPLITS))
