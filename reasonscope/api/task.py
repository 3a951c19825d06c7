"""A task, given in Python."""

import os
from pathlib import Path
from typing import Any

from reasonscope.api.tables import Table, as_json_lines
from reasonscope.study.files import validate
from reasonscope.study.tasks import TaskSpec


class Task:
    """What a model is asked: a table or a file's path, with the keys of a study's `[tasks.NAME]`.

    Puzzles, benchmarks and data sets need no table, as in `Task(puzzles="deductive")`. A vector is
    extracted from the task's own strong and weak prompts only with `extract=True`.
    """

    def __init__(
        self, table: Table | str | Path | None = None, name: str | None = None, **keys: Any
    ) -> None:
        self.rows: bytes | None = None  # a copy, so later changes to the table do not reach it
        if isinstance(table, str | os.PathLike):
            keys["file"] = table
        elif table is not None:
            self.rows, keys["file"] = as_json_lines(table), "task.jsonl"
        self.spec = validate(TaskSpec, {"extract": False} | keys, "Task")
        spec = self.spec
        stem = spec.file.stem if isinstance(spec.file, Path) else "task"
        dataset = spec.dataset and spec.dataset.rpartition("/")[2]
        self.name = name or spec.puzzles or spec.benchmark or dataset or stem

    def __repr__(self) -> str:
        return f"<Task {self.name!r}>"
