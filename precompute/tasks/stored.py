"""A task, read back from the tables that hold it."""

import json
from collections.abc import Sequence

from reasonscope.precompute.scorers.grader import Grader
from reasonscope.precompute.tasks.task import Item, Task
from reasonscope.store import Tables


def read_task(results: Tables, name: str) -> Task:
    """Return the task of this name, as the items stage stored it in `results`."""
    [row] = results.rows("FROM tasks WHERE task = ?", [name])
    items = results.column("SELECT item FROM items WHERE task = ? ORDER BY position", [name])
    return Task(
        name=name,
        items=[Item.model_validate_json(item) for item in items],
        scorer=Grader(**json.loads(row["scorer"])),
        hashes=json.loads(row["hashes"]),
        **{
            key: row[key]
            for key in ("source", "split_note", "extracts", "behaviour", "floor", "readout")
        },
    )


def read_categories(
    results: Tables, name: str, splits: Sequence[str], columns: Sequence[str]
) -> dict[str, list[str]]:
    """Return, for each of a task's `by` columns, the cells of these splits' items in order."""
    sql = "SELECT item FROM items WHERE task = ? AND split IN ? ORDER BY position"
    items = [json.loads(item)["categories"] for item in results.column(sql, [name, list(splits)])]
    return {column: [item[column] for item in items] for column in columns}
