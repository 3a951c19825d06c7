"""Load the tasks, and check the study against the model before any weights load."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, partial
from typing import Any

from reasonscope.errors import located
from reasonscope.precompute.runtime.stage import Part, Plan, Stage, Worker, card_of
from reasonscope.precompute.scorers import SCORERS
from reasonscope.precompute.sweep.checks import (
    check_context,
    check_layer,
    check_template,
    prompt_lengths,
    reply_room,
)
from reasonscope.precompute.tasks.load import load_task
from reasonscope.precompute.tasks.needs import lends_train, task_spec
from reasonscope.precompute.tasks.task import SPLITS, Seen, Task
from reasonscope.store import Tables
from reasonscope.study import Study
from reasonscope.vectors.files import read_seen

_kept = ContextVar[tuple[Study, Callable[[], dict[str, Task]]] | None]("kept", default=None)


@contextmanager
def reading_once(study: Study) -> Iterator[None]:
    """Meanwhile, the study's tasks are read only once, so every stage sees the same rows."""
    before = _kept.set((study, cache(partial(_read_tasks, study))))
    try:
        yield
    finally:
        _kept.reset(before)


def load_tasks(study: Study) -> dict[str, Task]:
    """Return the study's tasks by name, read and checked.

    No task chooses or tests on a question that one of the study's vectors was made from.
    """
    kept = _kept.get()
    return dict(kept[1]()) if kept and kept[0] is study else _read_tasks(study)


def _read_tasks(study: Study) -> dict[str, Task]:
    trained = {each.task for each in study.trained.values()}

    def load(name: str, *met: Seen) -> Task:
        seen: Seen = {s: frozenset().union(*(each.get(s, ()) for each in met)) for s in SPLITS}
        settings = study.seed, study.limit, lends_train(study, name), study.judge_of(name)
        return load_task(name, task_spec(study, name), *settings, name in trained, seen)

    def met(name: str) -> list[Seen]:
        return [*imported, *(task.seen for task in sources.values() if task.name != name)]

    imported = [read_seen(each.file) for each in study.vectors.values()]
    sources = {name: load(name, *imported) for name in study.tasks if name in trained}
    if len(sources) > 1:  # A capped dev split takes new rows in place of another's train rows.
        sources = {name: load(name, *met(name)) for name in sources}
    return {
        name: sources[name] if list(sources) == [name] else load(name, *met(name))
        for name in study.tasks
    }


def check(study: Study) -> None:
    """Raise a UserError for an unknown scorer or layer, or for a choice with no dev items."""
    for name, spec in study.tasks.items():
        task_spec(study, name)
        if spec.scorer and not study.judge_of(name):
            with located(f"Task {name}"):
                SCORERS[spec.scorer]
    card = card_of(study)
    for layer in study.layers:
        check_layer(card, layer)
    check_template(card, study)


def store_task(inputs: tuple[int, Task, dict[str, Any], int], worker: Worker) -> dict[str, Any]:
    """Return a task's rows of `tasks` and `items`, once its prompts are known to fit the model.

    The inputs are its position in the study, the task, the chat template's settings, and the most
    tokens of a reply.
    """
    position, task, template, reply_tokens = inputs
    check_context(worker.card, task.name, prompt_lengths(worker.card, task, template), reply_tokens)
    about = {
        "position": position,
        "task": task.name,
        "source": task.source,
        "scoring": task.scorer.kind,
        "scorer": json.dumps(task.scorer.settings()),
        "hashes": json.dumps(task.hashes),
        "split_note": task.split_note,
        "extracts": task.extracts,
        "behaviour": task.behaviour,
        "floor": task.floor,
        "readout": task.readout,
    }
    items = [
        {
            "task": task.name,
            "item_id": item.id,
            "split": item.split,
            "gold": item.gold,
            "group_id": item.group,
            "position": index,
            "options": item.options,
            "prompt": item.weak[-1]["content"],
            "item": item.model_dump_json(),
        }
        for index, item in enumerate(task.items)
    ]
    return {"tasks": [about], "items": items}


def plan(study: Study, results: Tables) -> Plan:
    """Yield one round, with a part that stores each task."""
    yield [
        Part(
            store_task, (position, task, study.chat_template, reply_room(study, name)), study.model
        )
        for position, (name, task) in enumerate(load_tasks(study).items())
    ]


STAGE = Stage("items", plan, check=check)
