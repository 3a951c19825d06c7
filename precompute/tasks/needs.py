"""What the rest of a study needs of a task's rows: dev for its choices, and train for contrasts."""

import filecmp
from collections.abc import Collection
from itertools import chain
from pathlib import Path

from reasonscope.errors import UserError, located
from reasonscope.precompute.tasks.load import held_out
from reasonscope.precompute.tasks.records import Record
from reasonscope.precompute.tasks.sources import locate, read_table
from reasonscope.study import Study
from reasonscope.study.tasks import TableKeys, TaskSpec


def task_spec(study: Study, name: str) -> TaskSpec:
    """Return a task's settings, with `dev = 0` if they leave it open and nothing is chosen.

    Raises a UserError if they say `dev = 0` and something must be chosen.
    """
    spec, choice = study.tasks[name], _choice(study, name)
    if choice and spec.dev == 0:
        raise UserError(
            f"Task {name} has dev = 0, but dev must choose {choice}; give only one, or remove dev"
        )
    return spec if choice or spec.dev else spec.model_copy(update={"dev": 0})


def lends_train(study: Study, name: str) -> bool:
    """Return whether a vector is trained on this task, or a contrast is made from its table."""
    if any(trained.task == name for trained in study.trained.values()):
        return True
    tables = [contrast for contrast in study.contrasts.values() if name in contrast.tasks]
    with located(f"Task {name}"):
        return any(_share_a_file(table, study.tasks[name]) for table in tables)


def training_records(
    study: Study, table: TableKeys, columns: Collection[str], tasks: Collection[str]
) -> list[Record]:
    """Return the rows of a contrast's `table` that its vector may be fitted to.

    These are its train split, or all rows if it has none, without those that ask a dev or test
    question of the named `tasks`. `columns` may be dotted paths, such as a template's `fields`.
    """
    held = {
        name: held_out(
            task_spec(study, name), study.seed, lends_train(study, name), study.judge_of(name)
        )
        for name in tasks
        if study.tasks[name].has_table
    }
    source = read_table(table, columns, [*chain(*(asking for asking, _ in held.values()))])
    records = [row for row in source.records if row.split == "train"] or source.records
    for name, (asking, questions) in held.items():
        records = [row for row in records if tuple(map(row.text, asking)) not in questions]
        if not records:
            raise UserError(
                f"Every row of {source.title} is a dev or test item of the task {name}; "
                "fit the vector to other rows"
            )
    return records


def _choice(study: Study, name: str) -> str | None:
    """What this task's dev items must choose, if anything."""
    several_layers = len(study.layers) > 1
    if study.tasks[name].extract and (several_layers or len(study.strengths) > 1):
        return f"the strength or layer of {name}"
    for vector, contrast in study.contrasts.items():
        strengths = contrast.strengths or study.strengths
        if name in contrast.tasks and (len(strengths) > 1 or _several(contrast.layer)):
            return f"the strength or layer of {vector}"
    for vector, trained in study.trained.items():
        if name == trained.task:
            return f"when to stop training {vector}"
        if name in study.tasks_of_trained(vector) and len(trained.strengths) > 1:
            return f"the strength of {vector}"
    for vector, file in study.vectors.items():
        # A file may record that it ablates, but only one that says so here is known to.
        usual = len(study.strengths) > 1 or file.scale == "own"
        several = len(file.strengths) > 1 if file.strengths else usual and file.mode != "ablate"
        if (file.tasks is None or name in file.tasks) and (several or _several(file.layer)):
            return f"the strength or layer of {vector}"
    return None


def _several(layers: int | tuple[int, ...] | str | None) -> bool:
    return layers == "all" or (isinstance(layers, tuple) and len(set(layers)) > 1)


def _share_a_file(one: TableKeys, other: TableKeys) -> bool:
    """Whether two tables hold the same file, or copies of one."""
    if not (one.has_table and other.has_table):
        return False
    ours, theirs = ([*filter(Path.is_file, chain(*locate(t)[1].values()))] for t in (one, other))
    return any(filecmp.cmp(a, b, shallow=False) for a in ours for b in theirs)
