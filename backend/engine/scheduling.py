"""What both schedulers do with rows: queue them, report their tokens, and isolate a failure."""

import copy
import itertools
import weakref
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal

import numpy as np
from torch import Tensor

from reasonscope.backend.engine.jobs import Job
from reasonscope.backend.engine.sampling import Drawn
from reasonscope.backend.engine.taps import feed
from reasonscope.backend.model.memory import out_of_memory
from reasonscope.backend.rows import Event, Failed, Finished, Site, Ticket, Token


class BaseScheduler(ABC):
    """One thread at a time may drive it. Any thread may `enqueue`, or append to `cancelled`."""

    def __init__(self) -> None:
        self.cancelled: deque[Ticket] = deque()
        self.events: list[Event] = []
        self.rows_run = 0
        self._waiting: deque[Job] = deque()
        self._held: dict[Job, None] = {}  # the jobs under way, in order of admission
        self._suspects: weakref.WeakSet[Ticket] = weakref.WeakSet()  # each runs with no other
        self._failures: dict[Ticket, Exception] = {}  # yet to be reported

    @abstractmethod
    def enqueue(self, jobs: Sequence[Job]) -> None:
        """Queue jobs, or refuse them all if one could never fit in memory."""

    @abstractmethod
    def shrink(self) -> None:
        """Start again with less at a time, after memory ran out."""

    @abstractmethod
    def _advance(self) -> None:
        """Start some waiting jobs, or decode a token for those under way."""

    def restart(self) -> None:
        """Send unfinished rows back to the queue. They keep the tokens that they have."""
        for job in reversed(self._held):
            self._requeue(job)
        self._held = {}

    @property
    def busy(self) -> bool:
        """Whether `step` has anything left to do or to report."""
        return bool(self._waiting or self._held or self.cancelled or self.events or self._failures)

    def step(self) -> list[Event]:
        """Start one admission or decoding step, and return what has come back."""
        starved = False
        try:
            while self.cancelled:
                self._drop(self.cancelled.popleft())
            self._advance()
        except Exception as error:
            if not (starved := out_of_memory(error)):
                self._blame(error)
        except BaseException:
            self.restart()
            raise
        if starved:  # out here, the traceback no longer holds the failed pass's memory
            self.shrink()
        self._end_failed()
        events, self.events = self.events, []
        return events

    def _blame(self, error: Exception) -> None:
        """A pass failed. If tickets shared it, each now runs alone, to show whose fault it is."""
        tickets = {job.ticket for job in self._held or itertools.islice(self._waiting, 1)}
        self.restart()
        if not tickets:
            raise error
        if len(tickets) == 1:
            self._failures.setdefault(tickets.pop(), error)
        self._suspects.update(tickets)

    def _kept_apart(self, ticket: Ticket) -> bool:
        """Whether a ticket must wait, because it or the one under way is running alone."""
        inside = next(iter(self._held)).ticket if self._held else ticket
        return inside is not ticket and (inside in self._suspects or ticket in self._suspects)

    def _end_failed(self) -> None:
        for ticket, error in self._failures.items():
            self._drop(ticket)
            self.events.append(Failed(ticket, error))
        self._failures = {}

    def _requeue(self, job: Job) -> None:
        """A copy waits, so that results still on their way to the original are ignored."""
        try:
            for tap in job.ticket.taps:
                tap.clear(job.index)
        except Exception as error:
            self._failures.setdefault(job.ticket, error)
        self._waiting.appendleft(copy.copy(job))

    def _feed(self, located: Mapping[Ticket, np.ndarray], seen: Mapping[Site, Tensor]) -> None:
        """Show a pass to the taps. A tap that raises an error ends its own ticket alone."""
        for ticket, columns in located.items():
            try:
                feed(ticket.taps, columns, seen)
            except Exception as error:
                if out_of_memory(error):
                    raise
                self._failures.setdefault(ticket, error)
        self._end_failed()  # now, so that none of their rows is reported as finished

    def _accept(self, jobs: Sequence[Job], drawn: Drawn) -> None:
        """Give each job the token that was drawn for it, and finish those that it ends."""
        for job, token, logprob, *top in zip(jobs, *(x.tolist() for x in drawn), strict=True):
            if job.ended:
                continue
            if token in job.stop:
                self._finish(job, "stop")
                continue
            job.tokens.append(token)
            job.logprobs.append(logprob)
            ranks = job.sampling.top_logprobs
            best = tuple(zip(*top, strict=True))[:ranks] if ranks else ()
            self.events.append(Token(job.ticket, job.index, token, logprob, best))
            if len(job.tokens) == job.sampling.max_tokens:
                self._finish(job, "length")

    def _finish(self, job: Job, reason: Literal["stop", "length", "forced"]) -> None:
        self._release(job)
        result = Finished(job.ticket, job.index, job.tokens, job.logprobs, reason)
        self.events.append(result)
        job.ticket.results[job.index] = result
        job.ticket.unfinished -= 1
        self.rows_run += 1

    def _release(self, job: Job) -> None:
        job.ended = True
        del self._held[job]

    def _drop(self, ticket: Ticket) -> None:
        for job in [job for job in self._held if job.ticket is ticket]:
            self._release(job)
        # Rotated in place, because other threads append without the lock.
        queued = [self._waiting.popleft() for _ in range(len(self._waiting))]
        self._waiting.extendleft([job for job in reversed(queued) if job.ticket is not ticket])


def tapped(jobs: Iterable[Job]) -> frozenset[Site]:
    """The sites that these jobs' taps read."""
    return frozenset(tap.site for ticket in {job.ticket for job in jobs} for tap in ticket.taps)
