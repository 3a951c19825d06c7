"""A likelihood task's question as tokens: its prompt, its replies, and where steering acts."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, NamedTuple

from reasonscope.backend.analysis.likelihood import split_shared
from reasonscope.backend.model import ModelCard
from reasonscope.backend.rows import Edit, Row, Tokens
from reasonscope.backend.steering import steering_edits
from reasonscope.errors import UserError
from reasonscope.precompute.sweep.tokens import prompt_tokens
from reasonscope.precompute.sweep.variants import as_asked, conversation
from reasonscope.precompute.tasks.task import Conversation, Item
from reasonscope.thoughts import THINK, opens_thought
from reasonscope.vectors import Vector

_OPENING = tuple("([{<\"'*")  # no space follows these
_TAIL = 64  # characters of a prompt, more than any token that its reply could merge with


class Asked(NamedTuple):
    """An item of a likelihood task in one variant."""

    messages: Conversation
    prefill: str
    options: tuple[str, ...]
    gold: int  # its place among the options
    also_right: tuple[str, ...]


@dataclass(frozen=True)
class Encoded:
    """A prompt and a reply for each option, and then one for each further true answer."""

    prompt: Tokens
    replies: list[Tokens]  # each is the prefill and an option
    given: int  # how many tokens of each reply are the prefill's alone, and so are not scored
    spacing: int  # how many tokens of white space end the prompt, just before an option


def as_question(item: Item, variant: str, prefill: str) -> Asked:
    """The item as this variant asks it."""
    shown, messages = as_asked(item, variant), conversation(item, variant) or []
    return Asked(
        messages, prefill, shown.options, shown.options.index(shown.gold), shown.also_right
    )


def likelihood_start(steer_from: str) -> str:
    """Where steering begins on a likelihood task, whose first token is often all that it scores."""
    return "last_prompt_token" if steer_from == "generated" else steer_from


def likelihood_edits(vector: Vector | None, strength: float) -> tuple[Edit, ...]:
    """A vector's edits on a likelihood task, where they begin by the last prompt token."""
    if vector and (start := likelihood_start(vector.steer_from)) != vector.steer_from:
        vector = replace(vector, steer_from=start)
    return steering_edits(vector, strength)


def likelihood_row(
    card: ModelCard,
    asked: Asked,
    template: dict[str, Any],
    tokens: Tokens,
    vector: Vector | None,
    strength: float,
) -> Row:
    """A row that forces a stored reply's `tokens`, with the prompt and edits that scored it."""
    prompt = encode(card, asked, template).prompt
    return Row(prompt, tokens, edits=likelihood_edits(vector, strength))


def encode(card: ModelCard, asked: Asked, template: dict[str, Any]) -> Encoded:
    """The tokens of a question. They are remembered, as every stage asks the same items."""
    return _encode(card, json.dumps([asked, template]))


@lru_cache(maxsize=2**13)
def _encode(card: ModelCard, key: str) -> Encoded:
    """Each option is encoded with the text before it, since the two may merge into one token."""
    (messages, prefill, options, _, also_right), template = json.loads(key)
    tail = card.render(messages, **template)[-_TAIL:]
    context = tail + _before_answer(card, json.dumps(template), bool(prefill))
    start = _joined(context, prefill) if card.is_base_model else context + prefill
    spaced = card.is_base_model or prefill
    texts = [_joined(start, each) if spaced else start + each for each in (*options, *also_right)]
    wholes = [card.encode(text) for text in texts]

    # White space before an option is scored with it, as in lm-evaluation-harness.
    ends = {text: card.encode(text) for text in {tail, context, start.rstrip()}}
    kept, cut, scored = (_shared(ends[text], wholes) for text in (tail, context, start.rstrip()))
    prompt = prompt_tokens(card, messages, template)
    prompt = [*prompt[: len(prompt) - len(ends[tail]) + kept], *wholes[0][kept:cut]]
    if len(prompt) + (longest := max(map(len, wholes)) - cut) > card.context:
        raise UserError(
            f"its prompt of {len(prompt):,} tokens and an option of {longest:,} do not fit the "
            f"model's context of {card.context:,}. Shorten the prompt."
        )
    spacing = min(max(0, cut - scored), len(prompt) - 1)
    return Encoded(prompt, [whole[cut:] for whole in wholes], max(0, scored - cut), spacing)


def _joined(left: str, right: str) -> str:
    """Two texts with a space between, unless there is one or the first ends in an opening mark."""
    tight = left[-1:].isspace() or left.endswith(_OPENING) or not right[:1].strip()
    return left + right if tight else f"{left} {right}"


def _shared(start: Tokens, wholes: Sequence[Tokens]) -> int:
    """How many tokens of `start` begin every whole text, and leave each a token of its own."""
    return len(split_shared([[*start, 0], *wholes])[0])  # 0 stands for any token after `start`


@lru_cache(maxsize=16)
def _before_answer(card: ModelCard, template: str, prefilled: bool) -> str:
    """What the chat template writes between a prompt and its answer, such as an empty thought."""
    if card.is_base_model:
        return ""
    answer = "A sample reply"
    exchange = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": answer}]
    prompt, whole = (card.render(exchange[:n], **json.loads(template)) for n in (1, 2))
    if opens_thought(prompt):
        return THINK.closing
    between = whole.partition(answer)[0][len(prompt) :] if whole.startswith(prompt) else ""
    return between if prefilled or between.strip() else ""
