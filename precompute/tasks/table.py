"""Turn a table's rows into items. Puzzles and benchmarks come through here too."""

import ast
import hashlib
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from string import ascii_uppercase
from typing import Any

from reasonscope.errors import UserError
from reasonscope.precompute.tasks.moving import (
    Listing,
    bare,
    find_listing,
    places_of_words,
    refer_to_each_other,
    rotated,
    singles_out,
    steps_for,
)
from reasonscope.precompute.tasks.open_answers import plain_number
from reasonscope.precompute.tasks.records import Record, cell_text, column_key
from reasonscope.precompute.tasks.splits import Unit
from reasonscope.precompute.tasks.task import MATCH, SPLITS, Conversation, Item, Split
from reasonscope.study.tasks import TaskSpec

Names = tuple[str, ...]  # of a row's options: their labels, or their texts

# {{...}} is literal, {name} is a column, and other braces, as in JSON or \boxed{}, are just text.
_FIELD = re.compile(r"\{\{([^{}]*)\}\}|\{([^\W\d][^{}\n:,\"'\\]*)\}")
_LISTS = {"options", "choices"}  # fields that we fill, unless the table has such a column
_SPLIT_NAMES: dict[str, Split] = {
    **{split: split for split in SPLITS},
    **dict.fromkeys(["val", "valid", "validation", "development"], "dev"),
    "training": "train",
    "testing": "test",
}
_TOTAL = re.compile(r"(?i)(?:grand |sub)?totals?:?")
_ROLES = ("system", "developer", "user", "assistant")


def _fields(*templates: str | None) -> set[str]:
    return {column_key(name) for t in templates for _, name in _FIELD.findall(t or "") if name}


def _names(setting: tuple[str, ...] | str | None) -> list[str]:
    return [setting] if isinstance(setting, str) else list(setting or ())


@dataclass(frozen=True, slots=True)
class Question:
    """A checked row, not yet rendered."""

    record: Record
    id: str
    gold: str
    options: Names
    texts: Names
    history: Conversation
    unit: Unit


class Layout:
    """What a task's settings say about its table. The prompts must be text by now, not files."""

    def __init__(self, spec: TaskSpec) -> None:
        self.spec = spec
        self.choice_columns = {column_key(name) for name in _names(spec.choices)}
        self.list_columns = set(self.choice_columns)
        if isinstance(spec.options, str):
            self.list_columns.add(column_key(spec.options))
        self.asked = _fields(spec.weak_prompt, spec.system)
        labels = spec.options if isinstance(spec.options, tuple) else ascii_uppercase
        self.gold_column = spec.gold or spec.target
        if spec.target and _place(spec.target, tuple(labels)) is not None:
            self.gold_column = None
        named = [self.gold_column, spec.id, spec.split, spec.group, spec.messages]
        self.columns = (
            (self.asked | _fields(spec.strong_prompt))
            - (_LISTS if spec.scoring == "choice" else set())
            | self.list_columns
            | {column_key(name) for name in named if name}
        )
        if spec.gold and column_key(spec.gold) in self.asked:
            raise UserError(
                f"The prompt shows the gold column {spec.gold!r}; remove it, "
                "or write {{...}} for literal braces"
            )
        if spec.messages:
            return
        for prompt in filter(None, (spec.weak_prompt, spec.strong_prompt)):
            shown = _fields(prompt, spec.system)
            if not shown:
                raise UserError(f"The prompt {prompt[:40]!r} names no column; add one as {{name}}")
            if "choices" not in shown and not self.choice_columns <= shown:
                raise UserError(f"The prompt {prompt[:40]!r} shows no choices; add {{choices}}")

    def questions(self, records: list[Record]) -> list[Question]:
        """Check every row, so that a bad one is named before any work starts."""
        questions: dict[str, Question] = {}
        by_text = any(map(self._names_a_text, records))
        for number, record in enumerate(records, 1):
            question = self._question(record, number, by_text)
            if (other := questions.setdefault(question.id, question)) is not question:
                raise record.error(f"the id {other.id!r} repeats ({other.record.where}); change it")
        return list(questions.values())

    def item(self, question: Question, split: Split) -> Item:
        """Render a row, with its swapped form if its options can be moved."""
        spec, options, texts = self.spec, question.options, question.texts
        listing = None if texts else self._listing(question, options)
        if listing and len(listing.labels) < len(options):
            options = tuple(option for option in options if option in listing.labels)
            listing = self._listing(question, options)  # {options} is shorter now
        item = Item(
            id=question.id,
            split=split,
            group=question.unit.group,
            gold=question.gold,
            options=options,
            texts=texts,
            weak=self._ask(question, spec.weak_prompt, options, texts),
            strong=self._ask(question, spec.strong_prompt, options, texts)
            if spec.strong_prompt
            else None,
        )
        if listing:
            return _with_written_texts(item, listing)
        if texts:
            return self._with_texts(item, question)
        return self._with_words(item, question) if options else item

    def _listing(self, question: Question, options: Names) -> Listing | None:
        """The options as the question itself lists them, if the right one is among them."""
        if not options:
            return None
        message = self._ask(question, self.spec.weak_prompt, options, ())[-1]["content"]
        listing = find_listing(message, options, self._shown(question.record))
        return listing if listing and question.gold in listing.labels else None

    def _with_texts(self, item: Item, question: Question) -> Item:
        options, texts = item.options, item.texts
        item = item.model_copy(update={"places": tuple(range(len(options)))})
        cells = "\n".join(self._shown(question.record))
        if refer_to_each_other(texts, options) or singles_out(cells, options):
            return item
        steps = steps_for(question.unit.content, len(options))
        weak = self._ask(question, self.spec.weak_prompt, options, rotated(texts, steps))
        return _with_swap(item, weak, steps, labels=options)

    def _with_words(self, item: Item, question: Question) -> Item:
        options = item.options
        steps = steps_for(question.unit.content, len(options))
        weak = self._ask(question, self.spec.weak_prompt, rotated(options, steps), ())
        if weak == item.weak:  # the prompt does not list them for us
            prompt = "\n".join(turn["content"] for turn in weak)
            return item.model_copy(update={"places": places_of_words(prompt, options)})
        item = item.model_copy(update={"places": tuple(range(len(options)))})
        # Words mean the same in any order. Letters stand for something that we have not found.
        if all(len(bare(option)) == 1 for option in options) or refer_to_each_other(options, ()):
            return item
        return _with_swap(item, weak, steps)

    def _shown(self, record: Record) -> list[str]:
        return [record.text(field) for field in sorted(self.asked - self.list_columns)]

    def _names_a_text(self, record: Record) -> bool:
        """If one row's answer is no label, then "A" in another row is a text too, as a grade is."""
        if not (self.spec.choices and self.gold_column):
            return False
        return _place(record.text(self.gold_column), self._options(record)[0]) is None

    def _question(self, record: Record, number: int, by_text: bool) -> Question:
        spec = self.spec
        options, texts = self._options(record)
        history = _conversation(record, spec.messages) if spec.messages else []
        shown = self._shown(record)
        if self.asked - self.list_columns - _LISTS and not any(shown) and not history:
            raise record.error("the question is empty; fill it in or delete the row")
        if len(filled := [*filter(None, shown)]) == 1 and _TOTAL.fullmatch(filled[0]):
            raise record.error("this is a row of totals, not a question; delete it")
        asked = json.dumps([shown, history, sorted(texts), sorted(options)])
        content = hashlib.sha256(asked.encode()).hexdigest()[:16]
        gold = self._gold(record, options, (texts, options) if by_text else (options, texts))
        split = None
        if spec.split and not (split := _SPLIT_NAMES.get(record.text(spec.split).casefold())):
            raise record.error(f"the split is {record.text(spec.split)!r}; use train, dev or test")
        group = column_key(_filled(record, spec.group)) if spec.group else content
        unit = Unit(group, content, gold if options else "", split)
        name = _filled(record, spec.id) if spec.id else str(number)
        return Question(record, name, gold, options, texts, history, unit)

    def _options(self, record: Record) -> tuple[Names, Names]:
        options, choices = self.spec.options, self.spec.choices
        if not options and not choices:
            return (), ()
        if isinstance(choices, str):
            texts = [cell_text(text) for text in _listed(record, choices)]
        else:
            texts = [record.text(column) for column in choices or ()]
        while texts and not texts[-1]:
            texts.pop()  # this row has fewer options
        given = _listed(record, options) if isinstance(options, str) else options
        labels = [cell_text(label) for label in given or ascii_uppercase]
        if len(texts) > len(labels):
            raise record.error(f"{len(texts)} choices but {len(labels)} options; list more options")
        labels = labels[: len(texts)] if choices else labels
        if len({label.casefold() for label in labels}) < max(2, len(labels)):
            raise record.error("a row needs two or more different options")
        if not all(labels + texts):
            raise record.error("an option is empty; fill it in, or move the later ones up")
        return tuple(labels), tuple(texts)

    def _gold(self, record: Record, options: Names, namings: Sequence[Names]) -> str:
        if self.spec.pattern:
            return MATCH
        gold = _filled(record, self.gold_column) if self.gold_column else str(self.spec.target)
        if self.spec.scoring == "number":
            if record.semicolons and re.fullmatch(r"\D*[1-9]\d{0,2}[.,]\d{3}\D*", gold):
                raise record.error(
                    f"{gold!r} may hold a decimal mark or a thousands mark; "
                    "write it like 1200 or 1.2000, or save the file with commas"
                )
            if (number := plain_number(gold)) is None:
                raise record.error(f"{gold[:40]!r} is not a number; write it like 1200 or -0.5")
            return number
        if not options:
            return gold
        for names in namings:
            if (place := _place(gold, names)) is not None:
                return options[place]
        raise record.error(
            f"the answer {gold[:40]!r} is not one of {', '.join(options)}; "
            "correct it, or the task's options"
        )

    def _ask(self, q: Question, prompt: str | None, options: Names, texts: Names) -> Conversation:
        """A prompt beside a conversation is its next turn, or follows its last user message."""
        cells = dict(q.record.cells)
        if isinstance(self.spec.choices, tuple):
            cells.update(zip(map(column_key, self.spec.choices), texts, strict=False))
        if options:
            entries = map(". ".join, zip(options, texts, strict=True)) if texts else options
            words = f"{', '.join(options[:-1])} or {options[-1]}"
            for field, value in (("options", words), ("choices", "\n".join(entries))):
                cells.setdefault(field, value)
                if isinstance(column := getattr(self.spec, field), str):
                    cells[column_key(column)] = value

        def fill(template: str) -> str:
            return _FIELD.sub(
                lambda m: cell_text(cells.get(column_key(m[2]))) if m[2] else f"{{{m[1]}}}",
                template,
            ).strip()

        turns = list(q.history)
        if self.spec.system:
            own = [turns.pop(0)["content"]] if turns and turns[0]["role"] == "system" else []
            turns.insert(0, _turn("system", fill(self.spec.system), *own))
        if prompt:
            last = [turns.pop()["content"]] if turns and turns[-1]["role"] == "user" else []
            turns.append(_turn("user", *last, fill(prompt)))
        elif turns[-1]["role"] != "user":
            raise q.record.error("the conversation must end with a user message, or add a prompt")
        return turns


def _with_written_texts(item: Item, listing: Listing) -> Item:
    places = tuple(map(listing.labels.index, item.options))
    texts = tuple(listing.texts[place] for place in places)
    item = item.model_copy(update={"texts": texts, "places": places})
    if not listing.movable:
        return item
    steps = steps_for(listing.with_texts(sorted(texts)), len(texts))
    moved = _turn("user", listing.with_texts(rotated(listing.texts, steps)))
    return _with_swap(item, [*item.weak[:-1], moved], steps, listing.labels)


def _with_swap(item: Item, weak: Conversation, steps: int, labels: Names = ()) -> Item:
    """`weak` shows each option `steps` places on. Any `labels` have stayed in their places."""
    if weak == item.weak:
        return item
    places = tuple((place + steps) % len(item.places) for place in item.places)
    options = tuple(labels[place] for place in places) if labels else item.options
    gold = options[item.options.index(item.gold)]
    changes = {"weak": weak, "strong": None, "places": places, "options": options, "gold": gold}
    return item.model_copy(update={"swapped": item.model_copy(update=changes)})


def _place(gold: str, names: Names) -> int | None:
    """Which name `gold` is, as it is written or else without the brackets around either."""
    for spelling in (str.casefold, lambda name: name.casefold().strip("().")):
        spelt = [spelling(name) for name in names]
        if spelt.count(spelling(gold)) == 1:
            return spelt.index(spelling(gold))
    return None


def _turn(role: str, *paragraphs: str) -> dict[str, str]:
    return {"role": role, "content": "\n\n".join(paragraphs)}


def _filled(record: Record, column: str) -> str:
    if text := record.text(column):
        return text
    raise record.error(f"the {column!r} cell is empty; fill it in or delete the row")


def _listed(record: Record, column: str) -> list[Any]:
    """A list, or one written in a cell: as JSON, as Python prints it, or with | between items."""
    value = record.cells.get(column_key(column))
    if isinstance(value, list):
        return value
    text = _filled(record, column)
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


def _conversation(record: Record, column: str) -> Conversation:
    turns = _listed(record, column)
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
    return [_turn(turn["role"], turn["content"]) for turn in turns]
