"""What OpenAI's two completion routes share: choices that grow, stop, and are sent or streamed."""

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Sequence
from dataclasses import replace

from fastapi import Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import JSONResponse

from reasonscope.backend.model.pieces import Pieces, TextStream
from reasonscope.backend.rows import Finished, Row, Tap, Token, Tokens
from reasonscope.backend.server.protocol import Json, OpenAiRequest
from reasonscope.backend.server.service import Service
from reasonscope.backend.server.steered_rows import ScaledVector, sampled_rows
from reasonscope.backend.server.subscription import Subscription, event_stream


class Choice(ABC):
    """One reply. It gathers tokens until it is flushed: at each step of a stream, or at the end."""

    id_prefix: str
    objects: tuple[str, str]  # OpenAI's names for a whole response and for a chunk
    slow_to_flush = False  # if so, a stream flushes it off the event loop

    def __init__(self, pieces: Pieces, row: Row, stops: Sequence[str]) -> None:
        self.pieces, self.row = pieces, row
        self.taps: list[Tap] = []
        self.stream = TextStream(pieces, tuple(stops))
        self.text = ""  # since the last flush
        self.written = 0  # the tokens of the whole reply so far
        self.finish: str | None = None

    def take(self, event: Token | Finished) -> None:
        """Take an event of this choice's row. The row's end, or a stop string, sets `finish`."""
        if isinstance(event, Finished):
            self.end("stop" if event.reason == "stop" else "length")
        else:
            self.add(event)
            if self.stream.stopped:
                self.end("stop")

    def end(self, reason: str) -> None:
        """End the reply for this reason, and release any text that was held back."""
        self.text += self.stream.end()
        self.finish = reason

    def opening(self) -> Json | None:
        """The fields of a chunk that comes before the first token, if there is one."""
        return None

    @abstractmethod
    def add(self, token: Token) -> None:
        """Add a sampled token to the reply."""

    @abstractmethod
    def flush(self, streamed: bool) -> Json:
        """Return the choice's JSON fields for all that has come since the last call."""


def spelling(raw: bytes) -> str:
    """A token's name in `logprobs`. Parts of a character are escaped, so they stay distinct."""
    return raw.decode(errors="backslashreplace")


def choice_rows(
    service: Service,
    body: OpenAiRequest,
    prompt: Tokens,
    vectors: Sequence[ScaledVector],
    top_logprobs: int,
    stop: frozenset[int] | None = None,
) -> list[Row]:
    """A row for each of a prompt's `n` choices. `top_logprobs` and `stop` are as in `Sampling`."""
    samplings = [service.sampling(body, prompt, choice) for choice in range(body.n)]
    arms = [(replace(each, top_logprobs=top_logprobs, stop=stop), 1.0) for each in samplings]
    return sampled_rows(service.card, prompt, vectors, arms, body.thinking_budget)


async def respond(
    service: Service, body: OpenAiRequest, request: Request, choices: Sequence[Choice]
) -> Response:
    """Run the choices, which are `n` for each prompt in turn, and answer with JSON or a stream."""
    # Each choice has its own ticket, so that a stop string can end one and leave the others.
    subscription = Subscription(service.engine, request, [([c.row], c.taps) for c in choices])
    head = {
        "id": f"{choices[0].id_prefix}-{uuid.uuid4().hex}",
        "object": choices[0].objects[body.stream],
        "created": int(time.time()),
        "model": body.model,
    }

    async def steps() -> AsyncIterator[list[int]]:
        """Pass each step's events to the choices, and yield the indices of those that changed."""
        async for step in subscription.steps():
            for index, event in step:
                if not choices[index].finish:
                    choices[index].take(event)
                if choices[index].finish:  # after a stop string, its row would run on
                    subscription.cancel(index)
            yield sorted({index for index, _ in step})

    def flush(indices: Sequence[int]) -> list[Json]:
        return [
            {"index": n, **choices[n].flush(body.stream), "finish_reason": choices[n].finish}
            for n in indices
        ]

    def usage() -> Json:
        read = sum(len(choice.row.prompt) for choice in choices[:: body.n])
        written = sum(choice.written for choice in choices)
        return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}

    async def chunks() -> AsyncIterator[list[Json]]:
        yield [
            head | {"choices": [{"index": n, **opening, "finish_reason": None}]}
            for n, choice in enumerate(choices)
            if (opening := choice.opening())
        ]
        async for changed in steps():
            slow = any(choices[n].slow_to_flush for n in changed)
            deltas = await run_in_threadpool(flush, changed) if slow else flush(changed)
            yield [head | {"choices": [delta]} for delta in deltas]
        if body.stream_options.include_usage:
            yield [head | {"choices": [], "usage": usage()}]

    def whole() -> Response:
        return JSONResponse(head | {"choices": flush(range(len(choices))), "usage": usage()})

    if body.stream:
        return event_stream(chunks())
    async for _ in steps():
        pass
    return await run_in_threadpool(whole)
