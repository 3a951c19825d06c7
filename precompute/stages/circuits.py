"""The heads that carry each vector's effect, and the words that it favours."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain, groupby
from typing import Any

import numpy as np
import pandas as pd

from reasonscope.backend.analysis.patching import Metric
from reasonscope.backend.analysis.shifts import token_shifts
from reasonscope.backend.engine import Engine
from reasonscope.backend.model.pieces import Pieces
from reasonscope.backend.rows import Row
from reasonscope.evidence import stats
from reasonscope.evidence.head_grids import COSINE, LOGITS
from reasonscope.evidence.phrases import describe
from reasonscope.precompute.inside import head_means, heads
from reasonscope.precompute.runtime.stage import Output, Part, Plan, Stage, Worker, chunks, ready
from reasonscope.precompute.sweep.replay import Stored, stored_replies
from reasonscope.precompute.sweep.tokens import tokens_before
from reasonscope.precompute.tasks.stored import read_task
from reasonscope.store import Tables
from reasonscope.study import Study

PATCHED_AT_ONCE, SPANNED_AT_ONCE = 4, 64  # items
_CONTROL_LAYER = -1  # the two controls are averaged with the heads, as cells of this layer

_STEERED = """task = $1 AND split = 'test' AND variant = 'weak' AND sample = 0
    AND (task, arm, strength) IN (SELECT task, arm, strength FROM judged_arms)"""


def _batches(
    study: Study, results: Tables, usable: str, most: int, size: int
) -> Iterator[tuple[str, list[Stored]]]:
    """A task's scoring and some of its items' replies. Items that all vectors have come first."""
    for task in results.rows("SELECT task, scoring FROM tasks ORDER BY position"):
        replies = stored_replies(study, results, f"{_STEERED} AND {usable}", [task["task"]])
        items = [list(group) for _, group in groupby(replies, lambda reply: reply.item_id)]
        for batch in chunks(sorted(items, key=len, reverse=True)[:most], size):
            yield task["scoring"], list(chain(*batch))


def _named(reply: Stored) -> dict[str, Any]:
    return {key: getattr(reply, key) for key in ("reply_id", "task", "arm", "strength", "item_id")}


def plan_heads(study: Study, results: Tables) -> Plan:
    most = study.circuits.patch_items
    batches = _batches(study, results, "answer IS NOT NULL", most, PATCHED_AT_ONCE)
    yield [Part(patch_replies, batch, study.model, len(batch[1])) for batch in batches]
    tasks = results.column(
        "SELECT DISTINCT task FROM patched_replies WHERE positions > 0 ORDER BY 1"
    )
    yield [ready(grids(results, task)) for task in tasks]


def _up_to_answer(reply: Stored, scoring: str, engine: Engine) -> tuple[Row, Metric]:
    card, item = engine.card, reply.item
    answer = reply.answer_start or 0, reply.answer_stop or 0
    if scoring == "choice":
        tokens, firsts = heads.options_at(card, reply.tokens, answer, item.options, item.texts)
        return reply.row(card, tokens=tokens), heads.option_leads(engine, firsts)
    stated = scoring in ("number", "exact")  # otherwise the whole reply is the answer
    tokens = tokens_before(card, reply.tokens, answer[0]) if stated else reply.tokens
    return reply.row(card, tokens=tokens), heads.cosine_distance


def patch_replies(inputs: tuple[str, Sequence[Stored]], worker: Worker) -> Output:
    scoring, replies = inputs
    patched, effects = [], []
    for reply in replies:
        row, metric = _up_to_answer(reply, scoring, worker.engine)
        positions = len(heads.steered_positions(row))
        measure = LOGITS if scoring == "choice" else COSINE
        patched.append(_named(reply) | {"measure": measure, "positions": positions})
        if not positions:
            continue
        found = heads.patch_heads(worker.engine, row, metric)
        controls = {"all_heads": found.all_heads, "no_steering": found.no_steering}
        for control, figures in controls.items():
            if figures:
                patched[-1] |= _figures(reply, figures, control, f"{control}_leads")
        effects += [
            {"reply_id": reply.reply_id, "layer": layer, "head": head}
            | _figures(reply, figures, "effect", "leads")
            for (layer, head), figures in found.heads.items()
        ]
    return {"patched_replies": patched, "head_effects": effects}


def _figures(reply: Stored, figures: list[float], main: str, each: str) -> dict[str, Any]:
    """As the columns for the main measure and for each option's lead."""
    if not reply.item.options:
        return {main: figures[0], each: None}
    return {main: figures[reply.item.options.index(reply.item.gold)], each: figures}


def _effects(results: Tables, task: str) -> dict[tuple[str, str | None], pd.DataFrame]:
    """Rows of items and options, columns of layers and heads; by vector and what is subtracted."""
    effects = results.frame(
        """WITH own AS (FROM patched_replies WHERE task = $1 AND all_heads IS NOT NULL),
        cells AS (
            SELECT arm, item_id, layer, head, coalesce(leads, [effect]) AS figures
            FROM head_effects JOIN own USING (reply_id)
            UNION ALL SELECT arm, item_id, $2, 0, coalesce(all_heads_leads, [all_heads]) FROM own
            UNION ALL SELECT arm, item_id, $2, 1, coalesce(no_steering_leads, [no_steering])
            FROM own)
        SELECT arm, item_id, layer, head, unnest(figures) AS effect,
            generate_subscripts(figures, 1) - 1 AS option FROM cells""",
        [task, _CONTROL_LAYER],
    )
    found: dict[tuple[str, str | None], pd.DataFrame] = {
        (str(arm), None): own.pivot_table("effect", ["item_id", "option"], ["layer", "head"])
        for arm, own in effects.groupby("arm")
    }
    for arm in results.rows("FROM judged_vectors WHERE task = ? ORDER BY name", [task]):
        refined, parent = arm["name"], arm["parent"]
        if parent and (refined, None) in found and (parent, None) in found:
            found[refined, parent] = (found[refined, None] - found[parent, None]).dropna()
    return {key: table for key, table in found.items() if len(table)}


def grids(results: Tables, task: str) -> Output:
    """Each vector's means; and the refined vector's minus the naive one's, on the same items."""
    effects, every = _effects(results, task), read_task(results, task).items
    patched = {id for table in effects.values() for id, _ in table.index}
    items = {item.id: item for item in every if item.id in patched}
    options = any(item.options for item in items.values())
    preferred = head_means.preferences(every, list(items.values())) if options else {}
    tables: dict[str, list[Any]] = {"head_grids": [], "preference_grids": [], "head_questions": []}
    for (arm, minus), table in effects.items():
        if options:
            means = head_means.means(table, items, preferred)
        else:
            distance = stats.mean(table, [items[id].group for id, _ in table.index])
            means = {None: head_means.Mean(distance, len(table), False)}
        for preference, (mean, count, separated) in means.items():
            named = {"task": task, "arm": arm} | ({"preference": preference} if preference else {})
            cells = table.columns.to_frame(index=False).assign(
                **named, minus=minus, items=count, groups=mean.n
            )
            cells = cells.assign(effect=mean.value, low=mean.low, high=mean.high)
            # The controls' columns sort before those of the heads.
            all_heads, removed, *each = cells.replace([-np.inf, np.inf], None).to_dict("records")
            tables["preference_grids" if preference else "head_grids"] += each
            if options and minus is None:
                tables["head_questions"].append(
                    named
                    | {"preference": preference, "separated": separated}
                    | _control("all_heads", all_heads)
                    | _control("no_steering", removed)
                )
    tables["preferred_options"] = [
        {"task": task, "preference": preference, "item_id": id, "option": option}
        for preference, chosen in preferred.items()
        for id, option in chosen.items()
    ]
    return tables


def _control(name: str, cell: dict[Any, Any]) -> dict[str, float | None]:
    return {name: cell["effect"], f"{name}_low": cell["low"], f"{name}_high": cell["high"]}


def plan_spans(study: Study, results: Tables) -> Plan:
    most = study.circuits.span_items
    batches = _batches(study, results, "len(tokens) > 0", most, SPANNED_AT_ONCE)
    yield [Part(find_spans, replies, study.model, len(replies)) for _, replies in batches]


def find_spans(replies: Sequence[Stored], worker: Worker) -> Output:
    rows = [reply.row(worker.card) for reply in replies]
    pieces, spans = Pieces(worker.card), []
    for reply, shifts in zip(replies, token_shifts(worker.engine, rows), strict=True):
        texts = pieces.split(reply.tokens)
        spans.append(_named(reply) | {"pieces": texts, "shifts": shifts, **describe(texts, shifts)})
    return {"spans": spans}


_stage = partial(Stage, needs=("sweep",), uses=("refine",))
HEADS = _stage("heads", plan_heads, wanted=lambda s: s.tasks and s.circuits.patch_items)
SPANS = _stage("spans", plan_spans, wanted=lambda s: s.tasks and s.circuits.span_items)
