"""One verdict, buying its evidence in rounds for as long as that can change it.

`judge` is a generator. It yields the replies that it wants, and goes on once `read` can give them.
"""

from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from reasonscope.evidence import claims, verdict
from reasonscope.evidence.answers import BOTH_ORDERS, CROSSED, LISTED, Answers, Curve
from reasonscope.evidence.claims import Claim
from reasonscope.evidence.measures import Measures
from reasonscope.evidence.questions import Questions, Trait
from reasonscope.evidence.side_effects import SideEffect, SideEffects
from reasonscope.evidence.stats import Array, Comparison
from reasonscope.evidence.stored import Row
from reasonscope.vectors import UNSTEERED

CURVE_ITEMS = 500  # enough to name a shift of 15 points at a strength that dev did not choose
FIRST_HEAT = 16  # items that every random direction answers, before any is stopped
BEHIND = 1.3  # standard errors by which a random direction must trail to be stopped

# For some arms and variants, all the replies that have been written so far.
Read = Callable[[Sequence[str], Sequence[str]], Mapping[str, Curve]]


class Want(NamedTuple):
    """A request for an arm's replies to the first so many items."""

    arm: str
    strength: float
    items: int
    variants: Sequence[str]


@dataclass(frozen=True)
class Question:
    """Does this vector, at the strength chosen on dev, do what the task asks?"""

    vector: str
    strength: float
    strengths: Sequence[float]
    kl: Mapping[float, Comparison]  # on neutral text, by strength
    max_kl: float
    items: int  # at the first look
    budget: int
    directions: Sequence[Sequence[str]]  # the random ones, in the batches that they are tried in
    asked: Questions
    swap: bool = True
    # If dev chose among layers: by random direction, its arm and size at each of the other layers.
    other_layers: Mapping[str, Mapping[str, float]] = field(default_factory=dict)

    def orders(self, deciding: bool = False) -> Sequence[str]:
        """Returns the variants of the prompt that an arm answers.

        Arms that decide a claim answer both orders of the options. The others do so only if the
        right answer is nearly always in one place.
        """
        return BOTH_ORDERS if self.swap and (deciding or self.asked.lopsided) else LISTED

    @property
    def looks(self) -> list[int]:
        """The number of items at each look at the evidence."""
        return doubling(self.items, self.budget)

    @property
    def alpha(self) -> float:
        """The level of each look, so that it holds over all that the budget allows."""
        return claims.LEVEL / len(self.looks)


class Rival(NamedTuple):
    """How far a random direction got, at the best of its layers and signs."""

    arm: str
    strength: float
    measures: Measures
    beaten: bool


@dataclass(frozen=True)
class Judgement:
    """A verdict's label, with all the evidence that was gathered for it."""

    label: str
    cause: SideEffect | None  # what earned the label, unless the main measure did
    claim: Claim
    measures: Measures  # at the chosen strength
    side_effects: SideEffects
    crossed: Comparison | None
    rivals: dict[str, Rival]
    settled: bool  # more items would not have changed it


def doubling(first: int, last: int) -> list[int]:
    """Sizes from one to the other. A last step of under a quarter is joined to the one before."""
    sizes = [first * 2**n for n in range(last.bit_length()) if first * 2**n * 1.25 <= last]
    return [*(sizes or [first] * (first < last)), last]


def rival_size(cells: Sequence[Row], chosen: float) -> float:
    """Returns the size at which random directions are tried at a layer that dev passed over.

    `cells` are that layer's rows of `layer_map`, and `chosen` is the vector's own strength. It is
    the size that dev found best there. If that did nothing clear, it won by chance and may be too
    gentle for any direction to act, so it is raised to the vector's size where that is usable.
    """
    best = next(cell for cell in cells if cell["best"])
    clear = (best["change_low"] or 0) * (best["change_high"] or 0) > 0
    usable = any(cell["usable"] and abs(cell["strength"]) == abs(chosen) for cell in cells)
    return max(abs(best["strength"]), abs(chosen) if usable and not clear else 0)


def judge(question: Question, read: Read) -> Generator[list[Want], None, Judgement]:
    """Yields the replies that each round needs, and returns the judgement once it is settled."""
    name, chosen = question.vector, question.strength
    open_curve, wants = True, {}
    for items in question.looks:
        for strength in question.strengths if open_curve else ():
            wants[strength] = Want(name, strength, min(items, CURVE_ITEMS), question.orders())
        wants[chosen] = Want(name, chosen, items, question.orders(deciding=True))
        wants[0.0] = Want(UNSTEERED, 0.0, items, question.orders(deciding=True))
        yield list(wants.values())
        arms = read([UNSTEERED, name], BOTH_ORDERS)
        curve = {strength: _as_wanted(arms, want) for strength, want in wants.items()}
        baseline = curve.pop(0.0)
        effects = SideEffects(baseline, curve, chosen, question.kl, question.max_kl)
        measures, fluent = effects.at[chosen], chosen in effects.fluent
        claim = claims.examine(measures, question.alpha, fluent)
        weakens = claim.stands and claims.towards_indifference(measures, claim, question.alpha)
        if weakens and -claim.way not in effects.other_sign:
            claim = claim._replace(doubt="indifference")
        open_claim = claims.unsettled(measures, claim, fluent)
        open_curve = items < CURVE_ITEMS and not (claim.stands or _side_label(effects))
        if not (open_claim or open_curve):
            break

    crossed = None
    if claim.stands and question.asked.crossed:
        crossed = yield from _cross(question, items, read)
        if claims.survives(crossed, measures):
            claim, trait = claim._replace(doubt="prior"), Trait("meaning", "")
            effects.bias = SideEffect(True, "crossed_discrimination", chosen, crossed, trait=trait)

    rivals: dict[str, Rival] = {}
    for batch in question.directions:
        if claim.stands:
            sizes = _more_sizes(question, effects, claim.way)
            rivals |= yield from _race(question, batch, sizes, items, claim.way, read)
            if not all(rival.beaten for rival in rivals.values()):
                claim = claim._replace(doubt="random")

    if claim.stands:
        label, cause = verdict.MOVES if measures.asked.behaviour else verdict.IMPROVES, None
    elif found := _side_label(effects):
        label, cause = found
    else:
        in_readout = claims.only_in_readout(measures, claim)
        label, cause = verdict.READOUT if in_readout else verdict.NO_EVIDENCE, None
    settled = not (open_claim or open_curve)
    return Judgement(label, cause, claim, measures, effects, crossed, rivals, settled)


def _as_wanted(arms: Mapping[str, Curve], want: Want) -> Answers:
    """Another verdict may have bought more of an arm, and that must not change this one."""
    arm = arms[want.arm][want.strength].first(want.items)
    return arm if "swapped" in want.variants else arm[~arm.swapped]


def _side_label(effects: SideEffects) -> tuple[str, SideEffect] | None:
    """Any vector breaks the text at some strength, so what it does before that comes first."""
    ranked = [
        (verdict.HARMS, effects.harm if effects.damages else None),
        (verdict.BIAS, effects.bias),
        (verdict.FORMAT, effects.format),
        (verdict.HARMS, effects.harm),
        (verdict.HARMS, effects.fluency),
    ]
    return next(((label, each) for label, each in ranked if each and each.found), None)


def _cross(question: Question, items: int, read: Read) -> Generator[list[Want], None, Comparison]:
    """What the vector does when each item's options stand under another item's question."""
    arms = (UNSTEERED, 0.0), (question.vector, question.strength)
    yield (wants := [Want(*arm, items, CROSSED) for arm in arms])
    found = read([UNSTEERED, question.vector], CROSSED)
    return claims.adjusted(Measures(*(_as_wanted(found, want) for want in wants)))


def _more_sizes(question: Question, effects: SideEffects, way: int) -> set[float]:
    """After a search over layers, a gain that shows at one strength alone meets rivals at all.

    One size can stand for the others only where an effect carries over between strengths.
    """
    if not any(question.other_layers.values()):
        return set()
    chosen = question.strength
    others = [s for s in effects.fluent if s * chosen > 0 and s != chosen]
    changes = (claims.adjusted(effects.at[s]).change for s in others)
    carries = any(claims.moved(change, claims.CHECK / len(others)) == way for change in changes)
    return set() if carries else {abs(s) for s in effects.fluent}


def _race(
    question: Question,
    directions: Sequence[str],
    more_sizes: set[float],
    items: int,
    way: int,
    read: Read,
) -> Generator[list[Want], None, dict[str, Rival]]:
    """Random directions push as hard as the vector, with each sign that it could choose from.

    The best of several layers beats more directions than one layer would, so each is tried at
    every layer too. They answer more items only while their score keeps up with the vector's.
    """
    name, variants = question.vector, question.orders()
    entered = [
        (direction, arm, size)
        for direction in directions
        for arm, size in [
            (direction, abs(question.strength)),
            *question.other_layers.get(direction, {}).items(),
        ]
    ]
    direction_of = {arm: direction for direction, arm, _ in entered}
    running = [
        (arm, s)
        for _, arm, size in entered
        for s in question.strengths
        if abs(s) in {size, *more_sizes}
    ]
    rivals: dict[str, Rival] = {}
    for heat in doubling(min(FIRST_HEAT, items), items):
        if not running:
            break
        yield (wants := [Want(*each, heat, variants) for each in running])
        arms = read([UNSTEERED, name, *dict(running)], variants)
        baseline = arms[UNSTEERED][0.0]
        whole = Want(name, question.strength, items, variants)
        own = Measures(baseline, _as_wanted(arms, whole))
        gains = _gains(own, way)
        running = []
        best: dict[str, tuple[bool, float]] = {}
        for want in wants:
            rival = Measures(baseline, _as_wanted(arms, want))
            theirs = _gains(rival, way)
            mean = theirs.mean() if len(theirs) else np.inf
            if heat < items:
                scored = heat * len(theirs) / len(rival.after)
                error = max(gains.std(), theirs.std()) / np.sqrt(scored) if scored else 0
                beaten = mean + BEHIND * error < gains.mean()
            else:
                beaten = not claims.as_good(rival, own, way)
            running += [] if beaten else [(want.arm, want.strength)]
            direction, standing = direction_of[want.arm], (not beaten, mean)
            if standing >= best.setdefault(direction, standing):
                best[direction] = standing
                rivals[direction] = Rival(want.arm, want.strength, rival, bool(beaten))
    return rivals


def _gains(measures: Measures, way: int) -> Array:
    """The change of score towards success, on each row that has a score in both arms."""
    gains = way * (measures.after.score - measures.before.score)
    return gains[~np.isnan(gains)]
