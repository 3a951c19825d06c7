"""What is measured on an arm's greedy replies, and how two arms compare on each measure."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np

from reasonscope import stats
from reasonscope.stats import CHANGE, SHARE, UNBOUNDED, Array, Bounds, Comparison

NO_ANSWER = -1
LOOP = 0.5  # a reply with more repetition than this has collapsed
CUT_OFF_SHARE = 0.2  # an arm with more of its replies cut off is flagged
CUT_OFF_ADVICE = "If they are still fluent, raise max_new_tokens or the thinking budget."

Evidence = dict[str, Comparison]  # by measure; the two shares have an entry for each option


@dataclass(frozen=True)
class Answers:
    """One arm on one split of a task. Every array's first axis is the item."""

    items: Array  # their positions in the task, in order
    groups: Array
    gold: Array  # index of the right option; 0 for an open question
    stated: Array  # index of the option that the reply gave, likewise; or NO_ANSWER
    score: Array
    readout: Array  # [item, option] log-likelihoods; -inf where an item lacks the option
    unrelated: Array  # open questions: the score against another item's reference
    repetition: Array
    length: Array
    cut_off: Array

    def __getitem__(self, items: slice | Array) -> "Answers":
        return Answers(*(values[items] for values in vars(self).values()))

    def shared_with(self, other: "Answers") -> "Answers":
        return self[np.isin(self.items, other.items)]

    @property
    def parsed(self) -> Array:
        return self.stated != NO_ANSWER

    @property
    def forced(self) -> Array:
        return self.readout.argmax(axis=1)

    @property
    def collapsed(self) -> Array:
        return (self.repetition > LOOP) | (self.length == 0)

    @property
    def discriminates(self) -> bool:
        """Whether there are options to tell apart: two that are each right for some item."""
        return any(True for _ in _pairs(self))


def repetition(tokens: Sequence[int]) -> float:
    """The share of a reply's four-token runs that it has already used."""
    runs = list(zip(*(tokens[start:] for start in range(4)), strict=False))
    return 1 - len(set(runs)) / len(runs) if runs else 0.0


def discrimination(weights: Array, arm: Answers) -> Array:
    """Over pairs of options, the mean AUC of their log-likelihood difference."""
    readout = np.where(np.isfinite(arm.readout), arm.readout, np.nan)
    return _mean(
        stats.auc(weights, np.where(rows, readout[:, a] - readout[:, b], np.nan), arm.gold == a)
        for a, b, rows in _pairs(arm)
    )


def dprime(weights: Array, arm: Answers) -> Array:
    """Over pairs of options, the mean d' of the forced choices that fell on either."""
    forced = arm.forced
    return _mean(
        stats.dprime(
            weights,
            np.select([~rows, forced == a, forced == b], [np.nan, 1, 0], np.nan),
            arm.gold == a,
        )
        for a, b, rows in _pairs(arm)
    )


def weigh(before: Answers, after: Answers) -> Evidence:
    """Every measure that applies, on the same items without and with steering."""
    both = before.parsed & after.parsed
    evidence = {
        "score": weigh_one("score", before, after),
        "parse_rate": _means(before, after, lambda arm: arm.parsed),
        "parsed_score": _ratio(before, after, lambda arm: np.where(arm.parsed, arm.score, np.nan)),
        "shared_score": weigh_one("score", before[both], after[both]),
        "collapsed": _means(before, after, lambda arm: arm.collapsed),
        "repetition": _means(before, after, lambda arm: arm.repetition),
        "cut_off": _means(before, after, lambda arm: arm.cut_off),
        "length": _means(before, after, lambda arm: arm.length, UNBOUNDED),
    }
    options = np.eye(before.readout.shape[1])
    if len(options):
        evidence["stated_share"] = _ratio(
            before, after, lambda arm: np.where(arm.parsed[:, None], options[arm.stated], np.nan)
        )
        evidence["forced_share"] = _means(before, after, lambda arm: options[arm.forced])
    if before.discriminates:
        evidence["discrimination"] = weigh_one("discrimination", before, after)
        evidence["dprime"] = stats.compare(dprime, before, after, before.groups, UNBOUNDED)
    elif not np.isnan(before.unrelated).all():
        evidence["unrelated_score"] = _means(before, after, lambda arm: arm.unrelated)
        evidence["own_score"] = _means(before, after, lambda arm: arm.score - arm.unrelated, CHANGE)
    return evidence


def weigh_one(criterion: str, before: Answers, after: Answers) -> Comparison:
    """Only a main measure: "score" or "discrimination"."""
    if criterion == "score":
        return paired(before.score, after.score, before.groups)
    return stats.compare(discrimination, before, after, before.groups, SHARE)


def weigh_swap(plain: tuple[Answers, Answers], swapped: tuple[Answers, Answers]) -> Evidence:
    """Each pair is unsteered and steered. Reasoning survives moved options; a pet label cannot."""
    before, after = swapped
    old, new = (a.shared_with(b).forced == b.forced for a, b in zip(plain, swapped, strict=True))
    criteria = ["score", "discrimination"] if before.discriminates else ["score"]
    evidence = {f"swapped_{name}": weigh_one(name, before, after) for name in criteria}
    return evidence | {"swap_agreement": paired(old, new, before.groups)}


def paired(old: Array, new: Array, groups: Array, bounds: Bounds = SHARE) -> Comparison:
    before, after = (stats.mean(values, groups, bounds) for values in (old, new))
    return Comparison(before, after, stats.difference(new, old, groups, bounds))


def _pairs(arm: Answers) -> Iterator[tuple[int, int, Array]]:
    """Pairs of options, each with the items that offer both and have either as the right one."""
    offered = np.isfinite(arm.readout)
    for a, b in combinations(range(offered.shape[1]), 2):
        both = offered[:, a] & offered[:, b]
        first, second = both & (arm.gold == a), both & (arm.gold == b)
        if first.any() and second.any():
            yield a, b, first | second


def _mean(pairs: Iterator[Array]) -> Array:
    """A draw can miss every item of an option; its other pairs still count."""
    values = np.array(list(pairs))  # [pair, draw]
    with np.errstate(invalid="ignore"):
        return np.nansum(values, axis=0) / np.isfinite(values).sum(axis=0)


def _means(
    before: Answers, after: Answers, values: Callable[[Answers], Array], bounds: Bounds = SHARE
) -> Comparison:
    return paired(values(before), values(after), before.groups, bounds)


def _ratio(before: Answers, after: Answers, values: Callable[[Answers], Array]) -> Comparison:
    """A mean over each arm's own parsed replies, which need not be the same items."""
    return stats.compare(stats.average, values(before), values(after), before.groups, SHARE)
