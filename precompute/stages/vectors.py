"""Each task's knowledge vector, checks on what it learnt, and the cosines between vectors."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from reasonscope.errors import UserError
from reasonscope.evidence import stats
from reasonscope.precompute.methods import Extractor, Pairs
from reasonscope.precompute.runtime.stage import Output, Part, Plan, Stage, Worker, ready
from reasonscope.precompute.stages.generate import POOLED
from reasonscope.precompute.stages.items import load_tasks
from reasonscope.precompute.sweep.pairs import matrix, steering_layer, training_pairs
from reasonscope.store import Tables
from reasonscope.study import Study
from reasonscope.vectors import Floats, Vector, vector_rows
from reasonscope.vectors.cosines import cosine, cosine_rows
from reasonscope.vectors.files import seen_text

FOLDS = 5


@dataclass(frozen=True)
class Pooled:
    """All of a task's train replies that have a mean, paired or not."""

    x: Floats  # [reply, d_model]
    groups: list[str]
    pair_groups: list[str]  # for each pair
    strong: NDArray[np.bool_]
    success: NDArray[np.bool_]
    failure: NDArray[np.bool_]


def _pooled(results: Tables, task: str, layer: int) -> Pooled:
    table = results.arrow(
        f"""SELECT mean, group_id, variant = 'strong' AS strong, success, failure
        FROM ({POOLED}) JOIN _activations USING (reply_id) JOIN items USING (task, item_id)
        WHERE task = ? AND layer = ? ORDER BY position, variant, sample""",
        [task, layer],
    )
    marks = (table[name].to_numpy() for name in ("strong", "success", "failure"))
    paired = results.column(
        """SELECT group_id FROM pairs JOIN items USING (task, item_id)
        WHERE task = ? ORDER BY position""",
        [task],
    )
    return Pooled(matrix(table["mean"]), table["group_id"].to_pylist(), paired, *marks)


def _folds(pooled: Pooled) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
    """What each fold holds out: [fold, pair] of the pairs, and [fold, reply] of the pooled."""
    # Groups with pairs are dealt first, so every fold gets its share of them.
    order = {group: n for n, group in enumerate(dict.fromkeys(pooled.pair_groups + pooled.groups))}
    count = min(FOLDS, len(set(pooled.pair_groups)))
    folds = np.arange(count if count > 1 else 0)[:, None]
    pairs, replies = (
        np.array([order[group] for group in groups]) % count == folds
        for groups in (pooled.pair_groups, pooled.groups)
    )
    return pairs, replies


def _classifier(vector: Vector, pairs: Pairs) -> tuple[Floats, float]:
    """Weights and bias. Without a fitted bias, the boundary is midway between the sides."""
    weights = vector.weights[pairs.layer]
    middle = (pairs.positive.mean(0) + pairs.negative.mean(0)) / 2
    return weights, -float(middle @ weights) if vector.bias is None else vector.bias


def _right(weights: Floats, bias: float, pairs: Pairs) -> NDArray[np.bool_]:
    return (pairs.x @ weights + bias > 0) == pairs.y


def _correctness_auc(
    pooled: Pooled, fits: list[Floats], held_out: NDArray[np.bool_]
) -> float | None:
    """Right against wrong replies, each under one prompt and by a fit that has seen neither."""
    wins, comparisons = 0.0, 0
    for weights, fold in zip(fits, held_out, strict=True):
        for prompt in (pooled.strong, ~pooled.strong):
            keep = fold & prompt & (pooled.success | pooled.failure)
            success = pooled.success[keep]
            if count := int(success.sum() * (~success).sum()):
                scores = pooled.x[keep] @ weights
                wins += count * stats.auc(scores, success)
                comparisons += count
    return wins / comparisons if comparisons else None


def fit(
    inputs: tuple[str, str, str | None, int, Extractor, Pairs, Pooled], worker: Worker
) -> Output:
    """A task's vector, and how well the same method does on the folds that it has not seen."""
    task, steer_from, seen, items, extractor, pairs, pooled = inputs
    vector = extractor(
        pairs, worker, name=task, kind="naive", task=task, steer_from=steer_from, seen=seen
    )
    weights, bias = _classifier(vector, pairs)
    held_pairs, held_replies = _folds(pooled)
    rests = [pairs.only(~held) for held in held_pairs]
    fits = [_classifier(extractor(rest, worker), rest) for rest in rests]
    right = [_right(*each, pairs.only(held)) for each, held in zip(fits, held_pairs, strict=True)]
    prompt_direction = pooled.x[pooled.strong].mean(0) - pooled.x[~pooled.strong].mean(0)
    probe = {
        "vector": task,
        "task": task,
        "items": items,
        "pairs": len(pairs.positive),
        "bias": bias,
        "train_accuracy": _right(weights, bias, pairs).mean(),
        "prompt_cosine": cosine(weights, prompt_direction),
        "held_out_accuracy": np.concatenate(right).mean() if right else None,
        "correctness_auc": _correctness_auc(pooled, [each for each, _ in fits], held_replies),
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
    extractor, parts = Extractor.named(study.extraction.method, study.extraction.model_dump()), []
    names = results.column("SELECT task FROM tasks WHERE extracts ORDER BY position")
    # Puzzles need no record, and take long to make again.
    tables = load_tasks(study) if any(not study.tasks[name].puzzles for name in names) else {}
    for task in names:
        items = results.value(
            "SELECT count(*) FROM items WHERE task = ? AND split = 'train'", [task]
        )
        pairs = training_pairs(results, task, layer)
        if pairs is None or len(pairs.positive) < study.extraction.min_pairs:
            note = _too_few(study, results, task, items, len(pairs.positive) if pairs else 0)
            parts.append(ready({"notes": [note]}))
        else:
            data = extractor, pairs, _pooled(results, task, layer)
            seen = seen_text(tables[task].seen) if tables else None
            parts.append(Part(fit, (task, study.steer_from, seen, items, *data), study.model))
    yield parts
    yield [ready({"cosines": cosine_rows(results.vectors(kind=["naive", "contrast"]).values())})]


def check(study: Study) -> None:
    """Refuse a method that is unknown, or that needs more than the replies' pooled residuals."""
    extractor = Extractor.named(study.extraction.method)
    if extractor.site != "resid" or extractor.needs_sae:
        raise UserError(
            f"extraction.method cannot be {extractor.name}, which needs more than the train "
            "replies' residuals. Use it in a [contrasts.NAME] section."
        )


STAGE = Stage(
    "vectors",
    plan,
    needs=("contrasts", "generate", "layers"),
    check=check,
)
