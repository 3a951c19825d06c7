"""The one loop that steps a scheduler, for callers that wait for their rows or listen to them."""

import contextlib
import logging
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError
from queue import SimpleQueue
from typing import Any

import torch

from reasonscope.backend.engine.jobs import Job, check
from reasonscope.backend.engine.scheduling import BaseScheduler
from reasonscope.backend.model import ModelCard
from reasonscope.backend.model.devices import hand_over_cores, turn
from reasonscope.backend.rows import Event, Failed, Finished, Row, Tap, Ticket
from reasonscope.garbage import rare_collections

Listener = Callable[[list[Event]], object]
_Calls = SimpleQueue[Callable[[], None] | None]

log = logging.getLogger(__name__)


class Driver:
    """Submits rows to a scheduler and steps it. Safe to call from many threads."""

    def __init__(self, card: ModelCard, device: torch.device, scheduler: BaseScheduler) -> None:
        self.card, self.device, self._scheduler = card, device, scheduler
        # Hold this over several calls of `submit`, and an idle engine starts them in one batch.
        self.submitting = threading.RLock()
        self._lock = threading.RLock()  # held during a step
        self._awaited: dict[Ticket, Listener] = {}
        # One thread steps for every caller, as cuBLAS keeps device memory for each that uses it.
        # It refers to the engine only while it has work, so an idle engine can be collected.
        self._calls: _Calls = SimpleQueue()
        thread = threading.Thread(target=_work, args=(self._calls,), name="engine", daemon=True)
        thread.start()
        weakref.finalize(self, _stop, thread, self._calls, self._awaited)

    @property
    def busy(self) -> bool:
        """Whether a step would have anything to do."""
        return self._scheduler.busy

    def submit(
        self, rows: Sequence[Row], taps: Sequence[Tap] = (), listener: Listener | None = None
    ) -> Ticket:
        """Queue rows and return their ticket. A bad row is refused before any of them runs.

        With a `listener`, the engine's own thread runs the rows. After each step it calls the
        listener once, with the events of all the tickets that share it, so the listener must not
        block. Without one, the caller runs the rows by calling `step`.
        """
        ticket = Ticket(rows, taps, [None] * len(rows), len(rows))
        self._enqueue(ticket, listener)
        return ticket

    def run(self, rows: Sequence[Row], taps: Sequence[Tap] = ()) -> list[Finished]:
        """Run rows and return their results in order. An error in them is raised only here."""
        ticket = Ticket(rows, taps, [None] * len(rows), len(rows))
        last_event = SimpleQueue[Event]()

        def listener(events: list[Event]) -> None:
            if _is_last(events[-1]):
                last_event.put(events[-1])

        try:
            with rare_collections():
                self._enqueue(ticket, listener)
                end = last_event.get() if rows else None
        except (KeyboardInterrupt, SystemExit):
            self.cancel(ticket)
            raise
        if isinstance(end, Failed):
            try:
                raise end.error
            finally:
                del end  # the traceback holds this frame, which must not lead back to the error
        # Each result names its ticket, and that cycle would keep the taps' device memory.
        results, ticket.results = ticket.results, []
        return [result for result in results if result is not None]

    def cancel(self, ticket: Ticket) -> None:
        """Drop a ticket's unfinished rows at the next step, and stop telling its listener."""
        with self.submitting:
            self._scheduler.cancelled.append(ticket)
            if self._awaited.pop(ticket, None):
                self._wake()

    def cancel_all(self, error: BaseException | None = None) -> None:
        """Fail every waiting `run` and every listener, by default with `CancelledError`.

        Any thread may call this, and later calls to the engine work as usual.
        """
        with self.submitting:
            if tickets := list(self._awaited):
                self._scheduler.cancelled.extend(tickets)
                self._deliver([Failed(ticket, error or CancelledError()) for ticket in tickets])
                self._wake()

    def step(self) -> list[Event]:
        """Start one prefill or decoding step, and return the events that have come back.

        An error in a tap or a pass is not raised. It ends the one ticket at fault with `Failed`.
        """
        with self._lock, turn(self.device), torch.no_grad(), self._device_settings():
            events = self._scheduler.step()
            self._deliver(events)
        return events

    def _enqueue(self, ticket: Ticket, listener: Listener | None) -> None:
        check(self.card, ticket.rows, ticket.taps)
        with torch.inference_mode(False):  # The engine's thread could not write to such tensors.
            for tap in ticket.taps:
                tap.open(ticket.rows)
        jobs = [Job(self.card, ticket, index) for index in range(len(ticket.rows))]
        if listener:
            hand_over_cores(self.device)
        with self.submitting:
            self._scheduler.enqueue(jobs)
            if listener and jobs:
                self._awaited[ticket] = listener
                self._wake()

    def _wake(self) -> None:
        if self._calls.empty():
            self._calls.put(self._drive)

    def _drive(self) -> None:
        try:
            while self._has_work():
                self.step()
        except BaseException as error:  # the scheduler found no one ticket to blame
            self.cancel_all(error)
        hand_over_cores(self.device)

    def _has_work(self) -> bool:
        with self.submitting:
            return bool(self._awaited or self._scheduler.cancelled) and self.busy

    def _deliver(self, events: Sequence[Event]) -> None:
        heard: dict[Listener, list[Event]] = defaultdict(list)
        with self.submitting:
            for event in events:
                if listener := self._awaited.get(event.ticket):
                    heard[listener].append(event)
            for event in filter(_is_last, events):
                self._awaited.pop(event.ticket, None)
            for listener, own in heard.items():
                try:
                    listener(own)
                except Exception:
                    log.exception("A listener failed, so its rows are cancelled.")
                    for ticket in {event.ticket for event in own}:
                        self.cancel(ticket)

    def _device_settings(self) -> contextlib.AbstractContextManager[Any]:
        settings = contextlib.ExitStack()
        if self.device.type == "cuda":
            settings.enter_context(torch.cuda.device(self.device))
            # Each model that a process loads compiles the same two functions again.
            settings.enter_context(torch._dynamo.config.patch(recompile_limit=256))
        return settings


def _is_last(event: Event) -> bool:
    """Whether the event's ticket has ended, so that no later step reports on it."""
    return not event.ticket.unfinished or isinstance(event, Failed)


def _work(calls: _Calls) -> None:
    while call := calls.get():
        call()
        del call  # it would keep the engine alive during the wait


def _stop(thread: threading.Thread, calls: _Calls, awaited: dict[Ticket, Listener]) -> None:
    """End the thread when the engine is collected or Python exits.

    This waits for the step under way, as a thread that is inside torch at exit aborts the process.
    """
    awaited.clear()
    calls.put(None)
    if thread is not threading.current_thread():
        thread.join()
