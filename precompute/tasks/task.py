"""Items, tasks, and the one way to score a reply."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Literal

from pydantic import BaseModel, ConfigDict

from reasonscope.precompute.scorers.open_answers import (
    number_statements,
    plain_number,
    plain_text,
    text_statements,
)
from reasonscope.precompute.scorers.options import choice_statements, with_dashes
from reasonscope.precompute.scorers.statements import Statement, sentences, settle
from reasonscope.precompute.scorers.typography import normal, normalise
from reasonscope.study.tasks import Scoring
from reasonscope.thoughts import split_thought

Split = Literal["train", "dev", "test", "extra"]  # a verdict may draw extra test puzzles
SPLITS: tuple[Split, ...] = ("train", "dev", "test")
Conversation = list[dict[str, str]]
MATCH, NO_MATCH = "match", "no match"  # the answers of a pattern task
_normal_prompt = lru_cache(maxsize=1024)(normal)  # every arm of an item asks


class Item(BaseModel):
    """One question, as plain data."""

    model_config = ConfigDict(frozen=True)

    id: str
    split: Split
    group: str  # items of a group share a split, and are resampled together
    gold: str  # one of `options` if there are any; for a behaviour, the answer that shows it
    aliases: tuple[str, ...] = ()  # of an open question: other right answers beside `gold`
    options: tuple[str, ...] = ()
    texts: tuple[str, ...] = ()  # what each option stands for, where options are only labels
    weak: Conversation
    strong: Conversation | None = None
    places: tuple[int, ...] = ()  # where the prompt shows each option, from 0; empty if unknown
    # The same question with its options moved, if the prompt lets us move them.
    # Its `options[i]` means what this item's `options[i]` means.
    swapped: "Item | None" = None
    crossed: Conversation | None = None  # its options under another item's question

    @property
    def references(self) -> tuple[str, ...]:
        """Every answer that is right."""
        return (self.gold, *self.aliases)


@dataclass(frozen=True, slots=True)
class Grade:
    """What a reply answered. Offsets count characters of the whole reply, thought included."""

    answer: str | None = None
    span: tuple[int, int] | None = None  # the answer that counts
    first: int | None = None  # where the first statement of any answer begins
    score: float = 0.0


@dataclass(frozen=True)
class Scorer:
    """Scores from 0 to 1. A strong reply at `success` and a weak one under `failure` pair."""

    kind: Scoring
    pattern: str | None = None
    cue: str = "Answer:"  # followed by a space and an option
    success: float = 1.0
    failure: float = 1.0

    def grade(self, reply: str, item: Item, thinking: bool = False, cut_off: bool = False) -> Grade:
        """`thinking`: the prompt opened a thought. `cut_off`: the reply hit its length limit."""
        parts = split_thought(reply, thinking)
        written, at = reply[parts.start : parts.stop], parts.start
        text, origins = normalise(with_dashes(written, item.options, item.texts))
        score, stated, statements, early = 0.0, None, [], None
        if self.kind not in ("pattern", "meteor"):
            statements = list(self._statements(text, item, cut_off))
            if stated := settle(text, statements):
                stated, score = self._mark(stated, item)
            early = self._first_in_thought(reply[:at], item) if at else None
        elif text.strip():
            # A pattern may be after the typography itself, so the text as written comes first.
            if self.pattern and re.search(self.pattern, written, re.IGNORECASE):
                text, origins = written, range(len(written) + 1)
            score, stated = self._match(text) if self.pattern else _best_sentence(text, item)
            statements = [stated] if stated else []
        first = min((at + origins[each.begins] for each in statements), default=None)
        first = first if early is None else early
        if stated is None:
            return Grade(first=first)
        start, stop = (at + origins[offset] for offset in stated.span)
        return Grade(stated.answer, (start, stop) if stated.span[1] else None, first, score)

    def lead_in(self, kept: str, thinking: bool = False) -> str:
        """What to append to the start of a reply so that an answer comes next."""
        if markers := split_thought(kept, thinking).unfinished:
            return markers.closing + self.cue
        return self.cue if not kept or kept.endswith(("\n", "<|message|>")) else f"\n{self.cue}"

    def _mark(self, stated: Statement, item: Item) -> tuple[Statement, float]:
        """The score; and an alias of an exact answer becomes the answer that it is a name for."""
        if self.kind == "choice":
            return stated, float(stated.answer == item.gold)
        if self.kind == "number":
            return stated, float(stated.answer in map(plain_number, item.references))
        if stated.answer in [plain_text(reference) for reference in item.references]:
            return replace(stated, answer=plain_text(item.gold)), 1.0
        return stated, 0.0

    def _first_in_thought(self, thought: str, item: Item) -> int | None:
        text, origins = normalise(thought)
        early = next(self._statements(text, item, cut_off=True), None)
        return origins[early.begins] if early else None

    def _statements(self, text: str, item: Item, cut_off: bool) -> Iterator[Statement]:
        prompt = _normal_prompt("\n".join(t["content"] for t in (*item.weak, *(item.strong or ()))))
        if self.kind == "choice":
            return choice_statements(text, item.options, item.texts, prompt, cut_off)
        if self.kind == "number":
            return number_statements(text, prompt, cut_off)
        return text_statements(text, cut_off)

    def _match(self, text: str) -> tuple[float, Statement]:
        if found := re.search(self.pattern or "", text, re.IGNORECASE):
            return 1.0, Statement(MATCH, found.start(), found.span())
        return 0.0, Statement(NO_MATCH, len(text), (0, 0))


def _best_sentence(text: str, item: Item) -> tuple[float, Statement | None]:
    from reasonscope.precompute.scorers.meteor import meteor  # NLTK takes a second to import

    scored = [
        (meteor(reference, text[start:stop]), Statement(text[start:stop], start, (start, stop)))
        for start, stop in sentences(text)[-3:]
        for reference in item.references
    ]
    return max(scored, key=lambda pair: pair[0], default=(0.0, None))


@dataclass(frozen=True)
class Task:
    """A task's items, in a seeded order in which the first n of a split are a fair sample."""

    name: str
    items: list[Item]
    scorer: Scorer
    source: str  # for people: "JustLogic", "cases.csv", "generated deductive puzzles"
    hashes: dict[str, str]  # sha256 by file name
    split_note: str  # one sentence on where the splits came from
    extracts: bool  # whether a vector is extracted from it
    behaviour: bool = False  # the score measures a behaviour, not correctness
    floor: float | None = None  # METEOR only: the test score of a reply with no content

    def split(self, name: Split) -> list[Item]:
        return [item for item in self.items if item.split == name]
