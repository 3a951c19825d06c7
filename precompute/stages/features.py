"""Which SAE features each vector moves, read from its test replies at the chosen strength."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from itertools import chain, groupby, pairwise, product
from typing import Any

import torch
from torch import Tensor

from reasonscope.backend.model import ModelCard
from reasonscope.backend.model.pieces import Pieces
from reasonscope.backend.sae import SaeInfo
from reasonscope.backend.sae.sources import sae_for
from reasonscope.backend.sae.tap import FeatureTap, Totals
from reasonscope.precompute.inside.explanations import explain, neighbour_part
from reasonscope.precompute.runtime.stage import Output, Part, Plan, Stage, Worker, chunks, ready
from reasonscope.precompute.stages import saes
from reasonscope.precompute.sweep.replay import Stored, stored_replies
from reasonscope.store import Tables
from reasonscope.study import Study
from reasonscope.study.published import SETTINGS
from reasonscope.vectors import UNSTEERED

TOP = 100  # features of a setting that count towards co-activation
DELTAS = 10  # in each direction
CONTEXTS = 3  # for a feature and task, each from another batch of items
ITEMS_AT_ONCE = 128
BEFORE, AFTER = 12, 4  # tokens of a context

_TESTED = f"""task = $1 AND split = 'test' AND variant = 'weak' AND sample = 0
    AND (arm = '{UNSTEERED}' OR (task, arm, strength) IN (
        SELECT c.task, arm, strength FROM choices c JOIN vectors v ON name = arm AND v.task = c.task
        WHERE kind IN ('naive', 'complementary')))"""


@dataclass(frozen=True)
class Inputs:
    task: str
    sae: SaeInfo
    reading: saes.Reading
    items: list[list[Stored]]  # each item's replies, one for each setting
    least: float


def plan(study: Study, results: Tables) -> Plan:
    sae = sae_for(results, "features")
    if sae is None:
        return
    parts = []
    for task in results.vectors(kind="naive"):
        by_item = groupby(stored_replies(study, results, _TESTED, [task]), lambda r: r.item_id)
        if items := [list(replies) for _, replies in by_item][: study.features.items]:
            inputs = Inputs(task, sae, saes.reading(study), items, study.sae.min_explained_variance)
            parts.append(Part(measure, inputs, study.model, len(items), files=sae.files))
    yield parts
    listed = "SELECT feature FROM feature_deltas UNION SELECT feature FROM top_features ORDER BY 1"
    # On the driver and at every resume, so that a failed fetch is never taken for a finished part.
    yield [ready(explain(sae, results.column(listed)))]
    yield [neighbour_part(study, results, sae)]


def _setting(reply: Stored) -> int:
    return SETTINGS.index(reply.vector.kind) if reply.vector else 0


def measure(inputs: Inputs, worker: Worker) -> Output:
    sae, task = saes.load(inputs.sae, worker), inputs.task
    totals: Totals | None = None
    peaks = _Peaks(inputs.sae.width)
    for items in chunks(inputs.items, min(ITEMS_AT_ONCE, -(-len(inputs.items) // CONTEXTS))):
        replies = list(chain(*items))
        tap = FeatureTap(sae, [_setting(reply) for reply in replies], len(SETTINGS))
        worker.engine.run([inputs.reading.row(reply, worker.card) for reply in replies], [tap])
        totals = totals + tap.totals() if totals else tap.totals()
        peaks.add(replies, *tap.peaks())
    assert totals

    fits = [
        saes.fit_row("features", task, SETTINGS[group], len(inputs.items), totals.of(group))
        for group in sorted({_setting(reply) for reply in inputs.items[0]})
    ]
    if notes := saes.misfit(fits[0], inputs.least, "its features are not shown"):
        return {"sae_fit": fits, "notes": notes}
    means = {s: totals.mean[group] for group, s in enumerate(SETTINGS) if totals.tokens[group]}
    top: list[dict[str, Any]] = [
        {"task": task, "setting": setting, "feature": feature, "mean": float(mean[feature])}
        for setting, mean in means.items()
        for feature in _largest(mean, TOP)
    ]
    deltas: list[dict[str, Any]] = [
        {"task": task, "setting": setting, "baseline": baseline, "feature": feature}
        | {"before": float(before[feature]), "after": float(after[feature])}
        for (baseline, before), (setting, after) in pairwise(means.items())
        for feature in _largest(after - before, DELTAS) + _largest(before - after, DELTAS)
    ]
    listed = sorted({row["feature"] for row in top + deltas})
    contexts = [row | {"sae": inputs.sae.name} for row in peaks.contexts(listed, worker.card)]
    return {
        "sae_fit": fits,
        "top_features": top,
        "feature_deltas": deltas,
        "feature_contexts": contexts,
    }


def _largest(values: Tensor, count: int) -> list[int]:
    """Of the positive ones."""
    best = values.argsort(descending=True, stable=True)[:count]
    return best[values[best] > 0].tolist()


class _Peaks:
    """The highest few of the batches' peaks, for every feature."""

    def __init__(self, width: int) -> None:
        self.replies: list[Stored] = []
        self.values = torch.zeros(CONTEXTS, width)
        self.places = torch.zeros(CONTEXTS, width, 2, dtype=torch.long)  # reply and position

    def add(self, replies: list[Stored], values: Tensor, places: Tensor) -> None:
        places = torch.cat([self.places, places[None] + torch.tensor([len(self.replies), 0])])
        self.values, best = torch.cat([self.values, values[None]]).topk(CONTEXTS, dim=0)
        self.places = places.take_along_dim(best[..., None], dim=0)
        self.replies += replies

    def contexts(self, features: list[int], card: ModelCard) -> Iterator[dict[str, Any]]:
        pieces = Pieces(card)

        @cache
        def texts_of(index: int) -> tuple[list[str], int]:
            row = self.replies[index].row(card, steered=False)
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


STAGE = Stage("features", plan, needs=("sweep", "sae", "refine"), wanted=saes.analyses)
