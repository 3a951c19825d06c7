"""A puzzle as a model's prompt, and as a forced choice among its candidate rules."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from reasonscope.backend.analysis.likelihood import split_shared
from reasonscope.backend.model import ModelCard
from reasonscope.backend.rows import Row, Span, Tokens
from reasonscope.precompute.bias.ontology import Puzzle
from reasonscope.thoughts import HARMONY, THINK, opens_thought

Template = dict[str, Any]  # the chat template's arguments


@dataclass(frozen=True)
class Choice:
    """A puzzle's prompt and candidate rules, as tokens."""

    # The reply is the start that all rules share, such as "Every". It is read at its last
    # position, whose next token names the kind and so decides the answer.
    row: Row
    options: list[Tokens]  # the rest of each rule, the parent's first

    def margin(self, logits: Tensor) -> Tensor:
        """The parent's lead over the best child, given the deciding logits, [..., vocab]."""
        firsts = logits[..., [option[0] for option in self.options]].float()
        return firsts[..., 0] - firsts[..., 1:].amax(-1)


def render(card: ModelCard, puzzle: Puzzle, template: Template) -> tuple[str, list[int]]:
    """The text that the model is given for a puzzle, and its tokens."""
    messages = [{"role": "user", "content": puzzle.prompt}]
    return card.render(messages, **template), card.prompt(messages, **template)


def as_choice(card: ModelCard, puzzle: Puzzle, template: Template) -> Choice:
    """The puzzle as a forced choice. A model that would think first goes straight to its answer."""
    # Qwen3 and SmolLM3 have a switch for thinking. Other models need their thought closed.
    text, prompt = render(card, puzzle, template | {"enable_thinking": False})
    if opens_thought(text):
        prompt = card.encode(text + THINK.closing)
    elif not card.is_base_model and len(card.encode(HARMONY.opens)) == 1:
        prompt = card.encode(text + HARMONY.closing[HARMONY.closing.index(HARMONY.opens) :])
    rules = [puzzle.say(rule).removesuffix(".") for rule in puzzle.candidates]
    cue, options = split_shared([card.encode_reply(rule) for rule in rules])
    return Choice(Row(prompt, cue, read=Span(len(cue) - 1)), options)
