"""Every interval and test in the project.

The unit of evidence is the group: rows that share a label (the samples of an item, the items of
a story) are resampled together. Comparisons are paired by putting both arms in one statistic.
An interval is Student's t on the bootstrap's standard error, which stays usable at the small
levels that many comparisons need, where percentiles of the draws would not.

    mean(correct, item_ids, bounds=SHARE).low
    difference(steered, unsteered, item_ids, bounds=SHARE).p()
    interval(lambda weights: average(weights, moved) / average(weights, gap), item_ids)
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import special

Array = NDArray[Any]
Bounds = tuple[float, float]

SHARE: Bounds = (0.0, 1.0)
CHANGE: Bounds = (-1.0, 1.0)  # of a share
UNBOUNDED: Bounds = (-math.inf, math.inf)
DRAWS = 500  # the standard error is then within about 3%


@dataclass(frozen=True)
class Estimate:
    """A figure with its standard error from `n` groups: floats, or arrays of one shape."""

    value: Any
    se: Any
    n: Any
    bounds: Bounds = UNBOUNDED

    def margin(self, alpha: float = 0.05) -> Any:
        """Returns half the width of the interval at the two-sided level `alpha`."""
        return special.stdtrit(np.maximum(self.n - 1, 1), 1 - alpha / 2) * self.se

    @property
    def low(self) -> Any:
        """The lower end of the 95% interval."""
        return np.clip(self.value - self.margin(), *self.bounds)

    @property
    def high(self) -> Any:
        """The upper end of the 95% interval."""
        return np.clip(self.value + self.margin(), *self.bounds)

    def p(self, null: float = 0.0) -> Any:
        """Returns the two-sided p-value: under 0.05 exactly when the interval leaves out `null`."""
        with np.errstate(divide="ignore", invalid="ignore"):
            t = np.nan_to_num(np.abs(self.value - null) / self.se, nan=0.0)
        return 2 * special.stdtr(np.maximum(self.n - 1, 1), -t)

    def __getitem__(self, index: Any) -> "Estimate":
        return Estimate(self.value[index], self.se[index], self.n[index], self.bounds)


@dataclass(frozen=True)
class Comparison:
    """A figure without and with steering, and its paired change."""

    before: Estimate
    after: Estimate
    change: Estimate


def interval(statistic: Callable[[Array], Array], groups: ArrayLike) -> Estimate:
    """Bootstraps any statistic that maps weights [draw, row] to [draw, ...], NaN where undefined.

    `groups` labels each row. Data that never vary get an interval of no width.
    """
    weights, n = _resample(groups)
    return _summarise(statistic(weights), n, UNBOUNDED)


def unpaired(before: Array, after: Array, groups: ArrayLike, bounds: Bounds) -> Comparison:
    """Compares the means of two arms that may leave out different rows, which are NaN."""
    weights, n = _resample(groups)
    old, new = average(weights, before), average(weights, after)
    change = _summarise(new - old, n, change_bounds(bounds))
    return Comparison(_summarise(old, n, bounds), _summarise(new, n, bounds), change)


def mean(
    values: ArrayLike, groups: ArrayLike | None = None, bounds: Bounds = UNBOUNDED
) -> Estimate:
    """The mean over rows of `values` [row, ...], leaving NaN out; by default a row is a group.

    This is `interval` with endless draws: for a mean, their variance has a closed form.
    """
    x = np.asarray(values, dtype=float)
    shape, x = x.shape[1:], x.reshape(len(x), math.prod(x.shape[1:]))
    codes, n = _codes(np.arange(len(x)) if groups is None else groups)
    seen, width = ~np.isnan(x), x.shape[1]
    cells = (codes[:, None] * width + np.arange(width))[seen]
    counts = np.bincount(cells, minlength=n * width).reshape(n, width)  # [group, column]
    sums = np.bincount(cells, x[seen], n * width).reshape(n, width)
    with np.errstate(divide="ignore", invalid="ignore"):
        value = sums.sum(0) / counts.sum(0)
        variance = np.square(sums - value * counts).sum(0) / counts.sum(0) ** 2
        spread = np.fmax.reduce(np.abs(sums / counts - value), axis=0, initial=0)
    # Data that vary show how far a group can lie from the mean; otherwise only the bounds do.
    reach = np.where(spread > 1e-12, spread, _reach(value, bounds))
    parts = (value, variance, (counts > 0).sum(0), reach)
    value, variance, used, reach = (part.reshape(shape) for part in parts)
    return _estimate(value, variance, used, reach, bounds)


def difference(
    a: ArrayLike, b: ArrayLike, groups: ArrayLike | None = None, bounds: Bounds = UNBOUNDED
) -> Estimate:
    """The paired mean of a - b; `.p()` is the paired test. `bounds` are those of a and of b."""
    return mean(
        np.asarray(a, dtype=float) - np.asarray(b, dtype=float), groups, change_bounds(bounds)
    )


def false_discovery(p: ArrayLike) -> Array:
    """Benjamini and Hochberg's adjusted p-values: keep those below the rate you accept."""
    # SciPy has this in scipy.stats, whose import would hold up a page.
    values = np.nan_to_num(np.asarray(p, dtype=float), nan=1.0)
    order, adjusted = np.argsort(-values), np.empty_like(values)
    ranks = np.arange(len(values), 0, -1)
    adjusted[order] = np.minimum.accumulate(values[order] * len(values) / ranks)
    return adjusted


def average(weights: Array, values: ArrayLike) -> Array:
    """Returns the mean of `values` [row, ...] in each of `interval`'s draws, leaving NaN out."""
    x = np.asarray(values, dtype=float)
    seen = ~np.isnan(x)
    with np.errstate(invalid="ignore"):
        return np.tensordot(weights, np.where(seen, x, 0), 1) / np.tensordot(weights, seen, 1)


def auc(scores: Array, positive: Array) -> float:
    """Returns the chance that a positive row outscores one that is not. A tie counts half."""
    return float(beaten(scores[positive], scores[~positive], np.ones((~positive).sum())).mean())


def beaten(scores: Array, rivals: Array, weights: Array) -> Array:
    """Returns, for each score, the weighted share of rivals under it. A tie counts half."""
    order = np.argsort(rivals)
    below = np.append(0, np.cumsum(weights[order])) / weights.sum()
    return below[np.searchsorted(rivals[order], scores[:, None] + [-1e-7, 1e-7])].mean(axis=1)


def _summarise(draws: Array, n: int, bounds: Bounds) -> Estimate:
    value, resampled = np.asarray(draws[0]), draws[1:]
    defined = np.isfinite(resampled)
    used = defined.sum(axis=0)
    with np.errstate(divide="ignore", invalid="ignore"):
        centre = resampled.sum(axis=0, where=defined) / used
        squares = np.square(resampled - centre).sum(axis=0, where=defined)
        variance = np.where(used > 1, squares / (used - 1), np.inf)
    return _estimate(value, variance, np.full(value.shape, n), _reach(value, bounds), bounds)


def _estimate(value: Array, variance: Array, n: Array, reach: Array, bounds: Bounds) -> Estimate:
    # Resampling cannot see what the sample lacks, so count two more groups at `reach` from the
    # value. For paired shares this is close to Bonett and Price's interval.
    with np.errstate(divide="ignore", invalid="ignore"):
        se = np.where(n > 1, np.sqrt(variance * n / (n - 1) + 2 * (reach / n) ** 2), np.inf)
    return Estimate(value[()], se[()], n[()], bounds)


def _reach(value: Array, bounds: Bounds) -> Array:
    """The distance to the farther bound, or 0 if there is none."""
    reach = np.maximum(value - bounds[0], bounds[1] - value)
    return np.where(np.isfinite(reach), reach, 0.0)


def change_bounds(bounds: Bounds) -> Bounds:
    """Returns the bounds of the difference between two values that have these bounds."""
    return bounds[0] - bounds[1], bounds[1] - bounds[0]


def _resample(groups: ArrayLike) -> tuple[Array, int]:
    codes, n = _codes(groups)
    return _weights(n)[codes].T, n


def _codes(groups: ArrayLike) -> tuple[Array, int]:
    labels, codes = np.unique(np.asarray(groups), return_inverse=True)
    return codes, len(labels)


@lru_cache(maxsize=4)
def _weights(n: int) -> Array:
    """[group, draw]: how often each group is drawn. Draw 0 is the sample itself."""
    picks = np.random.default_rng(0).integers(max(n, 1), size=(n, DRAWS + 1))
    picks[:, 0] = np.arange(n)
    cells = picks * (DRAWS + 1) + np.arange(DRAWS + 1)
    return np.bincount(cells.ravel(), minlength=picks.size).reshape(picks.shape).astype(float)
