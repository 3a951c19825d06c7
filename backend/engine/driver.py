"""Driving a scheduler: submitting rows, stepping, and waiting for them."""

import contextlib
import threading
from collections.abc import Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from typing import Any

import torch

from reasonscope.backend.engine.jobs import Job, check
from reasonscope.backend.engine.scheduler import Scheduler
from reasonscope.backend.model import ModelCard
from reasonscope.backend.model.devices import turn
from reasonscope.backend.rows import (
    Event,
    Failed,
    Finished,
    Row,
    Tap,
    Ticket,
)


class Driver:
    """Safe to call from many threads."""

    def __init__(self, card: ModelCard, device: torch.device, scheduler: Scheduler) -> None:
        self.card, self.device, self._scheduler = card, device, scheduler
        self._lock = threading.RLock()
        # One thread steps for all who wait, as cuBLAS keeps device memory for each that calls it.
        self._driver = ThreadPoolExecutor(1)
        self._awaited: dict[Ticket, Future[None]] = {}

    @property
    def busy(self) -> bool:
        return self._scheduler.busy

    def submit(self, rows: Sequence[Row], taps: Sequence[Tap] = ()) -> Ticket:
        """Queue rows for `step`. A bad row is refused here, before any of them runs."""
        ticket, jobs = self._open(rows, taps)
        self._scheduler.enqueue(jobs)
        return ticket

    def _open(self, rows: Sequence[Row], taps: Sequence[Tap]) -> tuple[Ticket, list[Job]]:
        check(self.card, rows, taps)
        ticket = Ticket(rows, taps, [None] * len(rows), len(rows))
        for tap in taps:
            tap.open(rows)
        return ticket, [Job(self.card, ticket, index) for index in range(len(rows))]

    def cancel(self, ticket: Ticket) -> None:
        """Drop a ticket's unfinished rows at the next step."""
        self._scheduler.cancelled.append(ticket)

    def cancel_all(self) -> None:
        """End every waiting `run`, on any thread, with `CancelledError`. Later ones work."""
        self._fail_all(CancelledError())

    def _fail_all(self, error: BaseException) -> None:
        for ticket in list(self._awaited):
            self.cancel(ticket)
            self._end_wait(ticket, error)

    def run(self, rows: Sequence[Row], taps: Sequence[Tap] = ()) -> list[Finished]:
        """Submit and wait. If the ticket fails, its error is raised here and nowhere else."""
        (ticket, jobs), ended = self._open(rows, taps), Future[None]()
        if not jobs:
            return []
        try:
            self._awaited[ticket] = ended  # first, as the driver may end the ticket at once
            self._scheduler.enqueue(jobs)
            self._driver.submit(self._drive)
            ended.result()
        finally:
            if self._awaited.pop(ticket, None):  # interrupted
                self.cancel(ticket)
            del ended  # an error's traceback holds this frame, and must not lead back to the error
        # Each result names its ticket, and that cycle would keep the taps' device memory.
        results, ticket.results = ticket.results, []
        return [result for result in results if result is not None]

    def _drive(self) -> None:
        while self._awaited and self.busy:
            try:
                self.step()
            except BaseException as error:  # no ticket's fault, so the engine is of no use to any
                self._fail_all(error)

    def _end_wait(self, ticket: Ticket, error: BaseException | None = None) -> None:
        ended = self._awaited.pop(ticket, None)
        if ended and error:
            ended.set_exception(error)
        elif ended:
            ended.set_result(None)

    def step(self) -> list[Event]:
        """Start one admission or decoding step, and return what has come back.

        An error in a tap or a pass is not raised. It ends the one ticket at fault with `Failed`.
        """
        with self._lock, turn(self.device), torch.no_grad(), self._device_settings():
            events = self._scheduler.step()
        for event in events if self._awaited else ():
            if isinstance(event, Failed):
                self._end_wait(event.ticket, event.error)
            elif not event.ticket.unfinished:
                self._end_wait(event.ticket)
        return events

    def _device_settings(self) -> contextlib.AbstractContextManager[Any]:
        settings = contextlib.ExitStack()
        if self.device.type == "cuda":
            settings.enter_context(torch.cuda.device(self.device))
            # Each model that a process loads compiles the same two functions again.
            settings.enter_context(torch._dynamo.config.patch(recompile_limit=256))
        return settings
