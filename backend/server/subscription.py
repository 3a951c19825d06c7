"""One request's rows in the engine, and their events on the way to its client."""

import asyncio
import json
import math
from collections.abc import AsyncIterator, Sequence
from typing import Any

from fastapi import Request
from fastapi.responses import StreamingResponse

from reasonscope.backend.engine import Engine
from reasonscope.backend.rows import Event, Failed, Finished, Row, Tap, Ticket, Token
from reasonscope.backend.server.errors import ApiError, as_api_error, overflow
from reasonscope.backend.steering import Thought

Step = list[tuple[int, Token | Finished]]  # one engine step's events, each with its row's number
Submission = tuple[Sequence[Row], Sequence[Tap]]  # the rows and taps of one ticket


class Subscription:
    """Submits a request's rows, and cancels them if its client leaves.

    The rows are numbered in order through all of the submissions. Use this only on the event loop.
    A row that the engine refuses raises at once, while the error can still set a response's status.
    """

    def __init__(self, engine: Engine, request: Request, submissions: Sequence[Submission]) -> None:
        self._engine, self._loop = engine, asyncio.get_running_loop()
        self._first_rows: dict[Ticket, int] = {}
        self._open_rows: set[int] = set()
        self._inbox: asyncio.Queue[Step | ApiError] = asyncio.Queue()
        self._watcher = asyncio.create_task(self._watch(request))  # the loop holds tasks weakly
        with engine.submitting:
            for rows, taps in submissions:
                self._submit(rows, taps, len(self._open_rows))

    async def steps(self) -> AsyncIterator[Step]:
        """Yield each step's events until every row has ended, or raise the request's error."""
        while self._open_rows:
            if isinstance(received := await self._inbox.get(), ApiError):
                raise received
            step = [(row, event) for row, event in received if row in self._open_rows]
            self._open_rows -= {row for row, event in step if isinstance(event, Finished)}
            if step:
                yield step

    async def wait(self) -> None:
        """Wait for rows whose results are in their taps. The wait holds no thread."""
        async for _ in self.steps():
            pass

    def cancel(self, row: int | None = None) -> None:
        """End every row early, or one that was a submission by itself."""
        self._open_rows -= {row}
        for ticket, first in list(self._first_rows.items()):
            if row in (None, first):
                del self._first_rows[ticket]
                if ticket.unfinished:
                    self._engine.cancel(ticket)

    def _fail(self, error: BaseException) -> None:
        self.cancel()
        self._inbox.put_nowait(as_api_error(error))

    async def _watch(self, request: Request) -> None:
        """Uvicorn also reports a disconnection when a response ends, so no row outlives one."""
        try:
            while (await request.receive())["type"] != "http.disconnect":
                pass
        finally:
            self._fail(ApiError(499, "The client left."))

    def _submit(self, rows: Sequence[Row], taps: Sequence[Tap], first: int) -> None:
        self._first_rows[self._engine.submit(rows, taps, self._listen)] = first
        self._open_rows.update(range(first, first + len(rows)))

    def _listen(self, events: list[Event]) -> None:
        """The engine calls this on its own thread."""
        self._loop.call_soon_threadsafe(self._receive, events)

    def _receive(self, events: list[Event]) -> None:
        step: Step = []
        for event in events:
            if (first := self._first_rows.get(event.ticket)) is None:
                continue  # it was cancelled while these events were on their way
            if isinstance(event, Failed):
                return self._fail(event.error)
            if isinstance(event, Token) and not math.isfinite(event.logprob):
                return self._fail(overflow())
            row = event.ticket.rows[event.row]
            if isinstance(event, Finished) and isinstance(row, Thought) and event.reason == "stop":
                try:
                    self._submit([row.answer(event.tokens)], (), first + event.row)
                except Exception as error:
                    return self._fail(error)
            else:
                step.append((first + event.row, event))
        self._inbox.put_nowait(step)


def event_stream(steps: AsyncIterator[Sequence[Any]]) -> StreamingResponse:
    """A response of server-sent events. Each step's messages go out in one write."""

    async def writes() -> AsyncIterator[str]:
        try:
            async for messages in steps:
                yield "".join(f"data: {json.dumps(message)}\n\n" for message in messages)
            yield "data: [DONE]\n\n"
        except Exception as error:
            yield f"data: {json.dumps(as_api_error(error).body())}\n\n"

    return StreamingResponse(
        writes(), media_type="text/event-stream", headers={"Cache-Control": "no-cache"}
    )
