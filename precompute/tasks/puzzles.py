"""Short generated puzzles. The logical ones have mirrored halves, so word counts tell nothing."""

import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from random import Random

from reasonscope.errors import UserError
from reasonscope.precompute.tasks.records import Record
from reasonscope.precompute.tasks.task import SPLITS, Split
from reasonscope.study.tasks import Puzzles

SIZES: dict[Split, int] = {"train": 1000, "dev": 200, "test": 500}
MAX_SIZE = 20_000
MOST_MISSES = 500  # after this many draws in a row with no new puzzle, hardly any are left

Said = tuple[str, str]  # the same thing in the first wording and in the second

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

    depth: int
    facts: list[Said]  # in any order
    question: Said
    right: str
    wrong: str = ""
    sum: str = ""  # its numbers alone, where other names would not make it another puzzle


def _depth(rng: Random, depths: Sequence[int]) -> int:
    return rng.choice(depths) if len(depths) > 1 else depths[0]


def _deductive(rng: Random, first: bool, depths: Sequence[int]) -> Puzzle:
    """One chain of rules leads to a trait and another to its absence. The depth is their length."""
    name, trait, depth = rng.choice(_NAMES), rng.choice(_TRAITS), _depth(rng, depths)
    jobs = rng.sample(_JOBS, 2 * depth)
    has, lacks = jobs[:depth], jobs[depth:]
    job = (has if first else lacks)[0]
    facts = [
        (f"Every {has[-1]} is {trait}.", f"People who work as {has[-1]}s are always {trait}."),
        (f"No {lacks[-1]} is {trait}.", f"People who work as {lacks[-1]}s are never {trait}."),
        *(
            (f"Every {a} is a {b}.", f"People who work as {a}s also work as {b}s.")
            for chain in (has, lacks)
            for a, b in pairwise(chain)
        ),
        (f"{name} is a {job}.", f"{name} works as a {job}."),
    ]
    question = f"Is {name} {trait}?", f"Would it be true to call {name} {trait}?"
    return Puzzle(depth, facts, question, *(("Yes", "No") if first else ("No", "Yes")))


def _inductive(rng: Random, first: bool, depths: Sequence[int]) -> Puzzle:
    """A colour and a shape each suggest a rule, and one example refutes one of them.

    Each further depth adds an example and a counterexample that bear on neither rule.
    """
    depth = _depth(rng, depths)
    colour, other_colour, *colours = rng.sample(_COLOURS, depth + 1)
    thing, other_thing, *things = rng.sample(_THINGS, 2 * depth)
    verb = rng.choice(_VERBS)
    cases = [
        (f"{colour} {other_thing}", f"All {colour} things {verb}"),
        (f"{other_colour} {thing}", f"All {thing}s {verb}"),
    ]
    (fits, right), (refutes, wrong) = rng.sample(cases, 2)
    idle = [f"{colours[n // 2]} {each}" for n, each in enumerate(things)]
    facts = [
        (f"The {case} {verb}s.", f"We got a {case} to {verb}.")
        for case in (f"{colour} {thing}", fits, *idle[::2])
    ]
    facts += [
        (f"The {case} never {verb}s.", f"We failed to make a {case} {verb}.")
        for case in (refutes, *idle[1::2])
    ]
    return Puzzle(depth, facts, ("Which rule fits?", "What do our tests suggest?"), right, wrong)


def _abductive(rng: Random, first: bool, depths: Sequence[int]) -> Puzzle:
    """Two causes each start a chain of effects, as long as the depth. The end of one is seen."""
    depth = _depth(rng, depths)
    events = rng.sample(_EVENTS, 2 * (depth + 1))
    seen, unseen = events[: depth + 1], events[depth + 1 :]
    facts = [
        (f"{cause.capitalize()} causes {effect}.", f"Wherever {cause} appears, {effect} follows.")
        for chain in (seen, unseen)
        for cause, effect in pairwise(chain)
    ]
    question = (
        f"There is {seen[-1]}. What explains it?",
        f"Someone notices {seen[-1]}. How did that come about?",
    )
    return Puzzle(depth, facts, question, seen[0].capitalize(), unseen[0].capitalize())


def _arithmetic(rng: Random, first: bool, depths: Sequence[int]) -> Puzzle:
    """A count that goes up and down in turn, as many times as the depth. Its answer is open."""
    name, thing, depth = rng.choice(_NAMES), rng.choice(_THINGS), _depth(rng, depths)
    counts = [rng.randint(2, 20)]
    steps = [(f"{name} has {counts[0]} {thing}s", f"A box held {counts[0]} {thing}s")]
    for step in range(depth):
        if step % 2:
            counts.append(counts[-1] - (lost := rng.randint(2, counts[-2])))
            steps.append((f"loses {lost}", f"Then {name} took {lost} out"))
        else:
            counts.append(counts[-1] + (gained := rng.randint(2, 9)))
            steps.append((f"finds {gained} more", f"Then {name} put {gained} in"))
    clauses, sentences = zip(*steps, strict=True)
    story = f"{', '.join(clauses[:-1])} and {clauses[-1]}.", f"{'. '.join(sentences)}."
    question = f"How many {thing}s are left?", f"What number of {thing}s does the box hold now?"
    return Puzzle(depth, [story], question, str(counts[-1]), sum=" ".join(map(str, counts)))


_MAKERS: dict[Puzzles, Callable[[Random, bool, Sequence[int]], Puzzle]] = {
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
        "group": "sum",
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


def generate(
    kind: Puzzles, split: Split, count: int, seed: int, depths: Sequence[int], wording: int
) -> list[Record]:
    """Return `count` different puzzles of these depths, with alternating answers.

    A longer list starts the same way, and the other `wording` (1 or 2) gives the same puzzles.
    """
    if count > MAX_SIZE:
        raise UserError(f"A split holds at most {MAX_SIZE:,} generated puzzles; lower {split}")
    rng = Random(f"{kind}/{split}/{seed}")
    records: dict[str, Record] = {}
    while len(records) < count:
        first = len(records) % 2 == 0
        for _ in range(MOST_MISSES):
            puzzle = _MAKERS[kind](rng, first, depths)
            # A world belongs to one split whatever the seed, sizes, wording or order of its facts.
            world = " ".join(sorted(fact[0] for fact in puzzle.facts))
            home = SPLITS[zlib.crc32((puzzle.sum or world).encode()) % len(SPLITS)]
            if world not in records and home == split:
                break
        else:
            raise UserError(
                f"The {split} split has only about {len(records):,} different {kind} puzzles of "
                f"this depth, not {count:,}; ask for fewer, or for a greater depth"
            )
        a, b = (puzzle.right, puzzle.wrong) if first else (puzzle.wrong, puzzle.right)
        name = f"{split}-{len(records) + 1}"
        facts = " ".join(fact[wording - 1] for fact in rng.sample(puzzle.facts, len(puzzle.facts)))
        cells = {"facts": facts, "question": puzzle.question[wording - 1], "a": a, "b": b}
        cells |= {"id": name, "gold": puzzle.right, "depth": str(puzzle.depth), "sum": puzzle.sum}
        records[world] = Record(name, cells)
    return list(records.values())
