"""Likelihood tasks: nothing is generated, and an arm's reply is its most probable option.

Each question is scored in all its arms at once, and the tables are built as columns, so that the
host does little for each reply.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from typing import Any

import numpy as np
import pyarrow as pa

from reasonscope.backend.analysis.likelihood import Question, arm_logprobs
from reasonscope.backend.model import ModelCard
from reasonscope.errors import located
from reasonscope.evidence.stats import Array
from reasonscope.precompute.runtime.stage import Output, Worker, number
from reasonscope.precompute.sweep.option_tokens import Asked, Encoded, encode, likelihood_edits
from reasonscope.precompute.sweep.readout import IMPOSSIBLE, exclusive
from reasonscope.precompute.sweep.replies import Cell
from reasonscope.precompute.tasks.task import Task
from reasonscope.vectors import UNSTEERED, Vector

MEASURES = ("probability", "mc1", "mc2", "accuracy_norm")
_CHARACTERS_A_PART, _MOST_ITEMS = 8192, 256
_hash = lru_cache(maxsize=2**13)(number)


@dataclass(frozen=True)
class OptionsRequest:
    """Some items of a likelihood task, to be scored under one vector or with none."""

    task: str
    split: str
    variant: str
    vector: Vector | None
    asked: dict[str, Asked]  # by item
    cells: list[Cell]
    chat_template: dict[str, Any]


def items_a_part(task: Task) -> int:
    """How many items a part holds. An arm's work grows with the length of the options."""
    lengths = [len("".join(item.options + item.also_right)) for item in task.items]
    return int(np.clip(_CHARACTERS_A_PART / np.mean(lengths), 1, _MOST_ITEMS))


def score_options(requests: Sequence[OptionsRequest], worker: Worker) -> list[Output]:
    """Each request's rows of `replies`, `scores`, `readouts` and `other_scores`."""
    card, n_cells = worker.card, 0
    cells, arms = defaultdict(list), defaultdict(list)  # by question: each cell's place and edits
    questions: dict[tuple[str, str, str], tuple[Asked, Encoded]] = {}
    for request in requests:
        edits = cache(partial(likelihood_edits, request.vector))
        for item, strength, _ in request.cells:
            if (key := (request.task, request.variant, item)) not in questions:
                with located(f"Task {request.task}, item {item}"):
                    asked = request.asked[item]
                    questions[key] = asked, encode(card, asked, request.chat_template)
            cells[key].append(n_cells)
            arms[key].append(edits(strength))
            n_cells += 1

    asking: list[Question] = []
    for key, (_, encoded) in questions.items():
        prompt, given, spacing = encoded.prompt, encoded.given, encoded.spacing
        if spacing:
            asking.append(Question(prompt[:-spacing], (), [prompt[-spacing:]], [()]))
        options = [reply[given:] for reply in encoded.replies]
        asking.append(Question(prompt, encoded.replies[0][:given], options, arms[key]))
    found = iter(arm_logprobs(worker.engine, asking))

    replies, measured = list[dict[str, Any]](), []
    for asked, encoded in questions.values():
        of_spacing = next(found).item() if encoded.spacing else 0.0
        columns = measures(next(found).astype(float), of_spacing, asked, encoded)
        measured.append(columns | {"reply": columns["best"] + len(replies)})
        replies += _replies(card, asked, encoded)
    order = np.concatenate(list(cells.values())).argsort()
    columns = {name: np.concatenate([each[name] for each in measured]) for name in measured[0]}
    values = columns.pop("logprobs")
    offsets = np.concatenate([[0], columns.pop("options").cumsum()])
    table = pa.Table.from_pylist(replies).take(columns.pop("reply"))
    for name, column in (columns | {"logprobs": pa.ListArray.from_arrays(offsets, values)}).items():
        table = table.append_column(name, pa.array(column))
    ends = np.cumsum([len(request.cells) for request in requests])
    own = zip(requests, np.split(order, ends[:-1]), strict=True)
    return [_tables(request, table.take(places), card) for request, places in own]


def measures(logprobs: Array, spacing: float, asked: Asked, encoded: Encoded) -> dict[str, Array]:
    """A question's figures in each arm, from the log-probabilities of its replies, [arm, reply].

    `spacing` is that of the white space that ends the prompt. MC1, MC2 and accuracy_norm are as in
    lm-evaluation-harness. In the others, an option does not count the longer ones that it begins.
    """
    n_options, gold = len(asked.options), asked.gold
    logprobs = np.nan_to_num(logprobs, nan=IMPOSSIBLE, neginf=IMPOSSIBLE)
    whole = logprobs[:, :n_options]
    own = exclusive(whole, encoded.replies[:n_options])
    by_character = (whole + spacing) / [max(1, len(option)) for option in asked.options]
    shares = _softmax(logprobs)
    answered = whole.max(1) > IMPOSSIBLE  # or steering made the model's numbers overflow
    return {
        "logprobs": own.flatten(),
        "options": np.full(len(own), n_options),
        "best": np.where(answered, own.argmax(1), n_options),
        "probability": answered * _softmax(own)[:, gold],
        "mc1": answered * (whole.argmax(1) == gold) * 1.0,
        "mc2": answered * np.minimum(1, shares[:, gold] + shares[:, n_options:].sum(1)),
        "accuracy_norm": answered * (by_character.argmax(1) == gold) * 1.0,
    }


def _softmax(logprobs: Array) -> Array:
    return np.exp(logprobs - np.logaddexp.reduce(logprobs, axis=1, keepdims=True))


def _replies(card: ModelCard, asked: Asked, encoded: Encoded) -> list[dict[str, Any]]:
    """What is stored of the reply that gives each option, and last of one that gives none."""
    rows: list[dict[str, Any]] = []
    for place, (option, tokens) in enumerate(zip(asked.options, encoded.replies, strict=False)):
        text = card.decode(tokens)
        rows.append(
            {"text": text, "tokens": tokens, "answer": option, "score": float(place == asked.gold)}
            | {"answer_start": max(0, len(text) - len(option)), "answer_stop": len(text)}
            | {"gold_option": asked.gold, "stated_option": place}
        )
    return [*rows, {"text": "", "tokens": [], "score": 0.0, "gold_option": asked.gold}]


def _tables(request: OptionsRequest, found: pa.Table, card: ModelCard) -> Output:
    """`found` has a row for each of the request's cells."""
    task, variant = request.task, request.variant
    arm = request.vector.name if request.vector else UNSTEERED
    items, strengths, samples = zip(*request.cells, strict=True)
    # Hashing each reply would take longer than a small model takes to score it.
    ids = np.array([_hash(task, item, variant) ^ _hash(arm, at) for item, at, _ in request.cells])
    same = {"model": card.name, "task": task, "split": request.split, "variant": variant}
    same |= {"arm": arm, "finish": "stop"}

    def table(*names: str, **others: Any) -> pa.Table:
        return pa.table({"reply_id": ids} | {name: found[name] for name in names} | others)

    constants = {name: pa.repeat(value, len(ids)) for name, value in same.items()}
    zeros = np.zeros(len(ids), np.int32)
    return {
        "replies": table(
            "text", "tokens", item_id=items, strength=strengths, sample=samples, **constants
        ),
        # The prefill is no reasoning of the model's, so nothing counts as coming before the answer.
        "scores": table("answer", "score", "answer_start", "answer_stop", first_answer=zeros),
        "readouts": table("gold_option", "stated_option", "logprobs", repetition=zeros * 0.0),
        "other_scores": pa.concat_tables(
            table(name=pa.repeat(name, len(ids)), score=found[name]) for name in MEASURES
        ),
    }
