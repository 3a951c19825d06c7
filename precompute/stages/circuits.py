"""The heads that carry each vector's effect, and the words that it favours."""

from collections.abc import Iterator
from functools import partial
from itertools import chain

from reasonscope.precompute.inside import grids, heads, spans
from reasonscope.precompute.runtime.stage import Part, Plan, Stage, card_of, chunks, ready
from reasonscope.precompute.sweep.replay import TESTED, StoredReply, by_item, stored_replies
from reasonscope.store import Tables
from reasonscope.study import Study

PATCHED_AT_ONCE, SPANNED_AT_ONCE = 4, 64  # A part takes this many items.

_STEERED = f"""task = $1 AND {TESTED}
    AND (task, arm, strength) IN (SELECT task, arm, strength FROM judged_arms)"""


def _batches(
    study: Study, results: Tables, usable: str, most: int, size: int
) -> Iterator[tuple[str, list[StoredReply]]]:
    """A task's scoring and the steered replies to `size` items, up to the `most` for each task.

    Replies must meet the SQL condition `usable`. Items that have the most of them come first, so
    that arms share their items. An arm that has none of those items gets its own.
    """
    for task in results.rows("SELECT task, scoring FROM tasks ORDER BY position"):
        items = by_item(stored_replies(study, results, f"{_STEERED} AND {usable}", [task["task"]]))
        items.sort(key=len, reverse=True)
        kept = items[:most]
        for arm in sorted({r.arm for r in chain(*items)} - {r.arm for r in chain(*kept)}):
            kept += [[reply] for reply in chain(*items) if reply.arm == arm][:most]
        for batch in chunks(kept, size):
            yield task["scoring"], list(chain(*batch))


def plan_heads(study: Study, results: Tables) -> Plan:
    """Patch the heads in every judged arm's replies, then average over each task's items."""
    card = card_of(study)
    if lacking := card.heads.count(None):
        message = (
            f"{lacking} of the model's {card.n_layers} blocks have no attention heads, so head "
            "patching leaves them out. What they carry is in no head's effect."
        )
        yield [ready({"notes": [{"kind": "no_heads", "message": message}]})]
    most = study.circuits.patch_items if any(card.heads) else 0
    batches = _batches(study, results, "answer IS NOT NULL", most, PATCHED_AT_ONCE)
    yield [Part(heads.patch_replies, batch, study.model, len(batch[1])) for batch in batches]
    tasks = "SELECT DISTINCT task FROM patched_replies WHERE positions > 0 ORDER BY 1"
    yield [ready(grids.grids(results, task)) for task in results.column(tasks)]


def plan_spans(study: Study, results: Tables) -> Plan:
    """Find the favoured span in every judged arm's replies."""
    most = study.circuits.span_items
    batches = _batches(study, results, "len(tokens) > 0", most, SPANNED_AT_ONCE)
    yield [Part(spans.find_spans, replies, study.model, len(replies)) for _, replies in batches]


_stage = partial(Stage, needs=("sweep",), uses=("refine",))
HEADS = _stage("heads", plan_heads, wanted=lambda s: s.tasks and s.circuits.patch_items)
SPANS = _stage("spans", plan_spans, wanted=lambda s: s.tasks and s.circuits.span_items)
