"""Inference over statements such as "Ana is a dorv" and "every dorv is not shy".

Subjects are never negated, so these are Horn clauses and forward chaining is complete.
"""

from collections.abc import Collection, Iterable
from typing import NamedTuple


class Statement(NamedTuple):
    """The subject has the predicate, a kind or a property. With `every`, the subject is a kind."""

    subject: str
    predicate: str
    negated: bool = False
    every: bool = False


def consistent(statements: Collection[Statement]) -> bool:
    """Whether all can be true at once. A kind may be empty."""
    rules = [s for s in statements if s.every]
    for member in {s.subject for s in statements if not s.every}:
        known = {(s.predicate, s.negated) for s in statements if s.subject == member}
        while (
            new := {(r.predicate, r.negated) for r in rules if (r.subject, False) in known} - known
        ):
            known |= new
        if any((predicate, not negated) in known for predicate, negated in known):
            return False
    return True


def entails(statements: Iterable[Statement], goal: Statement) -> bool:
    """By refutation: the goal follows if a counterexample cannot exist."""
    who = "somebody new" if goal.every else goal.subject
    counterexample = [Statement(who, goal.predicate, not goal.negated)]
    if goal.every:
        counterexample.append(Statement(who, goal.subject))
    return not consistent([*statements, *counterexample])
