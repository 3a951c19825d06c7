"""Short generated puzzles. The logical ones have mirrored halves, so word counts tell nothing."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass
from random import Random

from reasonscope.errors import UserError
from reasonscope.precompute.tasks.records import Record
from reasonscope.precompute.tasks.task import SPLITS, Split
from reasonscope.study.tasks import Puzzles

SIZES: dict[Split, int] = {"train": 1000, "dev": 200, "test": 500}
MAX_SIZE = 20_000

_NAMES, _JOBS, _TRAITS, _COLOURS, _THINGS, _VERBS, _EVENTS = map(
    str.split,
    (
        "Tom Ann Sam Eva Max Kim Ben Amy Joe Sue Dan Mary",
        "cook pilot nurse singer farmer judge poet driver dancer teacher sailor writer",
        "tall rich kind calm shy brave happy quiet strong busy",
        "red blue green black white pink brown grey yellow purple",
        "cup hat ball key ring coin lamp bell pen stone shoe book",
        "float roll spin bend melt crack sink shine burn leak",
        "heat smoke noise rust frost dust steam wind fog mud rain fire mold ice",
    ),
)


@dataclass(frozen=True)
class Puzzle:
    """A generated question with its right answer, and a wrong one if it has options."""

    facts: list[str]  # in any order
    question: str
    right: str
    wrong: str = ""


def _deductive(rng: Random, first: bool) -> Puzzle:
    """One chain of rules leads to a trait and another to its absence."""
    name, trait, depth = rng.choice(_NAMES), rng.choice(_TRAITS), rng.choice((1, 2))
    jobs = rng.sample(_JOBS, 2 * depth)
    has, lacks = jobs[:depth], jobs[depth:]
    facts = [f"Every {has[-1]} is {trait}.", f"No {lacks[-1]} is {trait}."]
    facts += [f"Every {chain[0]} is a {chain[1]}." for chain in (has, lacks) if depth == 2]
    facts.append(f"{name} is a {(has if first else lacks)[0]}.")
    return Puzzle(facts, f"Is {name} {trait}?", *(("Yes", "No") if first else ("No", "Yes")))


def _inductive(rng: Random, first: bool) -> Puzzle:
    """A colour and a shape each suggest a rule, and one example refutes one of them."""
    (colour, other_colour), (thing, other_thing) = rng.sample(_COLOURS, 2), rng.sample(_THINGS, 2)
    verb = rng.choice(_VERBS)
    cases = [
        (f"{colour} {other_thing}", f"All {colour} things {verb}"),
        (f"{other_colour} {thing}", f"All {thing}s {verb}"),
    ]
    (fits, right), (refutes, wrong) = rng.sample(cases, 2)
    facts = [f"The {case} {verb}s." for case in (f"{colour} {thing}", fits)]
    return Puzzle([*facts, f"The {refutes} never {verb}s."], "Which rule fits?", right, wrong)


def _abductive(rng: Random, first: bool) -> Puzzle:
    """Two causes each start a chain of effects, and the end of one chain is seen."""
    depth = rng.choice((1, 2))
    events = rng.sample(_EVENTS, 2 * (depth + 1))
    seen, unseen = events[: depth + 1], events[depth + 1 :]
    facts = [
        f"{chain[n].capitalize()} causes {chain[n + 1]}."
        for chain in (seen, unseen)
        for n in range(depth)
    ]
    question = f"There is {seen[-1]}. What explains it?"
    return Puzzle(facts, question, seen[0].capitalize(), unseen[0].capitalize())


def _arithmetic(rng: Random, first: bool) -> Puzzle:
    """A count that goes up and down, for transfer to a task with open answers."""
    name, thing = rng.choice(_NAMES), rng.choice(_THINGS)
    start, gained = rng.randint(2, 20), rng.randint(2, 9)
    lost = rng.randint(2, start)
    story = f"{name} has {start} {thing}s, finds {gained} more and loses {lost}."
    return Puzzle([story], f"How many {thing}s are left?", str(start + gained - lost))


_MAKERS: dict[Puzzles, Callable[[Random, bool], Puzzle]] = {
    "deductive": _deductive,
    "inductive": _inductive,
    "abductive": _abductive,
    "arithmetic": _arithmetic,
}
_LETTERED = {
    "choices": ("a", "b"),
    "weak_prompt": "Answer A or B.\n\n{facts} {question}\n{choices}",
}
SETTINGS: dict[Puzzles, dict[str, object]] = {
    "arithmetic": {
        "scorer": "number",
        "weak_prompt": "{facts} {question} Answer with just the number.",
        "strong_prompt": "Work it out in one line.\n\n{facts} {question}",
    },
    "deductive": {
        "options": ("Yes", "No"),
        "weak_prompt": "Answer {options}.\n\n{facts} {question}",
        "strong_prompt": "Use the rules to deduce the answer, {options}.\n\n{facts} {question}",
    },
    "inductive": {
        **_LETTERED,
        "strong_prompt": "Test each rule on every example, then answer A or B.\n\n"
        "{facts} {question}\n{choices}",
    },
    "abductive": {
        **_LETTERED,
        "strong_prompt": "Trace the effect back to its cause, then answer A or B.\n\n"
        "{facts} {question}\n{choices}",
    },
}


def generate(kind: Puzzles, split: Split, count: int, seed: int) -> list[Record]:
    """`count` different puzzles with alternating answers. A longer list starts the same way."""
    if count > MAX_SIZE:
        raise UserError(f"A split holds at most {MAX_SIZE:,} generated puzzles; lower {split}")
    rng = Random(f"{kind}/{split}/{seed}")
    records: dict[str, Record] = {}
    while len(records) < count:
        first = len(records) % 2 == 0
        puzzle = _MAKERS[kind](rng, first)
        world = " ".join(sorted(puzzle.facts))
        # A world belongs to one split whatever the seed, the sizes or the order of its facts.
        if world in records or SPLITS[zlib.crc32(world.encode()) % len(SPLITS)] != split:
            continue
        a, b = (puzzle.right, puzzle.wrong) if first else (puzzle.wrong, puzzle.right)
        name = f"{split}-{len(records) + 1}"
        facts = " ".join(rng.sample(puzzle.facts, len(puzzle.facts)))
        cells = {"facts": facts, "question": puzzle.question, "a": a, "b": b}
        records[world] = Record(name, {**cells, "id": name, "gold": puzzle.right})
    return list(records.values())
