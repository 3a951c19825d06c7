"""Load the tasks, and check the study against the model before any weights load."""

import json
import re
from dataclasses import asdict
from itertools import product
from typing import Any

from reasonscope.backend.model import ModelCard
from reasonscope.backend.steering import end_of_thought
from reasonscope.errors import UserError, located
from reasonscope.precompute.runtime.stage import Part, Plan, Stage, Worker, card_of
from reasonscope.precompute.sweep.replies import conversation
from reasonscope.precompute.sweep.tokens import prompt_tokens
from reasonscope.precompute.tasks.load import load_task
from reasonscope.precompute.tasks.task import Item, Scorer, Task
from reasonscope.store import Tables
from reasonscope.study import Study
from reasonscope.thoughts import THINK, opens_thought

_HELLO = [{"role": "user", "content": "Hello"}]


def load_tasks(study: Study) -> dict[str, Task]:
    return {
        name: load_task(name, spec, seed=study.seed, limit=study.limit)
        for name, spec in study.tasks.items()
    }


def read_task(results: Tables, name: str) -> Task:
    """As this stage stored it."""
    [row] = results.rows("FROM tasks WHERE task = ?", [name])
    items = results.column("SELECT item FROM items WHERE task = ? ORDER BY position", [name])
    return Task(
        name=name,
        items=[Item.model_validate_json(item) for item in items],
        scorer=Scorer(**json.loads(row["scorer"])),
        hashes=json.loads(row["hashes"]),
        **{key: row[key] for key in ("source", "split_note", "extracts", "behaviour", "floor")},
    )


def longest_reply(study: Study, task: str) -> int:
    return study.tasks[task].max_new_tokens or study.max_new_tokens


def starts_in_thought(card: ModelCard, study: Study) -> bool:
    return opens_thought(card.render(_HELLO, **study.chat_template))


def check_layer(card: ModelCard, layer: int, key: str = "layer") -> None:
    if layer >= card.n_layers:
        raise UserError(
            f"{key} = {layer} is out of range: {card.name} has {card.n_layers} layers. "
            f"Choose from 0 to {card.n_layers - 1}."
        )


def check(study: Study) -> None:
    card = card_of(study)
    for layer in study.layers:
        check_layer(card, layer)
    check_template(card, study)


def check_template(card: ModelCard, study: Study) -> None:
    card.render(_HELLO)  # names a missing template
    for key in study.chat_template:
        if not re.search(rf"\b{re.escape(key)}\b", card.tokenizer.get_chat_template()):
            raise UserError(
                f"The chat template of {card.name} takes no argument {key}. "
                "Correct it in [chat_template], or remove it."
            )
    if study.thinking.separate:
        end_of_thought(card)
        if card.render(_HELLO, **study.chat_template).rstrip().endswith(THINK.ends):
            raise UserError(
                "The chat template's arguments turn thinking off. "
                "Turn it on in [chat_template], or remove the [thinking] section."
            )


def prompt_lengths(
    card: ModelCard, task: Task, template: dict[str, Any]
) -> dict[tuple[str, str], int]:
    """In tokens, by item and variant. A prompt that the model cannot take is named."""
    lengths = {}
    for item, variant in product(task.items, ("weak", "strong")):
        if messages := conversation(item, variant):
            with located(f"Task {task.name}, item {item.id} of {task.source}, {variant} prompt"):
                lengths[item.id, variant] = len(prompt_tokens(card, messages, template))
    return lengths


def check_context(
    card: ModelCard, task: str, lengths: dict[tuple[str, str], int], reply: int
) -> None:
    (item, variant), length = max(lengths.items(), key=lambda entry: entry[1])
    if length + reply > card.context:
        raise UserError(
            f"Task {task}, item {item}: its {variant} prompt of {length:,} tokens and a reply of "
            f"{reply:,} do not fit the model's context of {card.context:,}. "
            "Shorten the prompt or lower max_new_tokens."
        )


def reply_room(study: Study, task: str) -> int:
    return longest_reply(study, task) + (study.thinking.budget or 0)


def store_task(inputs: tuple[int, Task, dict[str, Any], int], worker: Worker) -> dict[str, Any]:
    position, task, template, reply = inputs
    check_context(worker.card, task.name, prompt_lengths(worker.card, task, template), reply)
    about = {
        "position": position,
        "task": task.name,
        "source": task.source,
        "scoring": task.scorer.kind,
        "scorer": json.dumps(asdict(task.scorer)),
        "hashes": json.dumps(task.hashes),
        "split_note": task.split_note,
        "extracts": task.extracts,
        "behaviour": task.behaviour,
        "floor": task.floor,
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
    yield [
        Part(
            store_task, (position, task, study.chat_template, reply_room(study, name)), study.model
        )
        for position, (name, task) in enumerate(load_tasks(study).items())
    ]


STAGE = Stage("items", plan, check=check)
