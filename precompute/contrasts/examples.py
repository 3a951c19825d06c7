"""A contrast's examples, from lists of texts or from the rows of a table."""

import random
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from reasonscope.errors import UserError, located
from reasonscope.precompute.contrasts.held_out import HeldOut
from reasonscope.precompute.tasks.cells import chat_turn, listed_cell, listed_messages
from reasonscope.precompute.tasks.needs import training_records
from reasonscope.precompute.tasks.records import Record, cell_text, column_key, split_list
from reasonscope.precompute.tasks.splits import mark
from reasonscope.precompute.tasks.task import Conversation
from reasonscope.precompute.tasks.templates import fields, fill
from reasonscope.study import Study
from reasonscope.study.core import Contrast
from reasonscope.vectors.files import seen_text

PROMPT = "Tell me something."
SIDES = ("positive", "negative")
_WRITTEN_MESSAGES = re.compile(r"""(?s)\[\s*\{.*["']role["']\s*:""")

Spans = tuple[tuple[int, int], ...]


@dataclass(frozen=True)
class Example:
    """A prompt and the reply that the model is made to give, on one side of a contrast."""

    where: str  # for messages
    row: int  # examples from one row are resampled together
    messages: Conversation
    reply: str | None  # None where only the prompt is read
    spans: Spans | None = None  # the reply's characters that are read; None for all
    marks: tuple[str, ...] = ()  # of a table's row: what a task that asks it would know it by


@dataclass(frozen=True)
class Examples:
    """Both sides. If they are equally long, they pair up in order."""

    positive: list[Example]
    negative: list[Example]
    held_out: int = 0  # rows left out as dev or test questions
    unlabelled: int = 0  # rows left out as their spans mark only one side
    capped: bool = False

    @property
    def seen(self) -> str | None:
        """What a vector records of a table's rows, so that no task tests it on them."""
        marks = {mark for each in self.positive for mark in each.marks}
        return seen_text({"train": marks}) if marks else None


def read_examples(study: Study, contrast_name: str, held_out: HeldOut) -> Examples:
    """The examples of one of the study's contrasts, without the questions that are `held_out`."""
    contrast, name = study.contrasts[contrast_name], f"contrasts.{contrast_name}"
    if contrast.has_table:
        with located(name):
            examples = _from_table(study, contrast, held_out)
    else:
        examples = _from_lists(name, contrast, held_out)
    if not (examples.positive and examples.negative):
        raise UserError(
            f"Every row of {name} is a dev or test question of its tasks. Give it other rows."
            if examples.held_out
            else f"No reply in {name} has spans for both sides. Check the labels."
        )
    positive, negative = (
        sorted(repr((e.messages, e.reply, e.spans)) for e in side)
        for side in (examples.positive, examples.negative)
    )
    if positive == negative:
        raise UserError(f"{name} has the same texts on both sides. Change one of them.")
    return examples


def _from_lists(name: str, contrast: Contrast, held_out: HeldOut) -> Examples:
    sides = []
    for side in SIDES:
        prompts = _listed(getattr(contrast, f"{side}_prompt") or contrast.prompt or PROMPT)
        replies = _listed(getattr(contrast, side) or contrast.reply)
        if len({len(prompts), len(replies)} - {1}) > 1:
            raise UserError(f"{name} has {len(prompts)} {side} prompts for {len(replies)} replies.")
        sides.append(
            [
                Example(f"{side.title()} text {n + 1} in {name}", n, [chat_turn("user", p)], reply)
                for n, (p, reply) in enumerate(_cycled(prompts, replies))
            ]
        )
    asked = [e for side in sides for e in side] if contrast.positive_prompt else []
    leaked = {e.row for e in asked if e.messages[-1]["content"] in held_out}
    positive, negative = ([e for e in side if e.row not in leaked] for side in sides)
    return Examples(positive, negative, len(leaked))


def _listed(texts: Any) -> Sequence[Any]:
    return texts if isinstance(texts, tuple) else [texts]


def _cycled(*lists: Sequence[Any]) -> Iterator[tuple[Any, ...]]:
    """As `zip`, but the shorter lists start again until the longest ends."""
    for n in range(max(map(len, lists), default=1)):
        yield tuple(each[n % len(each)] for each in lists)


def _from_table(study: Study, contrast: Contrast, held_out: HeldOut) -> Examples:
    given = [getattr(contrast, f"{side}_prompt") or contrast.prompt for side in SIDES]
    replies: list[Any] = [contrast.reply] * 2
    if not contrast.spans and (contrast.positive or not contrast.positive_prompt):
        replies = [getattr(contrast, side) or f"{{{side}}}" for side in SIDES]
    columns = fields(*given, *replies) | {*filter(None, [contrast.spans])}
    if not columns:
        raise UserError("No text names a column of the table; add one as {name}.")
    records = training_records(study, contrast, columns, ())
    leaked = len(records)
    if contrast.tasks:
        records = training_records(study, contrast, columns, contrast.tasks)
    leaked -= len(records)
    # Any other column may be the question, which must not go unasked in silence.
    usual = "{prompt}" if records[0].cells.keys() - set(map(column_key, columns)) else PROMPT
    prompts = [prompt or usual for prompt in given]
    questions = [_question_column(records, prompt) for prompt in prompts]

    rows = []
    for n, record in enumerate(records):
        sides = [
            list(_side(record, n, *each, contrast))
            for each in zip(SIDES, prompts, replies, strict=True)
        ]
        # The task may hold the same question in another column, spelling or order of options.
        asked = [_question(record, *each) for each in zip(questions, sides, strict=True)]
        if any(question in held_out for question in asked):
            leaked += 1
        else:
            rows.append(list(_cycled(*sides)))
    labelled = [row for row in rows if all(example.spans != () for example in row[0])]
    # Whole rows are drawn at random, as a file is often sorted by topic or by answer.
    random.Random(study.seed).shuffle(labelled)
    drawn = [pair for row in labelled for pair in row]
    pairs = sorted(drawn[: contrast.max_pairs], key=lambda pair: pair[0].row)
    positive, negative = ([pair[side] for pair in pairs] for side in (0, 1))
    return Examples(positive, negative, leaked, len(rows) - len(labelled), len(drawn) > len(pairs))


def _question_column(records: Iterable[Record], prompt: str) -> str | None:
    """Of the columns that a prompt shows, the one that best tells the rows apart."""

    def variety(column: str) -> tuple[int, int]:
        texts = {record.text(column) for record in records}
        return len(texts), sum(map(len, texts))

    return max(sorted(fields(prompt)), key=variety, default=None)


def _question(record: Record, column: str | None, side: list[Example]) -> str:
    """What a row asks: its cell, without the template's words, or its last user message."""
    last = side[0].messages[-1]["content"]
    cell = record.text(column) if column else ""
    return cell if cell and cell in last else last


def _side(
    record: Record, row: int, side: str, prompt: str, reply: str | None, contrast: Contrast
) -> Iterator[Example]:
    """An example for each reply that the row lists on one side."""
    texts: Sequence[str | None] = [None]
    messages = []
    if reply is not None and (messages := _conversation(record, reply)):
        if (last := messages.pop())["role"] != "assistant":
            raise record.error(f"the {side} conversation must end with the assistant's reply")
        texts = [last["content"]]
    elif reply is not None:
        texts = _replies(record, reply, contrast)
    if not any(turn["role"] == "user" for turn in messages):
        asked = _conversation(record, prompt) or [chat_turn("user", fill(prompt, record.cells))]
        messages = asked + messages
    if messages[-1]["role"] == "assistant" or not messages[-1]["content"]:
        raise record.error(f"the {side} prompt must end with a user message that is not empty")
    cells = list(map(record.text, fields(prompt) & record.cells.keys()))
    asked_as = [cells] * any(cells) + [[messages[-1]["content"]]]
    marks = (*(mark(each, []) for each in asked_as), mark([], messages))
    for text in texts:
        spans = _spans(record, text or "", side, contrast) if contrast.spans else None
        yield Example(f"{record.where}, {side}", row, messages, text, spans, marks)


def _conversation(record: Record, template: str) -> Conversation:
    """The chat messages in the cell that a template names; none if its cells hold text."""
    for column in sorted(fields(template)):
        cell = record.cells.get(column)
        listed = isinstance(cell, list) and any(isinstance(part, dict) for part in cell)
        if listed or _WRITTEN_MESSAGES.match(record.text(column)):
            if not _is_one_field(template):
                raise record.error(f"{column!r} holds messages, so its template must be only that")
            return listed_messages(record, column)
        if column not in record.cells:
            raise record.error(f"there is no {column!r}; add it, or name another column")
        record.check(column)
    return []


def _replies(record: Record, template: str, contrast: Contrast) -> list[str]:
    """The template, filled with each of the answers that its cells list."""
    answers = {}
    for column in sorted(fields(template)):
        cell = record.cells[column]
        if contrast.spans and isinstance(cell, str) and _is_one_field(template):
            return [cell]  # tidying the text would move it under the spans' offsets
        if not isinstance(cell, list):
            cell = split_list(cell_text(cell), contrast.separator) if contrast.separator else [cell]
        answers[column] = list(filter(None, map(cell_text, cell))) or [""]
    rows = (dict(zip(answers, each, strict=True)) for each in _cycled(*answers.values()))
    return [fill(template, cells) for cells in rows]


def _is_one_field(template: str) -> bool:
    return {column_key(template.strip()[1:-1])} == fields(template)


def _spans(record: Record, reply: str, side: str, contrast: Contrast) -> Spans:
    """The characters of a reply that are labelled for one side, as starts and stops."""
    assert contrast.spans
    label, found, cursor = getattr(contrast, side), [], 0
    for each in listed_cell(record, contrast.spans) if record.text(contrast.spans) else ():
        span: dict[str, Any] = defaultdict(lambda: None, each if isinstance(each, dict) else {})
        start, stop, text = span["start"], span["end"], span["text"]
        if start is None and isinstance(text, str):
            # A text that recurs is looked for after the span before it.
            start = reply.find(text, cursor) if text in reply[cursor:] else reply.find(text)
            stop = start + len(text)
        whole = isinstance(start, int) and isinstance(stop, int)
        if not (span["label"] is not None and whole and 0 <= start < stop <= len(reply)):
            raise record.error(
                f'each span in {contrast.spans!r} needs a "label", and a "text" that is in the '
                'reply or a "start" and an "end" within it'
            )
        cursor = stop
        if column_key(cell_text(span["label"])) == column_key(label or str(contrast.positive)):
            found.append((start, stop))
    if label:
        return tuple(found)
    rest, cursor = [], 0
    for start, stop in [*sorted(found), (len(reply), len(reply))]:
        if reply[cursor:start].strip():
            rest.append((cursor, start))
        cursor = max(cursor, stop)
    return tuple(rest)
