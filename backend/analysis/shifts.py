"""How much likelier a row's edits make each token of its reply."""

from collections.abc import Sequence
from dataclasses import replace

from reasonscope.backend.analysis.likelihood import reply_logprobs
from reasonscope.backend.engine import Engine
from reasonscope.backend.rows import Row


def token_shifts(engine: Engine, rows: Sequence[Row]) -> list[list[float]]:
    """Each reply token's log-probability with the edits, minus that without them."""
    found = reply_logprobs(engine, [r for row in rows for r in (row, replace(row, edits=()))])
    return [
        (steered - plain).tolist() for steered, plain in zip(found[::2], found[1::2], strict=True)
    ]
