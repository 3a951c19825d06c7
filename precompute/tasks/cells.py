"""Read one cell as a text, a list, a question's right answers or a conversation."""

import ast
import json
import re
from typing import Any

from reasonscope.precompute.scorers import Scorer
from reasonscope.precompute.scorers.parsing.numbers import plain_number
from reasonscope.precompute.tasks.cell_formats import Formatted
from reasonscope.precompute.tasks.records import Record, cell_text, column_key, split_list
from reasonscope.precompute.tasks.task import Conversation

_ROLES = ("system", "developer", "user", "assistant")
_QUOTED_LIST = re.compile(r"""(?s)\[\s*(?:["'].*["'],?\s*)?\]""")


def filled_text(record: Record, column: str) -> str:
    """A cell's text, which may not be empty."""
    if text := record.text(column):
        return text
    raise record.error(f"the {column!r} cell is empty; fill it in or delete the row")


def listed_texts(record: Record, column: str, separator: str | None = None) -> list[str]:
    """The items of a list in a cell, none of which may be nested."""
    items = listed_cell(record, column, separator)
    Record(record.where, {column_key(column): items}).check(column)
    return [cell_text(item) for item in items]


def without_working(answer: str) -> str:
    """What follows the "####" that ends a worked solution, as in GSM8K; or else the whole text."""
    return answer.rpartition("####")[2].strip()


def right_answers(
    record: Record, column: str, scorer: Scorer, separator: str | None = None
) -> tuple[str, ...]:
    """Return the right answers in a row's cell, each checked by `scorer`.

    Text counts as a list only with a `separator`, or if its items are quoted or are numbers.
    """
    cell, numbers = record.cells[column_key(column)], scorer.numeric
    if numbers and isinstance(cell, Formatted):
        return (plain_number(cell) or _gold(record, cell_text(cell.value), scorer),)
    text = filled_text(record, column)
    if numbers and not isinstance(cell, list) and (last := without_working(text)) != text:
        return (_gold(record, last, scorer),)
    if (
        separator
        or isinstance(cell, list)
        or _QUOTED_LIST.fullmatch(text)
        or (numbers and (text.startswith("[") or "|" in text))
    ):
        answers = [answer for answer in listed_texts(record, column, separator) if answer]
    elif re.fullmatch(r"[^|(\[{]+(?:\|[^|(\[{]+)+", text):
        raise record.error(
            f"{text[:40]!r} may be one answer or several; "
            'write it as a list: ["x | y"] for one, or ["x", "y"] for either'
        )
    else:
        answers = [text]
    if not answers:
        raise record.error(f"the {column!r} cell lists no answer; fill it in or delete the row")
    return tuple(dict.fromkeys(_gold(record, each, scorer) for each in answers))


def listed_messages(record: Record, column: str) -> Conversation:
    """The messages that a cell lists."""
    turns = listed_cell(record, column)
    if not turns or not all(
        isinstance(turn, dict)
        and turn.get("role") in _ROLES
        and isinstance(turn.get("content"), str)
        for turn in turns
    ):
        raise record.error(
            f'{column!r} must list messages like {{"role": "user", "content": "..."}}, '
            f"with roles from {', '.join(_ROLES)}"
        )
    if any(turn["role"] == "user" and not turn["content"].strip() for turn in turns):
        raise record.error(f"a user message in {column!r} is empty; fill it in or delete the row")
    return [chat_turn(turn["role"], turn["content"]) for turn in turns]


def chat_turn(role: str, *paragraphs: str) -> dict[str, str]:
    """A message of one or more paragraphs."""
    return {"role": role, "content": "\n\n".join(paragraphs)}


def listed_cell(record: Record, column: str, separator: str | None = None) -> list[Any]:
    """A list, or one written in a cell: as JSON, as Python prints it, or with a separator or |."""
    value = record.cells.get(column_key(column))
    if isinstance(value, list):
        return value
    text = filled_text(record, column)
    if separator and not _QUOTED_LIST.fullmatch(text):
        return split_list(text, separator)
    if not text.startswith("["):
        return text.split("|" if "|" in text else "\n")
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        # NumPy prints no commas, and Python would join its strings into one.
        python = not re.search(r"""['"]\s+['"]""", text)
        try:
            value = ast.literal_eval(text) if python else None
        except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            value = None
    if not isinstance(value, list):
        raise record.error(f'the {column!r} cell is not a list; write it as JSON: ["x", "y"]')
    return value


def _gold(record: Record, gold: str, scorer: Scorer) -> str:
    if scorer.numeric and record.semicolons and re.fullmatch(r"\D*[1-9]\d{0,2}[.,]\d{3}\D*", gold):
        raise record.error(
            f"{gold!r} may hold a decimal mark or a thousands mark; "
            "write it like 1200 or 1.2000, or save the file with commas"
        )
    try:
        return scorer.read_gold(gold)
    except ValueError as error:
        raise record.error(str(error)) from None
