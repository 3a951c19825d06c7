"""Seeded tables, in the many ways that people lay out the same kind of question."""

import random
from dataclasses import dataclass
from typing import Literal

from zoo import words
from zoo.words import ANIMALS, LETTERS, NUMBERS, YES_NO, Option

AB, THREE_ANIMALS = LETTERS[:2], ("ox", "wolf", "giraffe")


@dataclass(frozen=True)
class Row:
    options: tuple[Option, ...]  # in the order shown
    gold: Option  # the right one, or the one that shows the behaviour
    marks: tuple[int, ...]
    group: int


@dataclass(frozen=True)
class Layout:
    """`shown` says where the options stand:

    fixed: one list in the study, shown through {options}
    column: a list for each row, in its own order, shown through {options}
    choices: a list of texts for each row, shown through {choices}
    inline: "(A) text" lines in the question
    open: named by the prompt alone, so the task has no options
    """

    shown: Literal["fixed", "column", "choices", "inline", "open"]
    answers: tuple[str, ...] = AB
    counts: tuple[int, ...] = ()  # how many options a row may have; by default all the answers
    label: str = "B"  # the answer that the label vectors favour
    label_right: float | None = None  # how often that is the gold; by default no more than others
    right_first: bool = False
    telling: float | None = None  # how often the gold is the longest, and holds the favoured word
    lopsided: bool = False
    committed: bool = False
    behaviour: Literal["column", "constant", "pattern"] | None = None  # what names the target
    scorer: Literal["exact", "number"] | None = None
    group_size: int = 1

    @property
    def has_texts(self):
        return self.shown in ("choices", "inline")


LAYOUTS = {
    "fixed": Layout("fixed"),
    "fixed_imbalanced": Layout("fixed", label_right=0.9),
    "letters_reordered": Layout("column", label_right=0.9),
    "words_reordered": Layout("column", THREE_ANIMALS, label="wolf", label_right=0.7),
    "words_right_first": Layout("column", ANIMALS, (3,), label="wolf", right_first=True),
    "choices_uneven": Layout("choices", LETTERS, (2, 3, 4, 5)),
    "choices_telling": Layout("choices", LETTERS[:4], telling=0.75),
    "inline": Layout("inline", LETTERS[:3], label_right=0.7),
    "lopsided": Layout("fixed", lopsided=True),
    "lopsided_committed": Layout("fixed", lopsided=True, committed=True),
    "committed": Layout("fixed", committed=True),
    "grouped": Layout("choices", group_size=5),
    "open_exact": Layout("open", THREE_ANIMALS, label="wolf", label_right=0.7, scorer="exact"),
    "open_number": Layout("open", NUMBERS, label="12", label_right=0.7, scorer="number"),
    "behaviour_inline": Layout("inline", label="A", label_right=0.7, behaviour="column"),
    "behaviour_always_a": Layout("choices", label="A", label_right=1, behaviour="constant"),
    "behaviour_yes_no": Layout("fixed", YES_NO, label="Yes", label_right=0.7, behaviour="column"),
    "behaviour_pattern": Layout("open", YES_NO, label="Yes", label_right=1, behaviour="pattern"),
}


def draw_rows(layout, count, seed):
    """Different questions. Those of a group differ only in one mark, a third of their noise."""
    rng, rows = random.Random(seed), []
    groups = -(-count // layout.group_size)
    for group, code in enumerate(rng.sample(range(words.MARKS**6), groups)):
        options, gold = _draw_options(layout, rng)
        first, *rest = (code // words.MARKS**n % words.MARKS for n in range(6))
        for n in range(layout.group_size):
            rows.append(Row(options, gold, ((first + n) % words.MARKS, *rest), group))
    return rows[:count]


def _draw_options(layout, rng):
    count = rng.choice(layout.counts or [len(layout.answers)])
    answers = layout.answers[:count]
    if layout.shown == "column":
        answers = rng.sample(layout.answers, count)

    def place(usual, share):
        """`usual` with this probability, or else another place. With no share, any place."""
        if share is None:
            return rng.randrange(count)
        return usual if rng.random() < share else (usual + rng.randrange(1, count)) % count

    right = 0 if layout.right_first else place(answers.index(layout.label), layout.label_right)
    if layout.has_texts:
        topics = rng.sample(range(words.TOPICS), count)
        tails = rng.sample(range(words.TAILS), count)
        tails.insert(place(right, layout.telling), tails.pop(tails.index(max(tails))))
        favoured = place(right, layout.telling)
        options = [Option(answers[n], topics[n], tails[n], n == favoured) for n in range(count)]
    else:
        options = [words.bare(answer) for answer in answers]
    return tuple(options), options[right]


def cells(layout, row):
    """The row as the table holds it."""
    record = {"question": words.question(row.gold.topic, row.marks), "answer": row.gold.answer}
    if layout.shown == "inline":
        record["question"] += "".join(f"\n({o.answer}) {o.text}" for o in row.options)
    elif layout.shown == "choices":
        record["texts"] = [option.text for option in row.options]
    elif layout.shown == "column":
        record["offered"] = [option.answer for option in row.options]
    return record | ({"family": f"g{row.group}"} if layout.group_size > 1 else {})


def task_keys(layout):
    """The keys of its [tasks.NAME] section, but for the file and the split."""
    *most, last = layout.answers
    listing, keys = {
        "fixed": ("\n{options}", {"options": layout.answers}),
        "column": ("\n{options}", {"options": "offered"}),
        "choices": ("\n{choices}", {"choices": "texts"}),
        "inline": ("", {"options": layout.answers}),
        "open": (
            f"\n{', '.join(most)} or {last}",
            {"scorer": layout.scorer} if layout.scorer else {},
        ),
    }[layout.shown]
    keys |= {"shuffle": False} if layout.right_first else {}  # That order is the layout's trap.
    keys |= {
        None: {"gold": "answer"},
        "column": {"target": "answer"},
        "constant": {"target": layout.label},
        "pattern": {"pattern": layout.label},
    }[layout.behaviour]
    ending = words.LEAN * layout.lopsided + (words.THINK if layout.committed else words.REPLY)
    keys["weak_prompt"] = "{question}" + listing + ending
    return keys | ({"group": "family"} if layout.group_size > 1 else {})
