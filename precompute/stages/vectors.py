"""Each task's knowledge vector, checks on what it learnt, and the cosines between vectors."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import special

from reasonscope.evidence import stats
from reasonscope.precompute.methods.probe import fit_probes
from reasonscope.precompute.runtime.stage import Output, Part, Plan, Stage, Worker, ready
from reasonscope.precompute.stages.generate import POOLED
from reasonscope.store import Tables
from reasonscope.study import Study
from reasonscope.study.core import Extraction
from reasonscope.vectors import Floats, Vector, vector_rows

FOLDS = 5


@dataclass(frozen=True)
class Pairs:
    strong: Floats  # [pair, d_model]
    weak: Floats
    pair_groups: list[str]
    residual_norm: float

    @property
    def x(self) -> Floats:
        return np.concatenate([self.strong, self.weak])

    @property
    def y(self) -> Floats:
        return np.repeat(np.array([1, 0], np.float32), len(self.strong))


@dataclass(frozen=True)
class Pooled:
    """All of a task's train replies that have a mean, paired or not."""

    x: Floats  # [reply, d_model]
    groups: list[str]
    strong: NDArray[np.bool_]
    success: NDArray[np.bool_]
    failure: NDArray[np.bool_]


def steering_layer(study: Study, results: Tables) -> int:
    """The study's layer, or the one chosen on dev if it lists several."""
    if len(study.layers) == 1:
        return study.layers[0]
    chosen = results.value("SELECT layer FROM layer_choice WHERE chosen")
    return study.layers[0] if chosen is None else chosen


def _matrix(column: Any) -> Floats:
    return np.stack(column.to_numpy(zero_copy_only=False))


def training_pairs(results: Tables, task: str, layer: int) -> Pairs | None:
    table = results.arrow(
        """SELECT group_id, s.mean AS strong, w.mean AS weak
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
    groups = table["group_id"].to_pylist()
    return Pairs(_matrix(table["strong"]), _matrix(table["weak"]), groups, norm)


def _pooled(results: Tables, task: str, layer: int) -> Pooled:
    table = results.arrow(
        f"""SELECT mean, group_id, variant = 'strong' AS strong, success, failure
        FROM ({POOLED}) JOIN _activations USING (reply_id) JOIN items USING (task, item_id)
        WHERE task = ? AND layer = ? ORDER BY position, variant, sample""",
        [task, layer],
    )
    marks = (table[name].to_numpy() for name in ("strong", "success", "failure"))
    return Pooled(_matrix(table["mean"]), table["group_id"].to_pylist(), *marks)


def fit_vectors(
    extraction: Extraction, x: Floats, labels: Floats, device: torch.device
) -> tuple[Floats, Floats]:
    """Weights [fit, d_model] and bias [fit], from labels [fit, example] of 1, 0 or NaN for none."""
    if extraction.method == "mean_difference":
        means = np.array([[x[y == side].mean(0) for y in labels] for side in (1, 0)])
        weights = means[0] - means[1]
        return weights, -(means.mean(0) * weights).sum(-1)
    xs, ys = [torch.from_numpy(x).to(device)], [torch.from_numpy(labels)]
    fitted, bias = fit_probes(xs, ys, extraction.steps, extraction.learning_rate)
    return fitted[:, 0].cpu().numpy(), bias[:, 0].cpu().numpy()


def fill_in(inputs: tuple[list[Vector], int, Extraction, Floats, Floats], worker: Worker) -> Output:
    """Give each blank vector the weights fitted to its row of labels."""
    blanks, layer, extraction, x, labels = inputs
    fitted = zip(blanks, fit_vectors(extraction, x, labels, worker.device)[0], strict=True)
    return {"vectors": vector_rows(replace(blank, weights={layer: w}) for blank, w in fitted)}


def cosine(a: Floats, b: Floats) -> float | None:
    length = np.linalg.norm(a) * np.linalg.norm(b)
    return float(np.clip(a @ b / length, -1, 1)) if length else None


def cosine_rows(vectors: Iterable[Vector]) -> list[dict[str, Any]]:
    """Every ordered pair of vectors that act on one and the same layer."""
    single = [(v.name, *next(iter(v.weights.items()))) for v in vectors if len(v.weights) == 1]
    return [
        {"a": a, "b": b, "cosine": cosine(x, y) or 0.0, "chance": _chance(len(x))}
        for a, layer, x in single
        for b, other_layer, y in single
        if layer == other_layer
    ]


def _chance(d_model: int) -> float:
    """The squared cosine of two random directions is Beta(1/2, (d - 1)/2)."""
    return float(np.sqrt(special.betaincinv(0.5, (d_model - 1) / 2, 0.95)))


def _folds(pairs: Pairs, pooled: Pooled) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
    """What each fold holds out: [fold, example] of the pairs, and [fold, reply] of the pooled."""
    # Groups with pairs are dealt first, so every fold gets its share of them.
    order = {group: n for n, group in enumerate(dict.fromkeys(pairs.pair_groups + pooled.groups))}
    count = min(FOLDS, len(set(pairs.pair_groups)))
    folds = np.arange(count if count > 1 else 0)[:, None]
    examples, replies = (
        np.array([order[group] for group in groups]) % count == folds
        for groups in (pairs.pair_groups * 2, pooled.groups)
    )
    return examples, replies


def _correctness_auc(pooled: Pooled, weights: Floats, held_out: NDArray[np.bool_]) -> float | None:
    """Right against wrong replies, each under one prompt and by a probe that has seen neither."""
    wins, comparisons = 0.0, 0
    for scores, fold in zip(weights @ pooled.x.T, held_out, strict=True):
        for prompt in (pooled.strong, ~pooled.strong):
            keep = fold & prompt & (pooled.success | pooled.failure)
            success = pooled.success[keep]
            if count := int(success.sum() * (~success).sum()):
                wins += count * stats.auc(np.ones((1, len(success))), scores[keep], success)[0]
                comparisons += count
    return wins / comparisons if comparisons else None


def fit(inputs: tuple[str, int, str, int, Extraction, Pairs, Pooled], worker: Worker) -> Output:
    task, layer, steer_from, items, extraction, pairs, pooled = inputs
    examples, replies = _folds(pairs, pooled)
    x, labels = pairs.x, np.vstack([pairs.y, np.where(examples, np.float32("nan"), pairs.y)])
    fitted, bias = fit_vectors(extraction, x, labels, worker.device)  # on all, then without a fold
    weights, right = fitted[0], (fitted @ x.T + bias[:, None] > 0) == pairs.y
    vector = Vector(task, "naive", {layer: weights}, task, pairs.residual_norm, "add", steer_from)
    prompt_direction = pooled.x[pooled.strong].mean(0) - pooled.x[~pooled.strong].mean(0)
    probe = {
        "vector": task,
        "task": task,
        "items": items,
        "pairs": len(pairs.strong),
        "bias": float(bias[0]),
        "train_accuracy": right[0].mean(),
        "prompt_cosine": cosine(weights, prompt_direction),
        "held_out_accuracy": right[1:][examples].mean() if len(examples) else None,
        "correctness_auc": _correctness_auc(pooled, fitted[1:], replies),
    }
    return {"vectors": vector_rows([vector]), "probes": [probe]}


def _too_few(study: Study, results: Tables, task: str, items: int, pairs: int) -> dict[str, str]:
    counts = results.rows(
        f"""SELECT count(DISTINCT item_id) FILTER (variant = 'strong' AND success) AS strong,
            count(DISTINCT item_id) FILTER (variant = 'weak' AND failure) AS weak,
            (SELECT count(*) FROM replies WHERE task = $1) - count(*) AS unpooled
        FROM ({POOLED}) WHERE task = $1""",
        [task],
    )[0]
    scarce = "a stronger strong_prompt" if counts["strong"] <= counts["weak"] else "harder items"
    message = (
        f"{task} has no vector: its {items} train items gave {pairs} pairs, and "
        f"extraction.min_pairs is {study.extraction.min_pairs}. The strong prompt succeeded on "
        f"{counts['strong']} and the weak one failed on {counts['weak']}. "
        f"Try more train items, more extraction.samples or {scarce}."
    )
    if counts["unpooled"]:
        message += (
            f" {counts['unpooled']} replies had nothing to pool: they were empty, a single token "
            'or an unfinished thought. steer_from = "last_prompt_token" covers the first two.'
        )
    return {"task": task, "kind": "too_few_pairs", "message": message}


def plan(study: Study, results: Tables) -> Plan:
    layer = steering_layer(study, results)
    parts = []
    for task in results.column("SELECT task FROM tasks WHERE extracts ORDER BY position"):
        items = results.value(
            "SELECT count(*) FROM items WHERE task = ? AND split = 'train'", [task]
        )
        pairs = training_pairs(results, task, layer)
        if pairs is None or len(pairs.strong) < study.extraction.min_pairs:
            note = _too_few(study, results, task, items, len(pairs.strong) if pairs else 0)
            parts.append(ready({"notes": [note]}))
        else:
            data = study.extraction, pairs, _pooled(results, task, layer)
            parts.append(Part(fit, (task, layer, study.steer_from, items, *data)))
    yield parts
    yield [ready({"cosines": cosine_rows(results.vectors("naive", "contrast").values())})]


STAGE = Stage("vectors", plan, needs=("contrasts", "generate", "layers"))
