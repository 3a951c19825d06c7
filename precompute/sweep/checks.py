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
from reasonscope.study import Settings, Study
from reasonscope.thoughts import THINK, opens_thought

_HELLO = [{"role": "user", "content": "Hello"}]


def longest_reply(study: Study, task: str) -> int:
    """The most tokens of a reply to this task, apart from a thought with its own budget."""
    return study.tasks[task].max_new_tokens or study.max_new_tokens


def starts_in_thought(card: ModelCard, study: Study) -> bool:
    """Whether the chat template opens a thought, so that each reply begins inside one."""
    return opens_thought(card.render(_HELLO, **study.chat_template))


def default_layer(card: ModelCard) -> int:
    """The layer that is steered unless one is named: 40% of the way up."""
    return round(0.4 * card.n_layers)


def check_layer(card: ModelCard, layer: int, key: str = "layer") -> None:
    """Refuse a layer that the model lacks. `key` is the setting that named it."""
    if layer not in range(card.n_layers):
        raise UserError(
            f"{key} = {layer} is out of range: {card.name} has {card.n_layers} layers. "
            f"Choose from 0 to {card.n_layers - 1}."
        )


def check_template(card: ModelCard, study: Settings) -> None:
    """Refuse template arguments or a [thinking] section that the model cannot take."""
    card.render(_HELLO)  # a template that refuses even this is named here
    for key in study.chat_template:
        if card.is_base_model:
            raise UserError(
                f"{card.name} has no chat template to take {key}: remove [chat_template]."
            )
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
    """Each prompt's tokens, by item and variant. An error names the item that caused it."""
    lengths = {}
    for item, variant in product(task.items, ("weak", "strong")):
        if messages := conversation(item, variant):
            with located(f"Task {task.name}, item {item.id} of {task.source}, {variant} prompt"):
                lengths[item.id, variant] = len(prompt_tokens(card, messages, template))
    return lengths


def check_context(
    card: ModelCard, task: str, lengths: dict[tuple[str, str], int], reply: int
) -> None:
    """Refuse a task whose longest prompt leaves no room for a reply of `reply` tokens."""
    (item, variant), length = max(lengths.items(), key=lambda entry: entry[1])
    if length + reply > card.context:
        raise UserError(
            f"Task {task}, item {item}: its {variant} prompt of {length:,} tokens and a reply of "
            f"{reply:,} do not fit the model's context of {card.context:,}. "
            "Shorten the prompt or lower max_new_tokens."
        )


def reply_room(study: Study, task: str) -> int:
    """The most tokens that may follow a prompt of this task, with any thought."""
    if study.tasks[task].readout == "likelihood":
        return 1  # its options are measured when they are encoded
    return longest_reply(study, task) + (study.thinking.budget or 0)
