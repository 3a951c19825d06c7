"""From a checked request to rows, and from rows to a job that ends when its client leaves."""

import asyncio
import inspect
import json
import random
from collections.abc import AsyncIterator, Sequence
from typing import Any

import numpy as np
from fastapi import Request
from fastapi.responses import StreamingResponse

from reasonscope.arms import Vector
from reasonscope.backend.pieces import Pieces
from reasonscope.backend.rows import Sampling
from reasonscope.backend.server.batcher import Batcher, Group, Job
from reasonscope.backend.server.library import Library
from reasonscope.backend.server.mix import Term
from reasonscope.backend.server.protocol import MAX_TOKENS, Prompted, Refusal, Sampled, Steering
from reasonscope.errors import UserError


class Service:
    """Methods that are not async may tokenise or read the run: call them off the event loop."""

    def __init__(self, batcher: Batcher, library: Library) -> None:
        self.batcher, self.library, self.card = batcher, library, batcher.engine.card
        self.pieces = Pieces(self.card)
        self._reserved = {*inspect.signature(self.card.tokenizer.apply_chat_template).parameters}
        self._reserved |= {"self", "messages", "conversations"}
        self._watchers: set[asyncio.Task[None]] = set()

    def prompt(self, body: Prompted) -> list[int]:
        arguments = body.chat_template_kwargs
        if arguments is None:
            arguments = self.library.published().template_args
        for name in self._reserved & set(arguments):
            raise Refusal(400, f"{name} is not a variable of the template", "chat_template_kwargs")
        try:
            return self.card.prompt([m.model_dump() for m in body.messages], **arguments)
        except UserError as error:
            raise Refusal(400, str(error), "messages") from error

    def sampling(self, body: Sampled, prompt: Sequence[int], choice: int = 0) -> Sampling:
        room, budget = self.card.context - len(prompt), body.thinking_budget or 0
        most = body.max_tokens or min(MAX_TOKENS, max(room - budget, 1))
        if budget + most > room:
            limit = "thinking_budget" if budget and budget >= room else "max_tokens"
            raise Refusal(
                400,
                f"{len(prompt)} prompt tokens and {budget + most} new ones exceed the context of "
                f"{self.card.context}; shorten the prompt or lower {limit}",
                limit if room > 0 else "messages",
            )
        source = random.Random(None if body.seed is None else f"{body.seed}/{choice}")
        return Sampling(most, body.temperature, source.getrandbits(60), body.top_p)

    def named(self, name: str, strength: float, param: str, status: int = 400) -> Term:
        published = self.library.published()
        if name not in published.vectors:
            offer = published.problem or "GET /health lists those that are served"
            raise Refusal(status, f"there is no vector {name[:100]!r}. {offer}", param)
        return Term(published.vectors[name], strength, published.part)

    def mix(self, entries: Sequence[Steering]) -> list[Term]:
        return [self._term(entry, f"steering[{n}]") for n, entry in enumerate(entries)]

    def _term(self, entry: Steering, param: str) -> Term:
        if entry.values is None or entry.layer is None:
            return self.named(entry.vector or "", entry.strength, f"{param}.vector")
        if entry.layer >= self.card.n_layers:
            raise Refusal(400, f"layers run from 0 to {self.card.n_layers - 1}", f"{param}.layer")
        if len(entry.values) != self.card.d_model:
            message = f"this model needs {self.card.d_model} values, not {len(entry.values)}"
            raise Refusal(400, message, f"{param}.values")
        weights = {entry.layer: np.array(entry.values, np.float32)}
        vector = Vector(param, "given", weights, mode=entry.mode, steer_from=entry.steer_from)
        return Term(vector, entry.strength, entry.part)

    async def start(self, request: Request, groups: Sequence[Group]) -> Job:
        job = Job(groups)
        watcher = asyncio.create_task(self._watch(request, job))
        self._watchers.add(watcher)  # the loop itself holds tasks weakly
        watcher.add_done_callback(self._watchers.discard)
        await self.batcher.start(job)
        return job

    async def _watch(self, request: Request, job: Job) -> None:
        """A disconnection is also reported when a response ends, so this ends every job."""
        while (await request.receive())["type"] != "http.disconnect":
            pass
        self.batcher.cancel(job)
        job.post(Refusal(499, "The client left."))


def event_stream(steps: AsyncIterator[Sequence[Any]]) -> StreamingResponse:
    """Server-sent events. A step's messages go out in one write."""

    async def writes() -> AsyncIterator[str]:
        try:
            async for messages in steps:
                yield "".join(f"data: {json.dumps(message)}\n\n" for message in messages)
            yield "data: [DONE]\n\n"
        except Refusal as refusal:
            yield f"data: {json.dumps(refusal.body())}\n\n"

    return StreamingResponse(
        writes(), media_type="text/event-stream", headers={"Cache-Control": "no-cache"}
    )
