"""Which SAE features vectors move on a task, and the text on which each of those fires most."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from itertools import chain, product
from typing import Any

import torch
from torch import Tensor

from reasonscope.backend.model import ModelCard
from reasonscope.backend.model.pieces import Pieces
from reasonscope.backend.sae import SaeInfo
from reasonscope.backend.sae.fit import fit_row, misfit
from reasonscope.backend.sae.tap import Totals
from reasonscope.precompute.inside import saes
from reasonscope.precompute.runtime.stage import Output, Worker, chunks
from reasonscope.precompute.sweep.replay import StoredReply
from reasonscope.vectors import UNSTEERED, Vector

TOP = 100  # This many of a setting's most active features count towards co-activation.
DELTAS = 10  # This many features are listed as raised, and as many as lowered.
CONTEXTS = 3  # A feature gets this many examples from a task, each from another batch of items.
ITEMS_AT_ONCE = 128
BEFORE, AFTER = 12, 4  # An example shows this many tokens around the one that fired.


@dataclass(frozen=True)
class Inputs:
    """The replies of one task to read through an SAE."""

    task: str
    sae: SaeInfo
    items: list[list[StoredReply]]  # each item's replies, unsteered and under every vector
    min_explained_variance: float

    @property
    def vectors(self) -> dict[str, Vector]:
        """The vector of each steered arm."""
        return {reply.arm: reply.vector for reply in chain(*self.items) if reply.vector}


def no_features(arms: Iterable[tuple[str, str]], reason: str) -> list[dict[str, Any]]:
    """The notes that say why these arms, each a task and a vector's name, have no features."""
    return [
        {"task": task, "arm": arm, "kind": "no_features"}
        | {"message": f"{arm} has no features on {task}. {reason}"}
        for task, arm in arms
    ]


def measure_settings(inputs: Inputs, worker: Worker) -> Output:
    """Compare the features of a task's own vectors with their parent's, or with no steering's.

    Each arm is stored as a setting, named by its vector's kind.
    """
    task, vectors = inputs.task, inputs.vectors
    settings = {UNSTEERED: UNSTEERED} | {arm: vector.kind for arm, vector in vectors.items()}
    fits, means, peaks = _read(inputs, worker)
    sae_fit = [fit | {"setting": settings[arm]} for arm, fit in fits.items()]
    if notes := _misfit(inputs, fits[UNSTEERED]):
        return {"sae_fit": sae_fit, "notes": notes}
    top: list[dict[str, Any]] = [
        {"task": task, "setting": settings[arm], "feature": feature, "mean": float(mean[feature])}
        for arm, mean in means.items()
        for feature in _largest(mean, TOP)
    ]
    deltas: list[dict[str, Any]] = []
    for arm in filter(means.__contains__, vectors):
        parent = vectors[arm].parent
        baseline = parent if parent in means else UNSTEERED
        about = {"task": task, "setting": settings[arm], "baseline": settings[baseline]}
        deltas += [about | change for change in _changes(means[baseline], means[arm])]
    return {
        "sae_fit": sae_fit,
        "top_features": top,
        "feature_deltas": deltas,
        "feature_contexts": list(peaks.contexts(top + deltas, worker.card)),
    }


def measure_shifts(inputs: Inputs, worker: Worker) -> Output:
    """Compare the features under each contrast or imported vector with those of no steering."""
    fits, means, peaks = _read(inputs, worker)
    if notes := _misfit(inputs, fits[UNSTEERED]):
        return {"notes": notes}
    shifts = [
        {"task": inputs.task, "arm": arm, "sae": inputs.sae.name, **change}
        | {"explained_variance": fits[arm]["explained_variance"]}
        for arm in filter(means.__contains__, inputs.vectors)
        for change in _changes(means[UNSTEERED], means[arm])
    ]
    return {"feature_shifts": shifts, "feature_contexts": list(peaks.contexts(shifts, worker.card))}


def _read(
    inputs: Inputs, worker: Worker
) -> tuple[dict[str, dict[str, Any]], dict[str, Tensor], "_Peaks"]:
    """Each arm's row of `sae_fit`, the mean activations of those that have tokens, and peaks."""
    arms, items, peaks = [UNSTEERED, *inputs.vectors], inputs.items, _Peaks(inputs.sae)
    totals: Totals | None = None
    for batch in chunks(items, min(ITEMS_AT_ONCE, -(-len(items) // CONTEXTS))):
        replies = list(chain(*batch))
        groups = [arms.index(reply.arm) for reply in replies]
        tap = saes.read(inputs.sae, replies, groups, len(arms), worker)
        totals = totals + tap.totals() if totals else tap.totals()
        peaks.add(replies, *tap.peaks())
    assert totals
    fits = {
        arm: fit_row("features", inputs.task, arm, len(items), totals.of(group))
        for group, arm in enumerate(arms)
    }
    means = {arm: totals.mean[group] for group, arm in enumerate(arms) if totals.tokens[group]}
    return fits, means, peaks


def _misfit(inputs: Inputs, unsteered: dict[str, Any]) -> list[dict[str, Any]]:
    """If the SAE fits the unsteered replies badly, a note for the task and one for each vector."""
    notes = misfit(unsteered, inputs.min_explained_variance, "its features are not shown")
    arms = product([inputs.task], inputs.vectors)
    return notes and notes + no_features(arms, notes[0]["message"])


def _changes(before: Tensor, after: Tensor) -> list[dict[str, Any]]:
    """The features that rise most and those that fall most, given two means, [feature]."""
    return [
        {"feature": n, "before": float(before[n]), "after": float(after[n])}
        for n in _largest(after - before, DELTAS) + _largest(before - after, DELTAS)
    ]


def _largest(values: Tensor, count: int) -> list[int]:
    """The indices of the `count` largest values, leaving out those that are not positive."""
    best = values.argsort(descending=True, stable=True)[:count]
    return best[values[best] > 0].tolist()


class _Peaks:
    """For every feature, its highest peaks among those of the batches."""

    def __init__(self, sae: SaeInfo) -> None:
        self.name = sae.name
        self.replies: list[StoredReply] = []
        self.values = torch.zeros(CONTEXTS, sae.width)
        self.places = torch.zeros(CONTEXTS, sae.width, 2, dtype=torch.long)  # reply and position

    def add(self, replies: list[StoredReply], values: Tensor, places: Tensor) -> None:
        """Take in a batch's replies, and the peaks that `FeatureTap.peaks` found in them."""
        places = torch.cat([self.places, places[None] + torch.tensor([len(self.replies), 0])])
        self.values, best = torch.cat([self.values, values[None]]).topk(CONTEXTS, dim=0)
        self.places = places.take_along_dim(best[..., None], dim=0)
        self.replies += replies

    def contexts(self, listed: list[dict[str, Any]], card: ModelCard) -> Iterator[dict[str, Any]]:
        """Rows of `feature_contexts`: the text around each peak of the `listed` rows' features."""
        pieces, features = Pieces(card), sorted({row["feature"] for row in listed})

        @cache
        def texts_of(index: int) -> tuple[list[str], int]:
            row = self.replies[index].row(card)
            return pieces.split([*row.prompt, *row.reply]), len(row.prompt)

        for feature, rank in product(features, range(CONTEXTS)):
            if (activation := float(self.values[rank, feature])) > 0:
                index, position = self.places[rank, feature].tolist()
                texts, prompt = texts_of(index)
                at = prompt + position
                yield {
                    "sae": self.name,
                    "feature": feature,
                    "reply_id": self.replies[index].reply_id,
                    "activation": activation,
                    "before": "".join(texts[max(0, at - BEFORE) : at]),
                    "token": texts[at],
                    "after": "".join(texts[at + 1 : at + 1 + AFTER]),
                }
