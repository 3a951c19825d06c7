"""What can be read from activations: probes at every layer at once, and features by effect size."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from reasonscope.evidence import stats
from reasonscope.evidence.stats import Array

FOLDS, SHUFFLES, RIDGE = 5, 10, 0.3
AT_ONCE = 2**25  # A tensor on the device holds this many numbers, unless one layer has more.
FEWEST = 4  # Each class needs this many examples.


def folds(labels: Array, worlds: Sequence[str]) -> list[tuple[Array, Array]]:
    """Each fold's train and test indices. No world is on both sides of a fold."""
    # This import and that of scipy.stats take half a second, which most studies need not spend.
    from sklearn.model_selection import StratifiedGroupKFold

    count = min(FOLDS, labels.sum(), (~labels).sum(), len(set(worlds)))
    return list(StratifiedGroupKFold(count).split(labels, labels, worlds))


def held_out(x: Tensor, labelings: Array, splits: list[tuple[Array, Array]]) -> Array:
    """Ridge classifiers' held-out guesses, [labeling, example, layer], from x [example, layer, d].

    The classes are balanced. They are solved in the dual, where all labelings of a fold share one
    Gram matrix for each layer.
    """
    guesses = np.zeros((*labelings.shape, x.shape[1]), bool)
    for train, test in splits:
        spread, centre = torch.std_mean(x[train], dim=0, correction=0)
        scaled = (x - centre).div_(spread + 1e-6).transpose(0, 1)
        gram = scaled @ scaled[:, train].mT / x.shape[2] + 1  # The 1 is the intercept.
        seen, unseen = gram[:, train], gram[:, test]
        for guess, labels in zip(guesses, torch.tensor(labelings[:, train]).to(x), strict=True):
            share = torch.where(labels > 0, labels.mean(), 1 - labels.mean())
            signs = (2 * labels - 1)[None, :, None]
            duals = torch.linalg.solve(
                seen + torch.diag(2 * RIDGE * share), signs.expand(len(seen), -1, 1)
            )
            guess[test] = ((unseen @ duals)[..., 0].T > 0).cpu().numpy()
    return guesses


def _balanced(a: Array, b: Array, worlds: Sequence[str]) -> stats.Estimate:
    """The mean of two classes' accuracies. Each is [example, layer], NaN for the other class."""
    both = stats.interval(lambda w: (stats.average(w, a) + stats.average(w, b)) / 2, worlds)
    # If a rare class is always right, resampling gives it no error, so its own error is a floor.
    first, second = (stats.mean(right, worlds, stats.SHARE) for right in (a, b))
    se = np.maximum(both.se, np.hypot(first.se, second.se) / 2)
    return stats.Estimate(both.value, se, np.minimum(first.n, second.n), stats.SHARE)


def probe_rows(
    name: str, x: Tensor, labels: Array, worlds: Sequence[str], device: torch.device | str = "cpu"
) -> list[dict[str, Any]]:
    """Rows of `bias_probes`, from x [example, layer, d_model] and boolean labels."""
    splits, rng = folds(labels, worlds), np.random.default_rng(0)
    labelings = np.tile(labels, (1 + SHUFFLES, 1))
    # Labels are shuffled within each fold, so that it keeps its share of each class.
    for _, test in splits:
        labelings[1:, test] = rng.permuted(labelings[1:, test], axis=1)
    groups = x.split(max(1, AT_ONCE // (len(x) * max(len(x), x.shape[2]))), dim=1)
    guesses = [held_out(layers.to(device), labelings, splits) for layers in groups]
    right = np.concatenate(guesses, axis=-1) == labelings[..., None]
    classes = [np.where(labelings[..., None] == value, right, np.nan) for value in (True, False)]
    balanced = _balanced(classes[0][0], classes[1][0], worlds)
    shuffled = np.nanmean(np.stack(classes)[:, 1:], axis=2).mean((0, 1))
    about = {"probe": name, "examples": len(x), "majority": max(labels.mean(), 1 - labels.mean())}
    return [
        about
        | {"layer": layer, "accuracy": right[0, :, layer].mean(), "shuffled": shuffled[layer]}
        | {"balanced": balanced.value[layer]}
        | {"low": balanced.low[layer], "high": balanced.high[layer]}
        for layer in range(x.shape[1])
    ]


def differing_features(z: Array, parent: Array, top: int = 20) -> list[dict[str, Any]]:
    """The `top` features of z [item, feature] by the size of Cohen's d between the two answers."""
    from scipy import stats as tests

    varying = np.flatnonzero(np.ptp(z, axis=0) > 0)
    if not len(varying):
        return []
    a, b = z[parent][:, varying], z[~parent][:, varying]
    spread = a.var(0, ddof=1), b.var(0, ddof=1)
    pooled = ((len(a) - 1) * spread[0] + (len(b) - 1) * spread[1]) / (len(z) - 2)
    d = (a.mean(0) - b.mean(0)) / np.sqrt(pooled + 1e-12)
    # With sparse features and a rare class, each test has false alarms of its own. Both must pass.
    welch = tests.ttest_ind_from_stats(
        a.mean(0), spread[0] ** 0.5, len(a), b.mean(0), spread[1] ** 0.5, len(b), equal_var=False
    )
    ranks = tests.mannwhitneyu(a, b, method="asymptotic")
    q = stats.false_discovery(np.maximum(welch.pvalue, ranks.pvalue))
    return [
        {"feature": int(varying[i]), "parent": a[:, i].mean(), "child": b[:, i].mean()}
        | {"d": d[i], "q": q[i]}
        for i in np.argsort(-np.abs(d), kind="stable")[:top]
    ]
