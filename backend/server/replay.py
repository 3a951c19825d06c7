"""Checking that a recorded reply is one that this model writes, but for ties within rounding.

In half precision the best two tokens are often all but tied, and the batch decides between them. So
a reply that is simply written again soon parts from its record, although nothing has changed.
"""

from collections.abc import Sequence
from dataclasses import replace
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from reasonscope.backend.engine.sampling import Sampler
from reasonscope.backend.engine.taps import Keep
from reasonscope.backend.kernels.transfer import upload
from reasonscope.backend.rows import FINAL, Row, Sampling, Span, Tokens
from reasonscope.backend.server.protocol import ArmsRequest, Replayed
from reasonscope.backend.server.service import Service
from reasonscope.backend.server.steered_rows import forced_row
from reasonscope.backend.steering import Thought, end_of_thought

# How far a recorded token's logit may be behind the best. In half precision that is one step of a
# logit between 16 and 32, since two would let in twice as many records of another strength.
ROUNDING = {"bfloat16": 0.13, "float16": 0.017, "float32": 1e-3}
_BLOCK = 64  # positions whose logits are held at once


class Reply(NamedTuple):
    """A whole reply. If it is a record that passed the check, `ties` counts those that it won."""

    tokens: Tokens
    finish: str
    ties: int | None = None


def tolerance(service: Service, body: Replayed) -> float:
    """The rounding of the backend's logits or of the record's, whichever is coarser."""
    return max(ROUNDING[service.dtype], ROUNDING[body.recorded_dtype or service.dtype])


class Replay(Keep):
    """A tap for its own `rows`, which read a request's records as the `arms` would write them."""

    def __init__(self, service: Service, body: ArmsRequest, arms: Sequence[Row]) -> None:
        super().__init__(FINAL)
        self._service, self._tolerance = service, tolerance(service, body)
        self.rows: list[Row] = []
        self._arms: list[int] = []
        self._samplings: list[Sampling] = []
        card, vectors = service.card, service.vectors(body.steering)
        for n, (arm, record) in enumerate(zip(arms, body.recorded, strict=False)):
            if record is None:
                continue
            tokens = card.encode(record) if isinstance(record, str) else record
            service.check_ids(tokens, "recorded")
            limit = self._limit(arm, tokens)
            if len(tokens) > limit or not card.stop_tokens.isdisjoint(tokens):
                continue  # the reply would have ended sooner
            # A reply that is short of its limit must be followed by a stop token.
            read = Span(-1, min(len(tokens), limit - 1))
            forced = forced_row(card, arm.prompt, vectors, tokens, body.strengths[n])
            assert arm.sampling
            self.rows.append(replace(forced, read=read))
            self._arms.append(n)
            self._samplings.append(arm.sampling)

    def _limit(self, arm: Row, tokens: Tokens) -> int:
        """The most tokens that an arm may write, if it begins with these."""
        assert arm.sampling
        if isinstance(arm, Thought):
            end, allowed = end_of_thought(self._service.card), tokens[: arm.sampling.max_tokens]
            if end in allowed:
                answer = arm.answer(allowed[: allowed.index(end)])
                return len(answer.reply) + self._limit(answer, ())
        return arm.sampling.max_tokens

    def values(self, x: Tensor, row: Tensor, pos: Tensor) -> Tensor:
        """[token, 2]: whether the record's next token is drawn as it is, and when it wins ties."""
        blocks = zip(x.split(_BLOCK), row.split(_BLOCK), (pos + 1).split(_BLOCK), strict=True)
        return torch.cat([self._drawn(x, row.tolist(), pos.tolist()) for x, row, pos in blocks])

    def _drawn(self, x: Tensor, rows: list[int], positions: list[int]) -> Tensor:
        logits, stop = self._service.engine.logits(x), self._service.card.stop_tokens
        wanted = torch.zeros(logits.shape, dtype=torch.bool)  # [token, vocab]
        for n, (row, at) in enumerate(zip(rows, positions, strict=True)):
            wanted[n, list(self.rows[row].reply[at : at + 1] or stop)] = True
        wanted = upload(wanted, logits.device)
        # The engine's own sampler draws from these logits, so the noise and top-p are the same.
        given: Any = SimpleNamespace(unembedding=logits.T, logit_cap=None, unembed=torch.clone)
        sampler, how = Sampler(given, False), [self._samplings[row] for row in rows]
        both = (logits, logits + self._tolerance * wanted)
        drawn = [sampler.draw(each, how, positions).tokens for each in both]
        return wanted.gather(1, torch.stack(drawn, 1)) & logits.amax(1, keepdim=True).isfinite()

    def confirmed(self) -> dict[int, Reply]:
        """By arm, the records of which every token passed. Call it once the rows have run."""
        passed = {}
        for n, (arm, row) in enumerate(zip(self._arms, self.rows, strict=True)):
            drawn = self.take(n).bool()
            if drawn.any(1).all():
                finish = "stop" if row.read.stop == len(row.reply) else "length"
                passed[arm] = Reply(row.reply, finish, int((~drawn[:, 0]).sum()))
        return passed
