"""The words of each steered reply that its vector favoured most."""

from collections.abc import Sequence

from reasonscope.backend.analysis.likelihood import token_shifts
from reasonscope.backend.model.pieces import Pieces
from reasonscope.evidence.phrases import describe
from reasonscope.precompute.runtime.stage import Output, Worker
from reasonscope.precompute.sweep.replay import StoredReply


def find_spans(replies: Sequence[StoredReply], worker: Worker) -> Output:
    """A row of `spans` for each reply."""
    rows = [reply.row(worker.card) for reply in replies]
    pieces, spans = Pieces(worker.card), []
    for reply, shifts in zip(replies, token_shifts(worker.engine, rows), strict=True):
        texts = pieces.split(reply.tokens)
        spans.append(
            reply.identity | {"pieces": texts, "shifts": shifts, **describe(texts, shifts)}
        )
    return {"spans": spans}
