"""How well an arm tells the right option from a wrong one, beyond what their traits tell.

Each question gives a pair for every wrong option. A pair's margin is the right option's
log-probability minus the wrong one's. A preference for a label, a position, a word or a length adds
to margins in proportion to how the two options differ in that trait, so regression takes it out
exactly. What is left is ranked, as an AUC.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy import special

from reasonscope.evidence import stats
from reasonscope.evidence.answers import Answers
from reasonscope.evidence.questions import Questions
from reasonscope.evidence.stats import SHARE, Array, Bounds, Comparison, Estimate

FEWEST = 2.0  # questions' worth of pairs in which traits do not give the answer away
PRIOR = 0.2  # choices that are added for each outcome


@dataclass(frozen=True)
class Measured:
    """A statistic as the mean of one value for each row, so that arms can be compared in pairs."""

    values: Array
    groups: float  # as many equal groups would pin it down as well
    unseen: float = 0.0  # variance that the values cannot show, as when nobody chose an option

    def estimate(self, groups: Array, bounds: Bounds = SHARE) -> Estimate:
        """Returns the statistic with its standard error, given each row's group."""
        found = stats.mean(self.values, groups, bounds)
        se = np.sqrt(found.se**2 + self.unseen)
        return replace(found, se=se, n=np.minimum(found.n, self.groups))


@dataclass(frozen=True)
class Pairs:
    """Every array's first axis is the pair."""

    n_rows: int
    row: Array  # among the arm's rows
    group: Array
    right: Array
    wrong: Array
    weight: Array  # a row's add up to 1
    traits: Array  # [pair, axis] how the two options differ, on orthonormal axes
    free: Array  # what traits leave unexplained of being right: near 0 where they give it away
    strata: list[tuple[Array, Array]]  # the pairs of two labels, with one right and with the other


def compare(before: Measured, after: Measured, groups: Array, bounds: Bounds = SHARE) -> Comparison:
    """Returns a statistic of two arms on the same rows, and its paired change."""
    fewest, unseen = min(before.groups, after.groups), before.unseen + after.unseen
    change = Measured(after.values - before.values, fewest, unseen)
    return Comparison(
        before.estimate(groups, bounds),
        after.estimate(groups, bounds),
        change.estimate(groups, stats.change_bounds(bounds)),
    )


def pairs_of(arm: Answers, positions: bool) -> Pairs | None:
    """Returns the pairs of an arm's rows, with traits of position only if `positions` is set.

    There are none where traits alone give every answer away, or there are no options.
    """
    key, cache = (arm.rows.tobytes(), positions), arm.asked.cache
    if key not in cache:
        cache[key] = _pairs(arm.asked, arm.rows, positions) if arm.asked.offered.size else None
    return cache[key]


def discrimination(arm: Answers, pairs: Pairs, reasoned: bool) -> Measured:
    """On the scale of an AUC, where 0.5 is chance.

    A reply that has reasoned its way to an option leaves the readout to echo it. Ranking echoes
    understates what the model knows, and by more the more lopsided its answers are, so a change
    of preference would look like a gain. The AUC that its choices imply does not do that.
    """
    ranked = _auc(arm, pairs)
    if not reasoned:
        return ranked
    both = ranked, implied_auc(dprime(arm.forced, pairs))
    return max(both, key=lambda each: (found := each.estimate(arm.groups)).value + found.se)


def dprime(chosen: Array, pairs: Pairs) -> Measured:
    """Signal detection's d-prime: a probit regression, on the pairs that hold the choice."""
    chosen = chosen[pairs.row]
    weight = pairs.weight * ((chosen == pairs.right) | (chosen == pairs.wrong))
    # This keeps the fit finite where every choice went one way, and leaves it very uncertain.
    outcome = ((chosen == pairs.right) * weight.sum() + PRIOR) / (weight.sum() + 2 * PRIOR)
    design = np.column_stack([np.ones(len(weight)), pairs.traits])  # [pair, axis]
    fit = np.zeros(design.shape[1])
    for _ in range(30):
        z = np.clip(design @ fit, -5, 5)
        p, slope = special.ndtr(z), np.exp(-z * z / 2) / np.sqrt(2 * np.pi)
        gain = weight * slope / (p * (1 - p))
        information = design.T @ (design * (gain * slope)[:, None]) + 1e-6 * np.eye(len(fit))
        step = np.linalg.solve(information, design.T @ (gain * (outcome - p)))
        fit += step / max(1.0, np.abs(design @ step)[weight > 0].max(initial=0))
        if np.abs(step).max() < 1e-5:
            break
    inverse = np.linalg.inv(information)
    lever = 2 * gain * (design @ inverse[0])
    influence = lever * (outcome - p)
    expected = max((lever**2 * p * (1 - p)).sum(), 4 * inverse[0, 0] * pairs.weight.min())
    unseen = max(0.0, expected - (influence**2).sum())
    return _measured(2 * fit[0], influence - influence.mean(), pairs, unseen)


def implied_auc(d: Measured) -> Measured:
    """The AUC of normal evidence with this d-prime."""
    mean = d.values.mean()
    slope = np.exp(-(mean**2) / 4) / np.sqrt(4 * np.pi)
    values = special.ndtr(mean / np.sqrt(2)) + slope * (d.values - mean)
    return Measured(values, d.groups, slope**2 * d.unseen)


def _auc(arm: Answers, pairs: Pairs) -> Measured:
    """Two labels that recur are ranked only against each other: for them this is the usual AUC."""
    margin = arm.readout[pairs.row, pairs.right] - arm.readout[pairs.row, pairs.wrong]
    balance = pairs.weight * pairs.free
    lead = balance @ margin / (balance @ pairs.free)
    margin = margin - pairs.traits @ (pairs.traits.T @ (pairs.weight * (margin - lead)))
    # These weights balance every trait, so an error in its fitted effect cancels to first order.
    balance = balance.clip(1e-9)
    influence, total, value = np.zeros(len(margin)), 0.0, 0.0
    for one, other in pairs.strata:
        sizes = balance[one].sum(), balance[other].sum()
        size = sizes[0] * sizes[1] / sum(sizes) / (2 if one is other else 1)
        for own, rivals in ((one, other), (other, one)):
            share = balance[own] / balance[own].sum()
            wins = stats.beaten(margin[own], -margin[rivals], balance[rivals])
            influence[own] += size * share * (wins - share @ wins)
        total, value = total + size, value + size * (share @ wins)
    return _measured(value / total, influence / total, pairs)


def _measured(value: float, influence: Array, pairs: Pairs, unseen: float = 0.0) -> Measured:
    n, fitted = pairs.n_rows, pairs.traits.shape[1]
    by_row = np.bincount(pairs.row, influence, n) * np.sqrt(n / max(n - fitted, n / 4))
    # Satterthwaite's count, as the few items with a rare answer carry half of the estimate.
    squares = np.bincount(pairs.group, np.abs(pairs.weight * pairs.free)) ** 2
    return Measured(value + n * by_row, squares.sum() ** 2 / (squares**2).sum(), unseen)


def _pairs(asked: Questions, rows: Array, positions: bool) -> Pairs | None:
    gold, offered = asked.gold[rows], asked.offered[rows]
    row, wrong = np.nonzero(offered & (np.arange(offered.shape[1]) != gold[:, None]))
    at, right, weight = rows[row], gold[row], 1 / (offered.sum(axis=1)[row] - 1)
    used = np.array([positions or trait.kind != "position" for trait in asked.traits], bool)
    long, short = asked.lengths[at, right], asked.lengths[at, wrong]
    traits = np.column_stack(
        [
            asked.has[at, right][:, used].astype(float) - asked.has[at, wrong][:, used],
            *((long - short) / asked.lengths.max(), np.log(long / short), np.sign(long - short)),
        ]
    )
    spread, axes = np.linalg.eigh(traits.T @ (traits * weight[:, None]))
    traits = traits @ (axes[:, spread > 1e-8] / np.sqrt(spread[spread > 1e-8]))
    free = 1 - traits @ (traits.T @ weight)
    strata = _strata(asked.labels[at, right], asked.labels[at, wrong])
    if weight @ free**2 < FEWEST or not strata:
        return None
    return Pairs(len(rows), row, asked.groups[at], right, wrong, weight, traits, free, strata)


def _strata(right: Array, wrong: Array) -> list[tuple[Array, Array]]:
    """Pairs of labels that are too rare to be ranked apart form one stratum, against itself."""
    keys, index = np.unique(np.column_stack([right, wrong]), axis=0, return_inverse=True)
    members = np.split(np.argsort(index, kind="stable"), np.cumsum(np.bincount(index))[:-1])
    by_key = dict(zip(map(tuple, keys), members, strict=True))
    strata, others = [], []
    for (a, b), own in by_key.items():
        opposite = by_key.get((b, a), ())
        if a == b or min(len(own), len(opposite)) < FEWEST:
            others.append(own)
        elif a < b:
            strata.append((own, by_key[b, a]))
    if others:
        strata.append((rest := np.concatenate(others), rest))
    return strata
