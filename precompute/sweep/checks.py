"""Whether a study suits its model: its layers, its chat template and the length of its prompts."""

import re
from itertools import product
from typing import Any

from reasonscope.backend.model import ModelCard
from reasonscope.backend.steering import end_of_thought
from reasonscope.errors import UserError, located
from reasonscope.precompute.sweep.tokens import prompt_tokens
from reasonscope.precompute.sweep.variants import conversation
from reasonscope.precompute.tasks.task import Task
from reasonscope.study import Study
from reasonscope.thoughts import THINK, opens_thought

_HELLO = [{"role": "user", "content": "Hello"}]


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
