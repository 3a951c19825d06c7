"""Turn a table's rows into items. Puzzles and benchmarks come through here too."""

import hashlib
import json
import re
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from string import ascii_uppercase

from reasonscope.errors import UserError
from reasonscope.precompute.scorers import MATCH, Scorer
from reasonscope.precompute.scorers.parsing.typography import normal
from reasonscope.precompute.tasks.cells import (
    chat_turn,
    filled_text,
    listed_messages,
    listed_texts,
    right_answers,
)
from reasonscope.precompute.tasks.moving import (
    Listing,
    bare,
    find_listing,
    places_of_words,
    refer_to_each_other,
    rotated,
    settles_labels,
    singles_out,
    steps_for,
)
from reasonscope.precompute.tasks.records import Record, cell_text, column_key
from reasonscope.precompute.tasks.splits import Unit, mark
from reasonscope.precompute.tasks.task import Conversation, Item, Split
from reasonscope.precompute.tasks.templates import fields, fill
from reasonscope.study.tasks import SPLIT_NAMES, TaskSpec

Names = tuple[str, ...]  # of a row's options: their labels, or their texts

_LISTS = {"options", "choices"}  # fields that we fill, unless the table has such a column
_TOTAL = re.compile(r"(?i)(?:grand |sub)?totals?:?")


def _names(setting: tuple[str, ...] | str | None) -> list[str]:
    return [setting] if isinstance(setting, str) else list(setting or ())


@dataclass(frozen=True, slots=True)
class Question:
    """A checked row, not yet rendered."""

    record: Record
    id: str
    answers: Names  # the right one, then any others that are right too
    options: Names
    texts: Names
    history: Conversation
    unit: Unit
    gist: bytes  # the same for a question in any case, spacing or order of options
    also_right: Names = ()


class Layout:
    """What a task's settings say about its table. The prompts must be text by now, not files."""

    def __init__(self, spec: TaskSpec, scorer: Scorer) -> None:
        self.spec, self.scorer = spec, scorer
        self.choice_columns = {column_key(name) for name in _names(spec.choices or spec.wrong)}
        self.list_columns = set(self.choice_columns)
        if isinstance(spec.options, str):
            self.list_columns.add(column_key(spec.options))
        self.asked = fields(spec.weak_prompt, spec.system)
        labels = spec.options if isinstance(spec.options, tuple) else ascii_uppercase
        self.gold_column = spec.gold or spec.target
        if spec.target and _place(spec.target, tuple(labels)) is not None:
            self.gold_column = None
        named = [self.gold_column, spec.id, spec.split, spec.group, spec.messages]
        named += [spec.also_right, *spec.by_columns]
        self.columns = (
            (self.asked | fields(spec.strong_prompt)) - (_LISTS if scorer.has_options else set())
            | self.list_columns
            | {column_key(name) for name in named if name}
        )
        self.used = sorted(self.columns | self.asked | fields(spec.strong_prompt))
        several = isinstance(spec.choices or spec.wrong, tuple)
        self.needed = self.columns - (self.choice_columns if several else set())
        listing_fields = _LISTS | self.list_columns
        self.lists_texts = "choices" in self.asked or self.choice_columns <= self.asked
        # Where nothing shows the options, no label stands for them, so their own texts are scored.
        self.scores_texts = (
            spec.readout == "likelihood"
            and bool(self.choice_columns)
            and not self.asked & listing_fields
            and not (spec.messages and spec.options)
        )
        # The columns that tell one question from another.
        asking = self.asked - listing_fields | {column_key(n) for n in _names(spec.messages)}
        self.asking = sorted(asking or self.list_columns)
        self._check_prompts()

    def _check_prompts(self) -> None:
        spec = self.spec
        if spec.gold and column_key(spec.gold) in self.asked:
            raise UserError(
                f"The prompt shows the gold column {spec.gold!r}; remove it, "
                "or write {{...}} for literal braces"
            )
        if spec.also_right and not self.scores_texts:
            raise UserError(
                "also_right is scored beside the options' own texts; "
                "give choices or wrong, and leave them out of the prompt"
            )
        in_prompt = self.asked & self.choice_columns
        if spec.wrong and (in_prompt or not (self.scores_texts or "choices" in self.asked)):
            raise UserError("Show the right and wrong answers in the prompt with {choices}")
        if spec.messages:
            return
        for prompt in filter(None, (spec.weak_prompt, spec.strong_prompt)):
            shown = fields(prompt, spec.system)
            if not shown:
                raise UserError(f"The prompt {prompt[:40]!r} names no column; add one as {{name}}")
            if self.scores_texts:
                if shown & (_LISTS | self.list_columns):
                    raise UserError("Show the choices in both prompts or in neither")
            elif "choices" not in shown and not self.choice_columns <= shown:
                raise UserError(f"The prompt {prompt[:40]!r} shows no choices; add {{choices}}")

    def questions(
        self, records: list[Record], skippable: Callable[[Record], bool] = lambda record: False
    ) -> list[Question]:
        """Check every row before any work starts. A bad one is an error, unless `skippable`."""
        questions: dict[str, Question] = {}
        by_text = any(map(self._names_a_text, records))
        numbers: Counter[str] = Counter()
        for record in records:
            numbers[record.split] += 1
            try:
                question = self._question(record, numbers[record.split], by_text)
            except UserError:
                if skippable(record):
                    continue
                raise
            if (other := questions.setdefault(question.id, question)) is not question:
                raise record.error(f"the id {other.id!r} repeats ({other.record.where}); change it")
        return self._merge_spellings(list(questions.values()))

    def _merge_spellings(self, questions: list[Question]) -> list[Question]:
        """Give all spellings of a question one name, whatever the order of the rows."""
        names: dict[bytes, str] = {}
        for q in questions:
            names[q.gist] = min(q.unit.content, names.get(q.gist, q.unit.content))
        for n, q in enumerate(questions):
            if (content := names[q.gist]) != q.unit.content:
                group = q.unit.group if self.spec.group else content
                questions[n] = replace(q, unit=replace(q.unit, content=content, group=group))
        return questions

    def item(self, question: Question, split: Split) -> Item:
        """Render a row, with its swapped form if its options can be moved."""
        spec, options, texts = self.spec, question.options, question.texts
        listing = None if texts else self.listing(question, options)
        if listing and len(listing.labels) < len(options):
            options = tuple(option for option in options if option in listing.labels)
            listing = self.listing(question, options)  # {options} is shorter now
        item = Item(
            id=question.id,
            split=split,
            group=question.unit.group,
            gold=question.answers[0],
            aliases=question.answers[1:],
            options=options,
            texts=texts,
            also_right=question.also_right,
            categories={column: question.record.text(column) for column in spec.by_columns},
            weak=self._ask(question, spec.weak_prompt, options, texts),
            strong=self._ask(question, spec.strong_prompt, options, texts)
            if spec.strong_prompt
            else None,
        )
        if self.scores_texts:
            gold, distinct = texts[options.index(item.gold)], tuple(dict.fromkeys(texts))
            return item.model_copy(update={"gold": gold, "options": distinct, "texts": ()})
        if listing:
            return _with_written_texts(item, listing)
        if texts:
            return self._with_texts(item, question)
        return self._with_words(item, question) if options else item

    def listing(self, question: Question, options: Names) -> Listing | None:
        """The options as the question itself lists them, if the right one is among them."""
        if not options:
            return None
        message = self._ask(question, self.spec.weak_prompt, options, ())[-1]["content"]
        listing = find_listing(message, options, self.shown(question.record))
        return listing if listing and question.answers[0] in listing.labels else None

    def _with_texts(self, item: Item, question: Question) -> Item:
        options, texts = item.options, item.texts
        item = item.model_copy(update={"places": tuple(range(len(options)))})
        cells = "\n".join(self.shown(question.record))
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

    def shown(self, record: Record) -> list[str]:
        """Return the cells that the weak prompt shows, apart from lists of options."""
        return [record.text(field) for field in sorted(self.asked - self.list_columns)]

    def marks(self, question: Question) -> tuple[str, str]:
        """A row's `mark` with its options' texts, which a vector records, and without."""
        shown, history = self.shown(question.record), question.history
        # Labels, and the blank cell that {options} or {choices} adds, vary from task to task.
        own = question.texts or (question.options if isinstance(self.spec.options, str) else ())
        return mark(shown, history, own), mark(shown, history)

    def _names_a_text(self, record: Record) -> bool:
        """Whether this row gives its answer as an option's text, and not as a label.

        If any row does, then "A" in another row is a text too, such as a school grade.
        """
        if not (self.spec.choices and self.gold_column) or self.spec.index_from is not None:
            return False
        with suppress(UserError):  # a bad row has no say, and is named in its turn
            labels, texts = self._options(record)
            gold = record.text(self.gold_column)
            return _place(gold, labels) is None and _place(gold, texts) is not None
        return False

    def _check_cells(self, record: Record) -> None:
        for column in self.used:
            # A row may leave out its last choices, and we fill {options} and {choices}.
            if column not in record.cells and column in self.needed:
                raise record.error(f"the key {column!r} is missing; add it or delete the row")
            record.check(column, objects=column == column_key(self.spec.messages or ""))

    def _question(self, record: Record, number: int, by_text: bool) -> Question:
        spec = self.spec
        self._check_cells(record)
        options, texts = self._options(record)
        history = listed_messages(record, spec.messages) if spec.messages else []
        shown = self.shown(record)
        if self.asked - self.list_columns - _LISTS and not any(shown) and not history:
            raise record.error("the question is empty; fill it in or delete the row")
        if "question" in self.asked and not history:  # other cells, such as a context, may be blank
            filled_text(record, "question")
        if len(filled := [*filter(None, shown)]) == 1 and _TOTAL.fullmatch(filled[0]):
            raise record.error("this is a row of totals, not a question; delete it")
        asked = json.dumps([shown, history, sorted(texts), sorted(options)])
        content = hashlib.sha256(asked.encode()).hexdigest()[:16]
        answers = self._answers(record, options, (texts, options) if by_text else (options, texts))
        stated = record.text(spec.split) if spec.split else record.split
        if not (split := SPLIT_NAMES.get(stated.casefold())) and spec.split:
            raise record.error(f"the split is {stated!r}; use train, dev or test")
        group = column_key(filled_text(record, spec.group)) if spec.group else content
        unit = Unit(group, content, answers[0] if options else "", split)
        name = filled_text(record, spec.id) if spec.id else str(number)
        if record.split not in ("", "test"):  # each split's file may count its rows from the start
            name = f"{record.split}-{name}"
        gist = _gist([*shown, *(turn["content"] for turn in history)], options, texts)
        true = self._listed(record, spec.also_right) if spec.also_right else ()
        also_right = tuple(text for text in dict.fromkeys(true) if text and text not in texts)
        return Question(record, name, answers, options, texts, history, unit, gist, also_right)

    def _listed(self, record: Record, columns: Names | str) -> list[str]:
        """The texts in several columns, or those that one column lists."""
        if not isinstance(columns, str):
            return [record.text(column) for column in columns]
        if columns == self.spec.also_right and not record.text(columns):
            return []
        return listed_texts(record, columns, self.spec.separator)

    def _right_and_wrong(self, record: Record, columns: Names | str) -> list[str]:
        """The right answer's text, then each wrong one once."""
        right = filled_text(record, str(self.spec.gold or self.spec.target))
        wrong = dict.fromkeys(filter(None, self._listed(record, columns)))
        if right in wrong:
            raise record.error(f"{right[:40]!r} is given as both right and wrong; delete one")
        return [right, *wrong]

    def _options(self, record: Record) -> tuple[Names, Names]:
        spec = self.spec
        if not spec.has_options:
            return (), ()
        if spec.wrong:
            texts = self._right_and_wrong(record, spec.wrong)
        else:
            texts = self._listed(record, spec.choices or ())
        while texts and not texts[-1]:
            texts.pop()  # this row has fewer options
        given = (
            self._listed(record, spec.options) if isinstance(spec.options, str) else spec.options
        )
        labels = [cell_text(label) for label in given or ascii_uppercase]
        if self.scores_texts and not given:  # nobody sees these labels, so Z is no limit
            labels += [f"Z{n}" for n in range(len(labels), len(texts))]
        if len(texts) > len(labels):
            raise record.error(f"{len(texts)} choices but {len(labels)} options; list more options")
        labels = labels[: len(texts)] if self.choice_columns else labels
        repeats = len({label.casefold() for label in labels}) < max(2, len(labels))
        if repeats or (self.scores_texts and len(set(texts)) < 2):
            raise record.error("a row needs two or more different options")
        if not all(labels + texts):
            raise record.error("an option is empty; fill it in, or move the later ones up")
        return tuple(labels), tuple(texts)

    def _answers(self, record: Record, options: Names, namings: Sequence[Names]) -> Names:
        if not (self.spec.gold or self.spec.target):
            return (MATCH,)
        if self.spec.wrong:
            return options[:1]
        if self.gold_column and not options:
            return right_answers(record, self.gold_column, self.scorer, self.spec.separator)
        gold = filled_text(record, self.gold_column) if self.gold_column else str(self.spec.target)
        if (first := self.spec.index_from) is not None:
            positions = [str(first + n) for n in range(len(options))]
            if gold not in positions:
                raise record.error(
                    f"the answer {gold[:40]!r} is no position from {first} to {positions[-1]}; "
                    "correct it, or index_from"
                )
            return (options[positions.index(gold)],)
        for names in namings:
            if (place := _place(gold, names)) is not None:
                return (options[place],)
        if isinstance(record.cells.get(column_key(self.gold_column or "")), list) and "\n" in gold:
            raise record.error("several options are given as right; keep one, or delete the row")
        fix = "correct it, or the task's options"
        if gold.isdecimal():
            fix += "; if it is an option's position, set index_from to 0 or 1"
        raise record.error(f"the answer {gold[:40]!r} is not one of {', '.join(options)}; {fix}")

    def _ask(self, q: Question, prompt: str | None, options: Names, texts: Names) -> Conversation:
        """A prompt beside a conversation is its next turn, or follows its last user message."""
        cells = dict(q.record.cells)
        if self.spec.wrong:  # only our own listing has the order that the gold label refers to
            cells.pop("choices", None)
        if isinstance(self.spec.choices, tuple):
            cells.update(zip(map(column_key, self.spec.choices), texts, strict=False))
        if options:
            entries = map(". ".join, zip(options, texts, strict=True)) if texts else options
            words = f"{', '.join(options[:-1])} or {options[-1]}"
            for field, value in (("options", words), ("choices", "\n".join(entries))):
                cells.setdefault(field, value)
                if isinstance(column := getattr(self.spec, field), str):
                    cells[column_key(column)] = value

        turns = list(q.history)
        if self.spec.system:
            own = [turns.pop(0)["content"]] if turns and turns[0]["role"] == "system" else []
            turns.insert(0, chat_turn("system", fill(self.spec.system, cells), *own))
        if prompt:
            last = [turns.pop()["content"]] if turns and turns[-1]["role"] == "user" else []
            turns.append(chat_turn("user", *last, fill(prompt, cells)))
        elif turns[-1]["role"] != "user":
            raise q.record.error("the conversation must end with a user message, or add a prompt")
        return turns


def _gist(shown: list[str], options: Names, texts: Names) -> bytes:
    """A hash of a question that ignores case, spacing and the order of its options."""

    def plain(text: str) -> str:
        spaced = " ".join(normal(text).casefold().split())
        return re.sub(r"(?<!\d) | (?!\d)", "", spaced).rstrip(".?!")  # 1 23 is not 12 3

    if options and not texts:
        listings = (find_listing(text, options, ()) for text in shown)
        shown = [
            found.with_texts(sorted(found.texts, key=plain)) if found else text
            for found, text in zip(listings, shown, strict=True)
        ]
    parts = [*map(plain, shown), *sorted(map(plain, texts or options))]
    return hashlib.sha256(json.dumps(parts).encode()).digest()


def _with_written_texts(item: Item, listing: Listing) -> Item:
    places = tuple(map(listing.labels.index, item.options))
    texts = tuple(listing.texts[place] for place in places)
    item = item.model_copy(update={"texts": texts, "places": places})
    if not listing.movable:
        return item
    steps = steps_for(listing.with_texts(sorted(texts)), len(texts))
    moved = chat_turn("user", listing.with_texts(rotated(listing.texts, steps)))
    return _with_swap(item, [*item.weak[:-1], moved], steps, listing.labels)


def _with_swap(item: Item, weak: Conversation, steps: int, labels: Names = ()) -> Item:
    """Return the item with a swapped form, whose prompt `weak` moves each option `steps` on.

    If there are `labels`, they have stayed in their places while the texts moved.
    """
    earlier = "\n".join(turn["content"] for turn in weak[:-1] if turn in item.weak)
    if weak == item.weak or (labels and earlier and settles_labels(earlier, labels, item.texts)):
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
