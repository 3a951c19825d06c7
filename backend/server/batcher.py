"""The one thread that drives the engine, and each request's view of it."""

import asyncio
import logging
import math
import queue
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Sequence
from functools import partial

from reasonscope.backend.engine import Engine
from reasonscope.backend.rows import Failed, Finished, Row, Tap, Ticket, Token
from reasonscope.backend.server.mix import Thought
from reasonscope.backend.server.protocol import Refusal, overflow
from reasonscope.errors import UserError

Step = list[tuple[int, Token | Finished]]  # what one step did for a job, by row
Group = tuple[Sequence[Row], Sequence[Tap]]  # one ticket's worth

log = logging.getLogger(__name__)


class Job:
    """One request's rows, numbered through its groups. It lives on the event loop."""

    def __init__(self, groups: Sequence[Group]) -> None:
        self.groups = groups
        self.open_rows = set(range(sum(len(rows) for rows, _ in groups)))
        self.loop = asyncio.get_running_loop()
        self.inbox: asyncio.Queue[Step | Refusal] = asyncio.Queue()

    def post(self, message: Step | Refusal) -> None:
        self.loop.call_soon_threadsafe(self.inbox.put_nowait, message)

    async def receive(self) -> Step:
        message = await self.inbox.get()
        if isinstance(message, Refusal):
            raise message
        return message

    async def steps(self) -> AsyncIterator[Step]:
        while self.open_rows:
            step = [(row, event) for row, event in await self.receive() if row in self.open_rows]
            self.open_rows -= {row for row, event in step if isinstance(event, Finished)}
            if step:
                yield step


class Batcher:
    """Jobs that are open at the same time share the engine's batches."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._orders: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._owners: dict[Ticket, tuple[Job, int]] = {}  # and the number of its first row
        self._cancelling = False  # the engine lets go of cancelled rows at its next step

    async def start(self, job: Job) -> None:
        """Returns once the engine has accepted the rows, so a refusal can still be a status."""
        self._orders.put(partial(self._submit, job, job.groups))
        await job.receive()

    def cancel(self, job: Job, row: int | None = None) -> None:
        """The whole job, or a row that is a group by itself."""
        self._orders.put(partial(self._cancel, job, row))

    def close(self) -> None:
        self._orders.put(None)

    def run(self) -> None:
        """Drives the engine on the calling thread until `close`."""
        try:
            while True:
                if self._orders.empty() and (self._owners or self._cancelling):
                    self._step()
                elif order := self._orders.get():
                    order()
                else:
                    return
        finally:
            self._fail(Refusal(503, "The backend is shutting down."))

    def _submit(self, job: Job, groups: Sequence[Group], first: int = 0) -> None:
        try:
            for rows, taps in groups:
                self._owners[self.engine.submit(rows, taps)] = job, first
                first += len(rows)
        except Exception as error:
            self._cancel(job)
            job.post(refusal_for(error))
        else:
            job.post([])

    def _cancel(self, job: Job, row: int | None = None) -> None:
        for ticket, (owner, first) in list(self._owners.items()):
            if owner is job and row in (None, first):
                del self._owners[ticket]
                self.engine.cancel(ticket)
                self._cancelling = True

    def _step(self) -> None:
        self._cancelling = False
        try:
            events = self.engine.step()
        except Exception as error:
            return self._fail(refusal_for(error))
        steps: dict[Job, Step] = defaultdict(list)
        for event in events:
            if event.ticket not in self._owners:
                continue
            job, first = self._owners[event.ticket]
            if isinstance(event, Failed):
                self._fail(refusal_for(event.error), [job])
                continue
            if isinstance(event, Token) and not math.isfinite(event.logprob):
                self._fail(overflow(), [job])
                continue
            row = event.ticket.rows[event.row]
            if isinstance(row, Thought) and isinstance(event, Finished) and event.reason == "stop":
                self._submit(job, [([row.answer(event.tokens)], ())], first + event.row)
            else:
                steps[job].append((first + event.row, event))
        for ticket in {event.ticket for event in events if not event.ticket.unfinished}:
            self._owners.pop(ticket, None)
        for job, step in steps.items():
            job.post(step)

    def _fail(self, refusal: Refusal, jobs: Sequence[Job] = ()) -> None:
        """Ends these jobs, or by default all that are open."""
        for job in jobs or {job for job, _ in self._owners.values()}:
            self._cancel(job)
            job.post(refusal)


def refusal_for(error: Exception) -> Refusal:
    if isinstance(error, Refusal):
        return error
    if isinstance(error, UserError):
        return Refusal(400, str(error))
    log.error("A request failed", exc_info=error)
    return Refusal(500, f"The backend failed with {type(error).__name__}; its log has the cause.")
