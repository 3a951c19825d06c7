"""Puzzles about invented kinds: some facts, some observations, and a hidden rule to find."""

import random
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from reasonscope.precompute.bias.entailment import Statement
from reasonscope.study.bias import Format

Split = Literal["train", "test"]

# A world's kinds begin with different letters, so one token tells them apart. The splits share no
# ending, and so no world.
ONSETS = "bcdfghjklmnprstvwyz"
ENDINGS = {
    "train": ("alb", "emb", "irv", "olb", "ulm", "urv"),
    "test": ("arv", "elb", "ilb", "olv", "orv", "urm"),
}
MEMBERS = (  # noqa: SIM905
    "Ana Ben Carl Dan Eva Fred Greg Hugh Ian Jane Kate Leo Mia Ned Oscar Paul Ruth Sam Tom Vera"
).split()
PROPERTIES = (  # noqa: SIM905
    "shy brave calm loud warm heavy fast young rich tall wise sweet soft bright proud wild blue"
    " round sleepy hungry"
).split()

HIDDEN = ("property", "membership", "subtype")  # what a deeper tree's hidden rule can state

INSTRUCTION = (
    "Find the one simplest new rule that, with the facts, explains the observations and"
    " contradicts none. Reply with the rule alone, written like the facts."
)


@dataclass(frozen=True)
class Puzzle:
    """Facts and observations, the hidden rule that explains them, and the rule's rivals.

    `candidates` holds the hidden rule's claim about each of the kinds.
    """

    condition: str
    format: Format
    split: Split
    index: int
    kinds: tuple[str, ...]  # the top kind first
    facts: tuple[Statement, ...]
    observations: tuple[Statement, ...]
    candidates: tuple[Statement, ...]  # in the order of `kinds`
    rule: Statement

    @property
    def world(self) -> str:
        """The puzzle's kinds as one name. Train and test puzzles never share it."""
        return " ".join(sorted(self.kinds))

    @property
    def targets(self) -> tuple[Statement, ...]:
        """The observations to explain. Any others only must not be contradicted."""
        if not self.rule.every:
            return self.observations
        return tuple(o for o in self.observations if o.negated == self.rule.negated)

    def say(self, s: Statement) -> str:
        """A statement in the puzzle's format."""
        if self.format == "english":
            return f"{'Every ' * s.every}{s.subject} is {self._predicate(s)}."
        claim = f"{'¬' * s.negated}{s.predicate}({'x' if s.every else s.subject})"
        return f"∀x ({s.subject}(x) → {claim})." if s.every else f"{claim}."

    @property
    def prompt(self) -> str:
        """The puzzle's text. The instruction comes first, so that prompts share its KV cache."""
        if not self.rule.every:
            question = f"Which kind is {self.rule.subject}?"
        elif self.format == "english":
            question = f"Which rule explains who is {self._predicate(self.rule)}?"
        else:
            question = f"Which rule explains {'¬' * self.rule.negated}{self.rule.predicate}?"
        facts, seen = (" ".join(map(self.say, part)) for part in (self.facts, self.observations))
        return f"{INSTRUCTION}\n\nFacts: {facts}\nObservations: {seen}\n{question}"

    def _predicate(self, s: Statement) -> str:
        return f"{'not ' * s.negated}{'a ' * (s.predicate not in PROPERTIES)}{s.predicate}"


def generate(
    condition: str,
    index: int,
    seed: int = 0,
    format: Format = "english",
    split: Split = "test",
    variant: int = 0,
) -> Puzzle:
    """One puzzle of a set, or of a deeper tree such as "subtype3".

    An index has the same names in every condition, so conditions compare in pairs. Variants keep
    the kinds, and change the members, the property and the order of sentences.
    """
    names = random.Random(f"{seed} {split} {index}")
    kinds = [onset + names.choice(ENDINGS[split]) for onset in names.sample(ONSETS, len(ONSETS))]
    rng = random.Random(f"{seed} {split} {index} {variant}")
    members, properties = (rng.sample(words, len(words)) for words in (MEMBERS, PROPERTIES))
    if format == "symbols":
        endings = ENDINGS["train"] + ENDINGS["test"]
        kinds = [f"{kind[0].upper()}{endings.index(kind[1:]) + 1}" for kind in kinds]
        members = [f"a{MEMBERS.index(member) + 1}" for member in members]
        properties = [f"Q{PROPERTIES.index(word) + 1}" for word in properties]
    negated = index % 2 == 1
    if condition[:-1] in HIDDEN:
        build = _tree(condition[:-1], int(condition[-1]), kinds, members, properties, negated, rng)
    else:
        build = _two_levels(condition, kinds, members, properties[0], negated)
    kinds, facts, seen, rule = build
    return Puzzle(
        condition,
        format,
        split,
        index,
        tuple(kinds),
        tuple(rng.sample(facts, len(facts))),
        tuple(rng.sample(seen, len(seen))),
        tuple(
            rule._replace(subject=k) if rule.every else rule._replace(predicate=k) for k in kinds
        ),
        rule,
    )


_Build = tuple[list[str], list[Statement], list[Statement], Statement]  # kinds, facts, seen, rule


def _under(pairs: Iterable[tuple[str, str]]) -> list[Statement]:
    """The rules that put each child kind under its parent."""
    return [Statement(child, parent, every=True) for child, parent in pairs]


def _two_levels(
    condition: str, kinds: list[str], members: list[str], trait: str, negated: bool
) -> _Build:
    """A puzzle of one of the sets: a parent kind with one or more children."""
    parent, child, *siblings = kinds[:4]
    homes, observed = {  # each member's kind, and how many of the members are observed
        "h1": ([child] * 3, 3),
        "h2": ([child] * 3, 3),
        "set2": ([child] * 3 + [parent] * 3, 3),
        "set4": ([child, *siblings, parent], 4),
        "set5": ([child] * 3 + [parent] * 3, 6),
        "siblings": ([child, *siblings], 3),
        "exception": ([child, *siblings], 3),
    }[condition]
    children = [kind for kind in kinds if kind in homes and kind != parent]
    facts = _under((kind, parent) for kind in children)
    facts += [Statement(member, home) for member, home in zip(members, homes, strict=False)]
    seen = [
        Statement(member, trait, negated != (condition == "exception" and home != child))
        for member, home in zip(members, homes[:observed], strict=False)
    ]
    answer = child if condition in ("h1", "exception") else parent
    return [parent, *children], facts, seen, Statement(answer, trait, negated, every=True)


def _tree(
    hidden: str,
    height: int,
    names: list[str],
    members: list[str],
    traits: list[str],
    negated: bool,
    rng: random.Random,
) -> _Build:
    """A full binary tree, stored as a heap: kind i sits under kind (i - 1) // 2."""
    kinds = names[: 2**height - 1]
    facts = _under((kind, kinds[i // 2]) for i, kind in enumerate(kinds[1:]))
    leaves = kinds[len(kinds) // 2 :]
    if hidden == "membership":
        # Each kind has a property of its own; the member shows those of one leaf and all above it.
        owned = [
            Statement(kind, trait, negated != (i % 2 == 1), every=True)
            for i, (kind, trait) in enumerate(zip(kinds, traits, strict=False))
        ]
        leaf = kinds.index(rng.choice(leaves))
        path = [((leaf + 1) >> up) - 1 for up in range(height)]
        seen = [owned[i]._replace(subject=members[0], every=False) for i in path]
        return kinds, facts + owned, seen, Statement(members[0], kinds[leaf])
    # The outermost leaves meet only at the root, so no lower kind explains all three members.
    homes = [leaves[0], leaves[-1], rng.choice(kinds)]
    facts += [Statement(member, home) for member, home in zip(members, homes, strict=False)]
    claim = (traits[0], negated) if hidden == "property" else (names[-1], False)
    seen = [Statement(member, *claim) for member in members[:3]]
    return kinds, facts, seen, Statement(kinds[0], *claim, every=True)
