"""First guesses at what a table's columns mean. Each follows from the choices made before it."""

import re
from collections.abc import Iterable, Sequence
from typing import Literal

from reasonscope.study.previews import Column, Table
from reasonscope.study.tasks import SPLIT_NAMES

# What an answer is: one of some fixed labels, one of the row's own choices, the right text beside
# wrong ones, or else the name of the scorer of an open answer.
Kind = Literal["labels", "choices", "wrong", "number", "exact", "meteor"]

_ANSWER = (
    *("answer matching behaviou?r", "answer ?key", "(correct|best|right|gold) (answer|option)"),
    *("gold( label)?", "label", "answer", "target", "correct", "answers", "solution", "output"),
    *("chosen", "positive", r"(?!.*(not|wrong|incorrect|\.)).*(answer|label).*"),
)
_QUESTION = (
    *("question", r"(.*\.)?stem", "prompt", "input", "query", "problem", "instruction"),
    *(".*question.*", "hypothesis", "claim", "statement", "sentence", "text"),
)
_CONTEXT = ("context", "passage", "paragraph", "premise", "story", "article", "support", "facts")
_CHOICE = r"((option|choice|answer|ans|ending|hyp|sol|op) ?[a-j\d]|[a-j])"
_CHOICES = (r"(.*\.)?(choices|options|endings)(\.text)?",)
_WRONG = ".*(incorrect|wrong|distractor).*"
_NEGATIVE = (".*not matching.*", "rejected", "negative", _WRONG)
_SHORT_ANSWER = 40  # characters
_MOST_LABELS = 10


def answer(table: Table) -> str:
    """Returns the column that holds the answer."""
    columns = [column for column in table.columns if not _fits(column.name, _CHOICE)]
    labelled = [column for column in columns if labels(table, column.name) and not _splits(column)]
    return _first(columns, _ANSWER) or (labelled or table.columns)[-1].name


def is_behaviour(answer: str) -> bool:
    """Whether a column's name says that its answer shows a behaviour, and is not the right one."""
    return bool(re.search("behaviou?r", answer, re.IGNORECASE))


def kind(table: Table, answer: str) -> Kind:
    """Returns what sort of answer this column holds."""
    if choices(table, answer):
        return "choices"
    if wrong(table, answer):
        return "wrong"
    if labels(table, answer):
        return "labels"
    column = table.column(answer)
    if column.kind == "number":
        return "number"
    return "exact" if column.length <= _SHORT_ANSWER else "meteor"


def labels(table: Table, answer: str) -> list[str]:
    """Returns a column's few different answers, with "(A)" as A. None if they hardly repeat."""
    column = table.column(answer)
    bare = (re.sub(r"^\((\w)\)$", r"\1", value) for value in column.values)
    found = list({value.casefold(): value for value in bare}.values())
    most = len(found) if _lettered(found) else min(_MOST_LABELS, table.rows // 2)
    fits = 2 <= len(found) <= most and column.kind != "list" and "," not in "".join(found)
    usual = sorted(found, key=lambda label: label.casefold() not in ("yes", "true"))
    return usual if fits else []


def choices(table: Table, answer: str) -> list[str]:
    """Returns the columns with the texts of a row's options, or the one column that lists them."""
    others = _others(table, answer)
    lists = [column for column in others if column.kind == "list" or column.separator]
    several = [column.name for column in others if _fits(column.name, _CHOICE)]
    if one := _first(lists, _CHOICES):
        return [one]
    # Columns called a and b beside a sum are the question, not its options.
    picked = bool(table.column(answer).values) or len(several) > 2
    return several if len(several) > 1 and picked else []


def in_order(choices: Sequence[str]) -> list[str]:
    """Returns columns such as B and A in the order of their names, to which answers refer."""
    named = all(_fits(name, _CHOICE) for name in choices)
    return sorted(choices, key=lambda name: name[-1].casefold()) if named else list(choices)


def own_labels(table: Table, choices: Sequence[str]) -> str | None:
    """Returns the column that lists a label for each choice, as choices.label does in ARC."""
    beside = {re.sub(r"\.text$", ".label", name) for name in choices} - set(choices)
    return next((column.name for column in table.columns if column.name in beside), None)


def wrong(table: Table, answer: str) -> list[str]:
    """Returns the columns with wrong answers."""
    return [column.name for column in _others(table, answer) if _fits(column.name, _WRONG)]


def separator(table: Table, columns: Sequence[str]) -> str:
    """Returns what stands between the items, if these columns are one that lists them as text."""
    only = table.column(columns[0]) if len(columns) == 1 else None
    return (only.separator or "") if only and only.kind == "text" else ""


def index_from(table: Table, answer: str) -> int | None:
    """Returns the number of the first option, if the answers look like positions."""
    values = table.column(answer).values
    for first in (0, 1):
        if values and values == [str(first + n) for n in range(len(values))]:
            return first
    return None


def conversation(table: Table, answer: str) -> str | None:
    """Returns the column with whole conversations, if there is one."""
    return next((c.name for c in _others(table, answer) if c.kind == "messages"), None)


def question(table: Table, used: Sequence[str]) -> str:
    """Returns a template that asks a row's question, from the columns that are not `used`."""
    free = [c for c in _others(table, *used) if c.in_prompts and c.kind != "messages"]
    if not (texts := [column for column in free if column.kind == "text"]):
        return "\n".join(f"{column.name}: {{{column.name}}}" for column in free)
    asked = _first(texts, _QUESTION) or max(texts, key=lambda column: column.length).name
    context = _first([column for column in texts if column.name != asked], _CONTEXT)
    return "\n\n".join(f"{{{name}}}" for name in (context, asked) if name)


def instruction(kind: Kind, labels: Sequence[str], written: bool) -> str:
    """Returns what follows the question in a prompt. `written` says that replies are generated."""
    if kind == "choices" or (kind == "wrong" and written):
        return "{choices}"
    if kind == "labels" and not _lettered(labels):  # letters are listed by the question itself
        return "Answer {options}."
    return "Answer with just the number." if kind == "number" else ""


def prefill(table: Table, answer: str, kind: Kind) -> str:
    """Returns how a reply starts before its option."""
    values = table.column(answer).values
    if kind == "labels" and values and all(value.startswith("(") for value in values):
        return "("
    return "Answer:" if kind == "choices" else ""


def split(table: Table) -> str | None:
    """Returns the column that says train, dev or test."""
    return next((column.name for column in table.columns if _splits(column)), None)


def negative(table: Table, positive: str) -> str | None:
    """Returns the column with the replies that a vector should lead away from."""
    return _first(_others(table, positive), _NEGATIVE)


def _splits(column: Column) -> bool:
    return bool(column.values) and all(value.casefold() in SPLIT_NAMES for value in column.values)


def _lettered(labels: Sequence[str]) -> bool:
    return all(len(label) == 1 and label.isalpha() for label in labels)


def _others(table: Table, *names: str) -> list[Column]:
    return [column for column in table.columns if column.name not in names]


def _fits(name: str, pattern: str) -> bool:
    return bool(re.fullmatch(pattern, re.sub(r"[\s_-]+", " ", name), re.IGNORECASE))


def _first(columns: Sequence[Column], patterns: Iterable[str]) -> str | None:
    """The column that fits the earliest pattern."""
    return next((c.name for pattern in patterns for c in columns if _fits(c.name, pattern)), None)
