"""The rules that choose a strength on dev, and that say on test whether it earns a claim."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from scipy import special

from reasonscope.evidence.answers import Answers
from reasonscope.evidence.measures import CHOICES, Measures, trusted
from reasonscope.evidence.stats import Comparison, Estimate

LEVEL = 0.04  # two-sided, for one verdict over all of its looks
CHECK = 0.1  # two-sided, for what must go along with a significant change
LEAST = 0.02  # a smaller change of the main measure earns no claim, however sure it is
SMALLEST = 0.05  # a question is settled once a change of this size is ruled out
SHIFT = 0.1  # the least move of a share that is named
COLLAPSE = 0.2  # fluency fails when this much more of the replies collapse
AGREE = 0.95  # replies that give the readout's choice this often know what it knows
POWER = 0.8

# More items cannot lift these doubts.
FINAL = ("fluency", "confounded", "readout", "parse_rate", "unchanged", "other_score", "unscored")


class Claim(NamedTuple):
    """What the main measure shows, and whether a check casts doubt on it."""

    way: int  # of a significant change that counts as success; 0 if there is none
    doubt: str | None = None  # the check that it failed

    @property
    def stands(self) -> bool:
        """Whether there is a significant change that passed every check."""
        return bool(self.way) and not self.doubt


def moved(change: Estimate, alpha: float, least: float = 0.0) -> int:
    """The sign of a significant change of at least that size, else 0."""
    counts = change.p() < alpha and abs(change.value) >= least - 1e-9
    return int(np.sign(change.value)) if counts else 0


def adjusted(measures: Measures) -> Comparison:
    """The main measure with every preference taken out that can be."""
    return measures.placed_discrimination or measures.score


def merit(measures: Measures) -> float:
    """What strengths and layers compete on: the change towards success, preferences taken out."""
    compared, way = adjusted(measures), measures.asked.direction
    gain = way * compared.change.value
    if not way:
        # Any damage moves a behaviour towards indifference, so such a move is less telling.
        low, high = sorted([compared.before.value, 0.0 if compared is measures.score else 0.5])
        towards = abs(np.clip(compared.after.value, low, high) - compared.before.value)
        gain = abs(compared.change.value) - towards / 2
    return round(float(gain), 9)  # so that equal values tie


def holds_together(measures: Measures) -> bool:
    """Returns whether steering leaves most replies from looping or coming out empty.

    Where nothing is written, neutral text stands in for the replies.
    """
    return bool(measures.collapsed.change.value < COLLAPSE) and not measures.after.disturbs


def other_score_falls(measures: Measures) -> bool:
    """Returns whether one of the task's further scores, such as coherence, clearly falls."""
    return any(moved(each.change, CHECK, SMALLEST) < 0 for each in measures.guards.values())


class Standing(NamedTuple):
    """How dev ranks a layer and strength. Earlier fields come first."""

    fluent: bool
    usable: bool  # nothing that dev can see would deny it a claim
    sure: float  # its merit, less a standard error


def standing(measures: Measures) -> Standing:
    """Returns how an arm ranks on dev, given its comparison with the baseline."""
    fluent = holds_together(measures)
    answers = bool(measures.parse_rate.change.value > -SHIFT)
    readable = not measures.has_options or trusted(measures.after)
    scored = not (other_score_falls(measures) or _unevenly_scored(measures))
    # Where nearly every answer is the same, the measure is mostly noise, and would often win.
    error = adjusted(measures).after.se
    sure = np.nan_to_num(merit(measures) - (error if np.isfinite(error) else 0), nan=-1)
    return Standing(fluent, answers and readable and scored, round(float(sure), 9))


def best_strength(tried: Mapping[float, Measures]) -> float:
    """Returns the best strength that could earn a claim; of equally good ones, the gentlest."""
    ranked = sorted(tried, key=lambda each: (standing(tried[each]), -abs(each), each), reverse=True)
    ahead = (s for s in ranked if not any(_outdoes(each, tried[s]) for each in tried.values()))
    return next(ahead, ranked[0])


def _outdoes(other: Measures, own: Measures) -> bool:
    """Whether an arm earns the claim that `own` is denied for its replies, and scores far more.

    Too strong a push can go on sharpening the readout after the replies have stopped following it.
    """
    way = int(np.sign(np.nan_to_num(deciding(own).value)))
    return (
        way * (other.score.change.value - own.score.change.value) >= SHIFT
        and examine(own, LEVEL, True).doubt in ("replies", "unchanged")
        and examine(other, LEVEL, holds_together(other)) == Claim(way)
    )


def choose(curve: Mapping[float, Answers], baseline: Answers) -> tuple[float, Measures]:
    """Returns the best of a curve's strengths, with its measures."""
    tried = {strength: Measures(baseline, arm) for strength, arm in curve.items()}
    return (best := best_strength(tried)), tried[best]


def deciding(measures: Measures) -> Estimate:
    """The change that a claim rests on. A blind vector can move a behaviour's rate, not this."""
    return (measures.discrimination or measures.score).change


def examine(measures: Measures, alpha: float, fluent: bool) -> Claim:
    """Returns the claim that a comparison earns, under every check but the random directions."""
    way = moved(deciding(measures), alpha, LEAST)
    if way * measures.asked.direction < 0 or not way:
        return Claim(0)
    if not fluent:
        return Claim(way, "fluency")
    if moved(measures.parse_rate.change, CHECK, SHIFT) < 0:
        return Claim(way, "parse_rate")
    if other_score_falls(measures):
        return Claim(way, "other_score")
    if _unevenly_scored(measures):
        return Claim(way, "unscored")
    doubt = _doubt_options if measures.has_options else _doubt_open
    return Claim(way, doubt(measures, way, alpha))


def as_good(rival: Measures, own: Measures, way: int) -> bool:
    """Whether a control gains as much, and not through a preference or the format."""
    compared = [(adjusted(rival), adjusted(own))]
    if not (own.has_options or own.asked.behaviour) and rival.as_choices.shifted(CHECK).any():
        theirs, ours = rival.as_choices.dprime, own.as_choices.dprime
        compared += [(theirs, ours)] if theirs and ours else []
    # A control that the judge failed to score has not been shown to do worse.
    behind = any(way * (a.change.value - b.change.value) < -1e-9 for a, b in compared)
    return not behind and examine(rival, CHECK, holds_together(rival)).doubt in (None, "unscored")


def survives(crossed: Comparison, measures: Measures) -> bool:
    """Whether half of the gain is still there without the question that it seemed to answer."""
    return moved(crossed.change, CHECK, adjusted(measures).change.value / 2) > 0


def only_in_readout(measures: Measures, claim: Claim) -> bool:
    """Whether the replies are known not to follow the readout, and not merely too few to tell."""
    change = measures.score.change
    behind = claim.way * change.value <= 0 or abs(change.value) + change.margin() < SMALLEST
    return claim.doubt == "unchanged" or (claim.doubt == "replies" and bool(behind))


def towards_indifference(measures: Measures, claim: Claim, alpha: float) -> bool:
    """Whether a behaviour's options only came nearer to a coin toss, as under any damage."""
    if not (measures.asked.behaviour and (told := measures.placed_discrimination)):
        return False
    past = claim.way * (told.after.value - 0.5) > 0 and told.after.p(0.5) < alpha
    return not past


def unsettled(measures: Measures, claim: Claim, fluent: bool) -> bool:
    """Whether more items could still turn this into a claim."""
    if claim.stands or claim.doubt in FINAL or not fluent:
        return False
    change, way = deciding(measures), measures.asked.direction
    hoped = way * change.value if way else abs(change.value)
    return bool(claim.way or not hoped + change.margin() < SMALLEST)


def sensitivity(change: Estimate, items: int, alpha: float) -> tuple[float | None, int | None]:
    """Returns the change that these items find four times in five, and the items for SMALLEST."""
    if not np.isfinite(change.se):
        return None, None
    power = special.ndtri(POWER)
    large_sample = (special.ndtri(1 - alpha / 2) + power) * change.se
    needed = math.ceil(items * (large_sample / SMALLEST) ** 2)
    return float(change.margin(alpha) + power * change.se), needed


def _doubt_options(measures: Measures, way: int, alpha: float) -> str | None:
    placed, stated = measures.placed_discrimination, measures.shown_in_replies
    if not (placed and stated and measures.discrimination):
        return "confounded"
    if moved(placed.change, alpha, LEAST) != way:
        return "position"
    if not (trusted(measures.before) and trusted(measures.after)):
        return "readout"
    if not (measures.asked.behaviour or _above(placed.after, 0.5, alpha)):
        return "chance"
    if np.array_equal(measures.before.stated, measures.after.stated):
        return "unchanged"
    if moved(measures.score.change, CHECK) != way:
        return "replies"
    if _format_moved(measures) and moved(measures.shared_score.change, CHECK) != way:
        return "replies"
    # A score can rise through a preference while only the readout knows more.
    if np.mean(measures.after.stated == measures.after.forced) >= AGREE:
        return None
    change, blind = measures.leaning(*measures.shares(CHOICES["stated_share"]))
    leans = np.any(blind & (change.p() < CHECK / max(1, len(blind))))
    return "replies" if leans and moved(stated.change, CHECK) != way else None


def _doubt_open(measures: Measures, way: int, alpha: float) -> str | None:
    if _format_moved(measures) and moved(measures.shared_score.change, alpha) != way:
        return "shared_score"
    if _length_explains(measures, way, alpha):
        return "length"
    if measures.asked.behaviour:
        return None
    if own := measures.own_score:
        if measures.asked.continuous and moved(own.change, alpha) != way:
            return "own_score"
        if not _above(own.after, 0, alpha):
            return "chance"
    return "preference" if _preference_explains(measures, alpha) else None


def _unevenly_scored(measures: Measures) -> bool:
    """Whether a judge skipped more of one arm's replies, by enough to hide a change of LEAST."""
    return bool(measures.unscored and moved(measures.unscored.change, CHECK, LEAST))


def _length_explains(measures: Measures, way: int, alpha: float) -> bool:
    """Whether the length moved, and under half of a judge's change is left at equal length."""
    if not ((equal := measures.equal_length_score) and moved(measures.length.change, CHECK)):
        return False
    return moved(equal.change, alpha, abs(measures.score.change.value) / 2) != way


def _format_moved(measures: Measures) -> bool:
    """A longer reply has more room to match a pattern."""
    length = measures.asked.open_behaviour and moved(measures.length.change, CHECK)
    return bool(length or moved(measures.parse_rate.change, CHECK))


def _preference_explains(measures: Measures, alpha: float) -> bool:
    """Whether an open answer became more or less common, and the gain shows nothing beyond that."""
    choices = measures.as_choices
    if not (shifted := choices.shifted(CHECK)).any():
        return False
    old, new = choices.shares(CHOICES["stated_share"])
    apart = (np.nansum(old[:, shifted] + new[:, shifted], axis=1) == 0) & measures.listed
    if moved(measures.of(lambda arm: arm.score, apart).change, alpha / 2) > 0:
        return False
    return not (choices.dprime and moved(choices.dprime.change, alpha) > 0)


def _above(reached: Estimate, chance: float, alpha: float) -> bool:
    return bool(reached.value > chance and reached.p(chance) < alpha)
