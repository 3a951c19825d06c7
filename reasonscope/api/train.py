"""The arguments of `Model.train` as the keys of a study, so that both train alike."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from reasonscope.api.study_file import distinct
from reasonscope.api.tables import Table, as_json_lines
from reasonscope.api.task import Task
from reasonscope.errors import UserError
from reasonscope.study.core import Contrast
from reasonscope.study.trained import Trained
from reasonscope.vectors import layer_numbers


def training_study(
    source: Task | Table | str | Path,
    layer: int | Iterable[int] | str | None,
    name: str | None,
    keys: dict[str, Any],
) -> tuple[str, list[Task], dict[str, Any]]:
    """Returns the vector's name, the study's tasks, and its other keys.

    A table's rows that are dev or test questions of the `tasks` among the keys are left out.
    """
    for key in keys.keys() & {"task", "contrast", "strengths", "examples", "trained", "contrasts"}:
        raise UserError(f"{key} plays no part in training a vector. Leave it out.")
    rest, given = dict(keys), keys.get("tasks", ())
    rest.pop("tasks", None)
    tasks = [given] if isinstance(given, Task) else list(given)
    if tasks and isinstance(source, Task):
        raise UserError("tasks is for a table of pairs. Give the tasks to `judge` instead.")
    if not all(isinstance(each, Task) for each in tasks):
        raise UserError("Give tasks as reasonscope.Task objects.")
    tasks = [source] if isinstance(source, Task) else tasks
    *names, name, pairs = distinct([*(each.name for each in tasks), name or "trained", "pairs"])

    section = {key: rest.pop(key) for key in keys.keys() & Trained.model_fields.keys() - {"tasks"}}
    for key, layers in (("layer", layer), ("layers", section.pop("layers", None))):
        if layers is not None:
            section[key] = layers if isinstance(layers, str) else layer_numbers(layers)
    if isinstance(source, Task):
        return name, tasks, rest | {"trained": {name: section | {"task": names[0]}}}
    contrast = {key: rest.pop(key) for key in rest.keys() & Contrast.model_fields.keys()}
    table = source if isinstance(source, str | os.PathLike) else as_json_lines(source)
    rest["contrasts"] = {pairs: contrast | {"file": table, "tasks": names}}
    return name, tasks, rest | {"trained": {name: section | {"contrast": pairs}}}
