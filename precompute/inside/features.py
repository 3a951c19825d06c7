"""Which SAE features a task's vectors move, and the text on which each of those fires most."""

from collections.abc import Iterator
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
from reasonscope.vectors import UNSTEERED

TOP = 100  # This many of a setting's most active features count towards co-activation.
DELTAS = 10  # This many features are listed as raised, and as many as lowered.
CONTEXTS = 3  # A feature gets this many examples from a task, each from another batch of items.
ITEMS_AT_ONCE = 128
BEFORE, AFTER = 12, 4  # An example shows this many tokens around the one that fired.


def measure(inputs: tuple[str, SaeInfo, list[list[StoredReply]], float], worker: Worker) -> Output:
    """Compare the features of each steered arm with those of its parent, or of no steering.

    The inputs are a task, an SAE, each item's replies under every arm, and the least share of
    variance that the SAE must explain. Each arm is stored as a setting, named by its vector's kind.
    """
    task, sae, items, least = inputs
    vectors = {reply.arm: reply.vector for reply in chain(*items) if reply.vector}
    settings = {UNSTEERED: UNSTEERED} | {arm: vector.kind for arm, vector in vectors.items()}
    arms, peaks = list(settings), _Peaks(sae.width)
    totals: Totals | None = None
    for batch in chunks(items, min(ITEMS_AT_ONCE, -(-len(items) // CONTEXTS))):
        replies = list(chain(*batch))
        tap = saes.read(sae, replies, [arms.index(r.arm) for r in replies], len(arms), worker)
        totals = totals + tap.totals() if totals else tap.totals()
        peaks.add(replies, *tap.peaks())
    assert totals

    fits = [
        fit_row("features", task, settings[arm], len(items), totals.of(group))
        for group, arm in enumerate(arms)
    ]
    if notes := misfit(fits[0], least, "its features are not shown"):
        return {"sae_fit": fits, "notes": notes}
    means = {arm: totals.mean[group] for group, arm in enumerate(arms) if totals.tokens[group]}
    top: list[dict[str, Any]] = [
        {"task": task, "setting": settings[arm], "feature": feature, "mean": float(mean[feature])}
        for arm, mean in means.items()
        for feature in _largest(mean, TOP)
    ]
    deltas: list[dict[str, Any]] = []
    for arm in filter(means.__contains__, vectors):
        parent = vectors[arm].parent
        baseline = parent if parent in means else UNSTEERED
        before, after = means[baseline], means[arm]
        deltas += [
            {"task": task, "setting": settings[arm], "baseline": settings[baseline], "feature": n}
            | {"before": float(before[n]), "after": float(after[n])}
            for n in _largest(after - before, DELTAS) + _largest(before - after, DELTAS)
        ]
    listed = sorted({row["feature"] for row in top + deltas})
    contexts = [row | {"sae": sae.name} for row in peaks.contexts(listed, worker.card)]
    return {
        "sae_fit": fits,
        "top_features": top,
        "feature_deltas": deltas,
        "feature_contexts": contexts,
    }


def _largest(values: Tensor, count: int) -> list[int]:
    """The indices of the `count` largest values, leaving out those that are not positive."""
    best = values.argsort(descending=True, stable=True)[:count]
    return best[values[best] > 0].tolist()


class _Peaks:
    """For every feature, its highest peaks among those of the batches."""

    def __init__(self, width: int) -> None:
        self.replies: list[StoredReply] = []
        self.values = torch.zeros(CONTEXTS, width)
        self.places = torch.zeros(CONTEXTS, width, 2, dtype=torch.long)  # reply and position

    def add(self, replies: list[StoredReply], values: Tensor, places: Tensor) -> None:
        """Take in a batch's replies, and the peaks that `FeatureTap.peaks` found in them."""
        places = torch.cat([self.places, places[None] + torch.tensor([len(self.replies), 0])])
        self.values, best = torch.cat([self.values, values[None]]).topk(CONTEXTS, dim=0)
        self.places = places.take_along_dim(best[..., None], dim=0)
        self.replies += replies

    def contexts(self, features: list[int], card: ModelCard) -> Iterator[dict[str, Any]]:
        """Rows of `feature_contexts`: the text around each peak of these features."""
        pieces = Pieces(card)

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
                    "feature": feature,
                    "reply_id": self.replies[index].reply_id,
                    "activation": activation,
                    "before": "".join(texts[max(0, at - BEFORE) : at]),
                    "token": texts[at],
                    "after": "".join(texts[at + 1 : at + 1 + AFTER]),
                }
