"""A task's arms in order, with a paired test of each two."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import combinations
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from reasonscope.evidence.answers import Answers
from reasonscope.evidence.measures import Measures
from reasonscope.evidence.stats import Array, Comparison, Estimate
from reasonscope.evidence.stored import Row
from reasonscope.vectors import UNSTEERED

LEVEL = 0.05  # the chance that any of a task's tests finds a difference that is not there


class Entrant(NamedTuple):
    """A vector at its chosen strength, or a prompt without steering."""

    arm: str = UNSTEERED
    strength: float = 0.0
    variant: str = "weak"


BASELINE, PROMPTING = Entrant(), Entrant(variant="strong")


def holm(p: ArrayLike) -> Array:
    """Returns Holm's adjusted p-values, which hold however the tests depend on each other."""
    values = np.asarray(p, dtype=float)
    order, adjusted = np.argsort(values), np.empty_like(values)
    adjusted[order] = np.maximum.accumulate(values[order] * np.arange(len(values), 0, -1))
    return adjusted.clip(max=1)


def corrected(tests: list[Row]) -> list[Row]:
    """Returns rows that each have a `p`, with `p_holm` added."""
    adjusted = holm([test["p"] for test in tests])
    return [test | {"p_holm": float(p)} for test, p in zip(tests, adjusted, strict=True)]


def figures(name: str, estimate: Estimate) -> Row:
    """Returns an estimate and the ends of its interval, as columns with this name."""
    ends = {"": estimate.value, "_low": estimate.low, "_high": estimate.high}
    return {name + end: float(value) for end, value in ends.items()}


def rank(arms: Mapping[Entrant, Answers]) -> dict[str, list[Row]]:
    """Returns the rows of `ranking` and `ranking_tests` for a task's arms, `BASELINE` among them.

    They compete on the measure that dev chose strengths by, which no preference can raise.
    """
    baseline = arms[BASELINE]
    has_auc = Measures(baseline, baseline).placed_discrimination is not None

    def compare(before: Entrant, after: Entrant) -> Comparison | None:
        measures = Measures(arms[before], arms[after])
        found = measures.placed_discrimination if has_auc else measures.score
        return found if found and np.isfinite(found.change.value) else None

    reached = {each: found.after for each in arms if (found := compare(BASELINE, each))}
    if not has_auc:
        # A judge may skip other replies in each arm, so an arm's own mean is of other items.
        reached = {
            each: replace(own, value=reached[BASELINE].value + found.change.value)
            for each, own in reached.items()
            if (found := compare(BASELINE, each))
        }
    order = _in_order(reached, baseline.asked.direction)
    order += [each for each in arms if each not in reached]
    places = dict(enumerate(order, start=1))
    tests = corrected(
        [
            {"rank": a, "other_rank": b, "p": float(found.change.p())}
            | figures("difference", found.change)
            for a, b in combinations(places, 2)
            if (found := compare(places[b], places[a]))
        ]
    )
    apart = [{test["rank"], test["other_rank"]} for test in tests if test["p_holm"] < LEVEL]
    about = {"measure": "discrimination" if has_auc else "score"}
    rows = [
        {"rank": place, "direction": baseline.asked.direction, **about, **each._asdict()}
        | (figures("value", reached[each]) if each in reached else {})
        | {"tied_with": [n for n in places if n != place and {n, place} not in apart]}
        for place, each in places.items()
    ]
    return {"ranking": rows, "ranking_tests": tests}


def _in_order(reached: Mapping[Entrant, Estimate], direction: int) -> list[Entrant]:
    """The best first. Of equals, no steering comes first, and then the prompt."""
    moves = {each: round(own.value - reached[BASELINE].value, 9) for each, own in reached.items()}
    # Raising a behaviour and lowering it are different feats, so their sizes are not compared.
    way = direction or np.sign(max(moves.values(), key=abs, default=0))
    return sorted(moves, key=lambda each: (-way * moves[each], each != BASELINE, each != PROMPTING))
