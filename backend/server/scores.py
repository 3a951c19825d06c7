"""The log-probabilities of a row's given tokens, read while the row runs."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from reasonscope.backend.engine import Engine
from reasonscope.backend.kernels.transfer import upload
from reasonscope.backend.rows import FINAL, Row
from reasonscope.backend.server.errors import overflow


class Scored(NamedTuple):
    """A token with its log-probability."""

    token: int
    logprob: float | None  # None for a text's first token, which nothing predicts
    top: Sequence[tuple[int, float]]  # the likeliest tokens in its place, best first


class Scores:
    """A tap for a ticket of one row, which scores the token that follows each position read.

    `top` is how many of the likeliest tokens it also keeps at each position.
    """

    site = FINAL

    def __init__(self, engine: Engine, top: int = 0) -> None:
        self._engine, self._top = engine, top

    def open(self, rows: Sequence[Row]) -> None:
        """Note the row's given tokens, which are the ones to score."""
        [row] = rows
        assert row.read.stop is not None
        self._start, after = row.read.start, len(row.prompt) + 1
        given = torch.tensor([*row.prompt, *row.reply])
        targets = given[after + self._start : after + row.read.stop]
        # [pos, 1 + top]: the given token, then the likeliest.
        self._tokens = targets[:, None].repeat(1, 1 + self._top)
        self._logprobs = torch.zeros(self._tokens.shape)

    def update(self, x: Tensor, row: Tensor, pos: Tensor) -> None:
        """Score the positions `pos` from their final hidden states x, [token, d_model]."""
        at, logprobs = pos - self._start, self._engine.logits(x).log_softmax(-1)
        given = upload(self._tokens[at, :1], x.device)
        tokens = torch.cat([given, logprobs.topk(self._top).indices], dim=1)
        self._tokens[at], self._logprobs[at] = tokens.cpu(), logprobs.gather(1, tokens).cpu()
        if not self._logprobs[at].isfinite().all():
            raise overflow()

    def clear(self, row: int) -> None:
        """Nothing is forgotten: a row that runs again writes the same positions again."""

    @property
    def logprobs(self) -> Tensor:
        """The log-probabilities of the given tokens, [pos]."""
        return self._logprobs[:, 0]

    def take(self) -> list[Scored]:
        """Each given token with its scores. They are complete once the row has sent an event."""
        pairs = zip(self._tokens.tolist(), self._logprobs.tolist(), strict=True)
        return [
            Scored(tokens[0], values[0], list(zip(tokens[1:], values[1:], strict=True)))
            for tokens, values in pairs
        ]
