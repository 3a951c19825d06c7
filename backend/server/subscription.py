"""One request's rows in the engine, and their events on the server's event loop."""

import asyncio
import math
from collections.abc import AsyncIterator, Sequence

from reasonscope.backend.engine import Engine
from reasonscope.backend.rows import Event, Failed, Finished, Row, Tap, Ticket, Token
from reasonscope.backend.server.protocol import ApiError, as_api_error, overflow
from reasonscope.backend.steering import Thought

Step = list[tuple[int, Token | Finished]]  # one engine step's events, each with its row's number
Submission = tuple[Sequence[Row], Sequence[Tap]]  # the rows and taps of one ticket


class Subscription:
    """Submits a request's rows, which are numbered in order through all of its submissions.

    Use it only on the event loop. A row that the engine refuses raises here, before a response has
    begun, so the error can still set the response's status.
    """

    def __init__(self, engine: Engine, submissions: Sequence[Submission]) -> None:
        self._engine, self._loop = engine, asyncio.get_running_loop()
        self._first_rows: dict[Ticket, int] = {}
        self._open_rows: set[int] = set()
        self._inbox: asyncio.Queue[Step | ApiError] = asyncio.Queue()
        with engine.submitting:
            try:
                for rows, taps in submissions:
                    self._submit(rows, taps, len(self._open_rows))
            except Exception as error:
                self._drop(list(self._first_rows))
                raise as_api_error(error) from error

    async def steps(self) -> AsyncIterator[Step]:
        """Yield each step's events until every row has ended, or raise the request's error."""
        while self._open_rows:
            if isinstance(received := await self._inbox.get(), ApiError):
                raise received
            step = [(row, event) for row, event in received if row in self._open_rows]
            self._open_rows -= {row for row, event in step if isinstance(event, Finished)}
            if step:
                yield step

    def cancel(self, row: int) -> None:
        """End one row early. It must have been a submission by itself."""
        self._open_rows.discard(row)
        self._drop([ticket for ticket, first in self._first_rows.items() if first == row])

    def fail(self, error: BaseException) -> None:
        """Cancel the rows that are left, and have `steps` raise `error`."""
        self._drop(list(self._first_rows))
        self._inbox.put_nowait(as_api_error(error))

    def _submit(self, rows: Sequence[Row], taps: Sequence[Tap], first: int) -> None:
        self._first_rows[self._engine.submit(rows, taps, self._listen)] = first
        self._open_rows.update(range(first, first + len(rows)))

    def _drop(self, tickets: Sequence[Ticket]) -> None:
        for ticket in tickets:
            del self._first_rows[ticket]
            if ticket.unfinished:
                self._engine.cancel(ticket)

    def _listen(self, events: list[Event]) -> None:
        """The engine calls this on its own thread."""
        self._loop.call_soon_threadsafe(self._receive, events)

    def _receive(self, events: list[Event]) -> None:
        step: Step = []
        for event in events:
            if (first := self._first_rows.get(event.ticket)) is None:
                continue  # it was cancelled while these events were on their way
            if isinstance(event, Failed):
                return self.fail(event.error)
            if isinstance(event, Token) and not math.isfinite(event.logprob):
                return self.fail(overflow())
            row = event.ticket.rows[event.row]
            if isinstance(event, Finished) and isinstance(row, Thought) and event.reason == "stop":
                try:
                    self._submit([row.answer(event.tokens)], (), first + event.row)
                except Exception as error:
                    return self.fail(error)
            else:
                step.append((first + event.row, event))
        self._inbox.put_nowait(step)
