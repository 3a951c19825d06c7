"""What the objectives "answer" and "preference" rank: a prompt's right and wrong replies."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

import numpy as np

from reasonscope.backend.model import ModelCard
from reasonscope.backend.rows import STEER_FROM, Span, Tokens
from reasonscope.backend.steering import part_of_reply
from reasonscope.backend.training.blocks import STOP, Example, Reply
from reasonscope.errors import UserError, located
from reasonscope.evidence.questions import FEWEST_ITEMS, TELLING, describe
from reasonscope.evidence.stats import Array
from reasonscope.precompute.contrasts.activations import tokenise
from reasonscope.precompute.contrasts.examples import Examples
from reasonscope.precompute.sweep import readout
from reasonscope.precompute.sweep.checks import starts_in_thought
from reasonscope.precompute.sweep.option_tokens import as_question, encode, likelihood_start
from reasonscope.precompute.sweep.tokens import prompt_tokens
from reasonscope.precompute.tasks.task import Item, Task
from reasonscope.store import Tables
from reasonscope.study import Study

DISTRACTORS = 2  # an open question's answer is ranked against those of the next items
COMMON = 0.1  # an open answer that is right on this share of the items counts as a label

_REPLIES = """
SELECT item_id, sample, tokens, thought_tokens, finish, score, first_answer FROM generations
WHERE task = ? AND split = ? AND variant = 'weak' AND arm = 'unsteered' AND sample <= ?
ORDER BY item_id, sample
"""


@dataclass(frozen=True)
class Ranked:
    """An example whose replies are its options, in one form or in several, form by form."""

    example: Example
    right: tuple[bool, ...]  # for each option
    traits: Array  # [option, trait]: what a preference could favour
    weight: float = 1.0  # of its right options' own likelihood

    @property
    def forms(self) -> int:
        """In how many forms the options are given."""
        return len(self.example.replies) // len(self.right)


def shuffled(examples: Sequence[Ranked], rng: np.random.Generator) -> list[Ranked]:
    """The same replies with labels that tell nothing of the true ones.

    Among the examples with one right answer, each option is made right about equally often.
    """
    found, turns = list(examples), dict[tuple[bool, ...], int]()
    for n in rng.permutation(len(found)):
        right = found[n].right
        turns[right] = turns.get(right, int(rng.integers(len(right)))) + 1
        found[n] = replace(found[n], right=tuple(np.roll(right, turns[right]).tolist()))
    return found


@dataclass(frozen=True)
class Steered:
    """Which positions of a reply a vector is added at."""

    steer_from: str
    part: str = "both"  # of a thinking model's reply

    def span(self, thought: int | None = None) -> Span:
        """The positions, in a reply whose thought has this many tokens or has not ended."""
        return part_of_reply(STEER_FROM[self.steer_from], self.part, thought) or Span(0, 0)

    def written(self, tokens: Tokens, finish: str, thought: int | None) -> Reply:
        """A reply that the model wrote, with its end if it reached one."""
        ended = thought if thought is not None and thought < len(tokens) else None
        return Reply([*tokens, *[STOP] * (finish == "stop")], 0, self.span(ended))


def answers(
    study: Study, results: Tables, task: Task, split: Any, at: Steered, card: ModelCard
) -> list[Ranked]:
    """Each item's options where a verdict reads them: after its unsteered reply and the cue.

    Where that reply answers at once, the options also stand as the reply itself.
    """
    items, spec = _with_options(task.split(split)), study.tasks[task.name]
    if task.readout == "likelihood":
        examples = [_scored(card, study, item, spec.prefill, at) for item in items]
    else:
        replies = {row["item_id"]: row for row in results.rows(_REPLIES, [task.name, split, 0])}
        thinking, by_id = starts_in_thought(card, study), {item.id: item for item in items}
        batch = readout.Batch(task.scorer, by_id, {}, None, None, {}, at.part, thinking)
        is_open = not task.scorer.code.has_options
        examples = [_cued(card, study, batch, replies[item.id], at, is_open) for item in items]
    # A behaviour that is to become rarer prefers every option but its target.
    wanted = spec.direction != "down"
    traits, weights = _traits(items, task), _balancing(items)
    return [
        Ranked(example, tuple((each == item.gold) == wanted for each in item.options), has, weight)
        for item, example, has, weight in zip(items, examples, traits, weights, strict=True)
    ]


def _with_options(items: Sequence[Item]) -> list[Item]:
    """Each open answer, unless it is common, is then about as often wrong as right."""
    found = []
    for n, item in enumerate(items):
        others = (items[(n + step + 1) % len(items)].gold for step in range(DISTRACTORS))
        wrong = dict.fromkeys(each for each in others if each not in item.references)
        found.append(item.model_copy(update={"options": item.options or (item.gold, *wrong)}))
    return found


def _scored(card: ModelCard, study: Study, item: Item, prefill: str, at: Steered) -> Example:
    with located(f"Item {item.id}"):
        encoded = encode(card, as_question(item, "weak", prefill), study.chat_template)
    span = STEER_FROM[likelihood_start(at.steer_from)]
    replies = _ended(encoded.replies[: len(item.options)])
    return Example(encoded.prompt, [Reply(each, encoded.given, span) for each in replies])


def _cued(
    card: ModelCard, study: Study, batch: readout.Batch, reply: Any, at: Steered, is_open: bool
) -> Example:
    item = batch.items[reply["item_id"]]
    prompt = prompt_tokens(card, item.weak, study.chat_template)
    kept, cue, spellings = readout.cut(card, batch, reply, len(prompt))
    span = at.span(reply["thought_tokens"] and min(reply["thought_tokens"], len(kept)))
    forms = [([*kept, *cue], spellings[: len(item.options)])]
    if not (kept or batch.thinking):
        forms.append(([], [card.encode_reply(option) for option in item.options]))
    replies = [
        Reply([*start, *option], len(start), span)
        for start, options in forms
        for option in _ended(options, is_open)
    ]
    return Example(prompt, replies)


def _ended(options: Sequence[Tokens], always: bool = False) -> list[Tokens]:
    """Options end the reply if one begins another, as "1" would otherwise count "12" too."""
    begins = any(len(a) < len(b) and a == b[: len(a)] for a in options for b in options)
    return [[*option, *[STOP] * (always or begins)] for option in options]


def _traits(items: Sequence[Item], task: Task) -> list[Array]:
    """Labels, positions and length, and the words that give the answer away on these items.

    Others could earn little, and each would cost a batch one item's worth of its signal.
    """
    if not task.scorer.code.has_options:
        counts, fewest = Counter(i.gold for i in items), max(FEWEST_ITEMS, COMMON * len(items))
        common = [gold for gold, count in counts.items() if count >= fewest]
        return [np.array([[x == gold for gold in common] for x in i.options]) for i in items]
    layouts = {(item.gold, item.options, item.places) for item in items}
    if task.behaviour and len(layouts) == 1 and not any(item.texts for item in items):
        # The behaviour is one answer, so taking out its place would leave nothing to learn.
        return [np.zeros((len(item.options), 0)) for item in items]
    listed = [item.model_dump() | {"swapped": None} for item in items]
    asked = describe(listed, behaviour=task.behaviour)
    has = np.dstack([asked.has, np.log1p(asked.lengths), asked.lengths]) * asked.offered[..., None]
    lead = has[np.arange(len(has)), asked.gold] - has.sum(1) / asked.offered.sum(1)[:, None]
    telling = np.abs(lead.sum(0)) > TELLING * np.sqrt((lead**2).sum(0)) + 1e-9
    # Every model prefers short options, and a blind vector could lower the loss by undoing that.
    always = [*(trait.kind in ("label", "position") for trait in asked.traits), False, True]
    return [
        own[: len(item.options), telling | always] for own, item in zip(has, items, strict=True)
    ]


def _balancing(items: Sequence[Item]) -> list[float]:
    """Weights under which each right answer counts the same, however common it is."""
    counts = Counter(item.gold for item in items)
    return [len(items) / len(counts) / counts[item.gold] for item in items]


def best_and_worst(
    study: Study,
    results: Tables,
    task: Task,
    split: Any,
    at: Steered,
    card: ModelCard,
    samples: int,
) -> list[Ranked]:
    """For each item whose unsteered replies differ in score, the best of them and the worst."""
    rows = results.rows(_REPLIES, [task.name, split, samples - 1])
    scored = (row for row in rows if row["score"] is not None)
    by_item = {item: list(own) for item, own in groupby(scored, lambda row: row["item_id"])}
    wanted, found = study.tasks[task.name].direction != "down", []
    for item in task.split(split):
        own = sorted(by_item.get(item.id, ()), key=lambda row: -row["score"])
        if own and own[0]["score"] > own[-1]["score"]:
            pair = [
                at.written(r["tokens"], r["finish"], r["thought_tokens"]) for r in (own[0], own[-1])
            ]
            example = Example(prompt_tokens(card, item.weak, study.chat_template), pair)
            found.append(Ranked(example, (wanted, not wanted), np.zeros((2, 0))))
    return found


def check_pairs(examples: Examples, part: str) -> None:
    """Refuse a contrast that gives no preferences, or whose replies lack the steered `part`."""
    pairs = zip(examples.positive, examples.negative, strict=False)
    if len(examples.positive) != len(examples.negative) or any(
        a.messages != b.messages or a.reply is None or a.spans for a, b in pairs
    ):
        raise UserError("its contrast must give pairs of whole replies to one prompt")
    if part == "answer":
        raise UserError("a contrast's replies are steered whole; remove thinking.steer")


def contrasting(
    examples: Examples, study: Study, at: Steered, card: ModelCard
) -> tuple[list[Ranked], list[Ranked]]:
    """A contrast's pairs for training, and those of every fifth row for dev, in a seeded order."""
    count = len(examples.positive)
    readings = tokenise(card, examples, "mean", study.chat_template)
    rng = np.random.default_rng(study.seed)
    held = set(rng.permutation(sorted({each.row for each in examples.positive}))[::5].tolist())
    train, dev = list[Ranked](), list[Ranked]()
    for n in rng.permutation(count):
        replies = [Reply(readings[side].reply, 0, at.span()) for side in (n, count + n)]
        ranked = Ranked(Example(readings[n].prompt, replies), (True, False), np.zeros((2, 0)))
        (dev if examples.positive[n].row in held else train).append(ranked)
    return train, dev
