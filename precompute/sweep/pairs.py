"""Pairs of activations from a task's stored train replies."""

from typing import Any

import numpy as np
import pyarrow as pa

from reasonscope.precompute.methods import Extractor, Pairs
from reasonscope.precompute.runtime.stage import Output, Part, Worker
from reasonscope.store import Tables
from reasonscope.study import Study
from reasonscope.vectors import Floats, vector_rows


def steering_layer(study: Study, results: Tables) -> int:
    """The study's layer, or the one chosen on dev if it lists several."""
    if len(study.layers) == 1:
        return study.layers[0]
    chosen = results.value("SELECT layer FROM layer_choice WHERE chosen")
    return study.layers[0] if chosen is None else chosen


def matrix(column: pa.ChunkedArray) -> Floats:
    """A column of equally long lists, as [row, width]."""
    return np.stack(column.to_numpy(zero_copy_only=False))


def training_pairs(results: Tables, task: str, layer: int) -> Pairs | None:
    """Strong replies that succeeded against weak ones that failed, in the items' order."""
    table = results.arrow(
        """SELECT s.mean AS strong, w.mean AS weak
        FROM pairs JOIN items USING (task, item_id)
        JOIN _activations s ON s.reply_id = strong_reply AND s.layer = $2
        JOIN _activations w ON w.reply_id = weak_reply AND w.layer = $2
        WHERE task = $1 ORDER BY position""",
        [task, layer],
    )
    if not len(table):
        return None
    norm = results.value(
        """SELECT median(norm) FROM (
            SELECT unnest(norms) AS norm FROM _activations JOIN replies USING (reply_id)
            WHERE task = ? AND layer = ?)""",
        [task, layer],
    )
    return Pairs(matrix(table["strong"]), matrix(table["weak"]), layer, norm)


def extraction_part(study: Study, method: str, pairs: Pairs, **about: Any) -> Part:
    """The part that stores a method's vector. `about` gives its name, role and so on."""
    extractor = Extractor.named(method, study.extraction.model_dump())
    return Part(_extract, (extractor, pairs, about | {"steer_from": study.steer_from}), study.model)


def _extract(inputs: tuple[Extractor, Pairs, dict[str, Any]], worker: Worker) -> Output:
    extractor, pairs, about = inputs
    return {"vectors": vector_rows([extractor(pairs, worker, **about)])}
