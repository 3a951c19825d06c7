"""The engine: any mix of prompts, edits and taps, in shared batches."""

import contextlib
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from reasonscope.backend.engine.executor import Executor
from reasonscope.backend.engine.jobs import Job, check
from reasonscope.backend.engine.sampling import cap_logits
from reasonscope.backend.engine.scheduler import Scheduler
from reasonscope.backend.engine.self_check import check_against_transformers
from reasonscope.backend.engine.taps import Keep
from reasonscope.backend.kernels.graphs import padded_sizes
from reasonscope.backend.model import ModelCard, load_network
from reasonscope.backend.model.devices import turn
from reasonscope.backend.rows import (
    FINAL,
    Edit,
    Event,
    Failed,
    Finished,
    Row,
    Sampling,
    Tap,
    Ticket,
)


class Engine:
    """Safe to call from many threads. `network` shares its weights and stays usable."""

    def __init__(
        self,
        card: ModelCard,
        network: Any,
        memory_gb: float | None = None,
        max_rows: int | None = None,
    ) -> None:
        self.card, self.network, self.device = card, network, network.device
        self._executor = Executor(card, network, memory_gb, max_rows)
        self._scheduler = Scheduler(self._executor)
        self._lock = threading.RLock()
        # One thread steps for all who wait, as cuBLAS keeps device memory for each that calls it.
        self._driver = ThreadPoolExecutor(1)
        self._awaited: dict[Ticket, Future[None]] = {}
        if self._executor.compiles:
            self._tune()
        check_against_transformers(self)
        self.forget()
        self._scheduler.rows_run = 0

    @property
    def tokens_run(self) -> int:
        return self._executor.tokens_run

    @property
    def rows_run(self) -> int:
        return self._scheduler.rows_run

    @property
    def longest_row(self) -> int:
        """The most tokens of a prompt and its reply, by the model's context and by memory."""
        cache = self._executor.cache
        # A row's shared and own tokens each round up to a page.
        return min(self.card.context, cache.n_cells - 2 * cache.page)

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
                for ticket in list(self._awaited):
                    self.cancel(ticket)
                    self._end_wait(ticket, error)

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

    def warm_up(self, edits: Sequence[Edit] = (), most_rows: int = 64) -> None:
        """Compile, and capture graphs for such edits, so that the first request does not wait."""
        executor, two = self._executor, Sampling(2, stop=frozenset())
        longest = min(executor.graphed_tokens, self.card.context - 2, executor.cache.n_cells // 2)
        for length in padded_sizes(longest):
            self.run([Row([0] * min(length, longest), sampling=Sampling(1))])
            self.forget()  # or the next prompt would share this one's beginning
        for size in padded_sizes(most_rows) if executor.fast else [1]:
            self.run([Row([0, 0], (), two, tuple(edits))] * size)
        for arms in (1, 2) if executor.fast else ():  # prompts with few arms have their own kernels
            self.run([Row([0, n // arms], (), two, tuple(edits)) for n in range(most_rows)])
        self.run([Row([0], [0])] * 2, [Keep(FINAL)])  # and so have short given replies

    def forget(self) -> None:
        """Empty the cache, so that timings do not gain from earlier work."""
        with self._lock:
            self._scheduler.restart()

    @contextlib.contextmanager
    def lending(self, n_bytes: int, longest: int) -> Iterator[None]:
        """Meanwhile the cache is this much smaller, but keeps a quarter and a `longest` row."""
        if n_bytes < self._executor.working_bytes / 4:  # it fits, so keep the cached prompts
            yield
            return
        with self._lock:
            before = self._executor.cache.n_cells
            # A row's shared and own tokens each round up to a page, and the cache rounds down.
            least = max(before // 4, min(before, longest + 3 * self._executor.page))
            self._scheduler.resize(max(before - n_bytes // self._executor.cell_bytes, least))
            lent = before - self._executor.cache.n_cells
        try:
            yield
        finally:
            with self._lock:
                self._scheduler.resize(self._executor.cache.n_cells + lent)

    def logits(self, final: Tensor) -> Tensor:
        """[..., d_model] at FINAL to float32 [..., vocab], on the model's device."""
        stack = self._executor.stack
        with torch.cuda.device_of(stack.unembedding):  # Triton runs on the thread's current GPU
            logits = cap_logits(stack.unembed(final), stack.logit_cap)
        return logits.contiguous().view(*final.shape[:-1], -1)

    def lens(self, resid: Tensor) -> Tensor:
        """The logits that a residual stream would give if the later layers were skipped."""
        stack = self._executor.stack
        return self.logits(stack.norm(resid.to(stack.unembedding)))

    def _device_settings(self) -> contextlib.AbstractContextManager[Any]:
        settings = contextlib.ExitStack()
        if self._executor.on_cuda:
            settings.enter_context(torch.cuda.device(self.device))
            # Each model that a process loads compiles the same two functions again.
            settings.enter_context(torch._dynamo.config.patch(recompile_limit=256))
        return settings

    def _tune(self) -> None:
        """The compiler tunes its kernels to their first batch, and speed matters in large ones."""
        executor = self._executor
        length = min(executor.pass_tokens // 4, self.card.context - 1, executor.cache.n_cells // 2)
        self.run([Row([0] * length, sampling=Sampling(1))] * executor.max_rows)
        self.forget()


def load_engine(
    card: ModelCard,
    device: str = "auto",
    dtype: str = "auto",
    random_weights: bool = False,
    memory_gb: float | None = None,
    max_rows: int | None = None,
) -> Engine:
    """Load weights into an engine. On CUDA, `memory_gb` also caps the process's allocations."""
    network = load_network(card, device, dtype, random_weights)
    engine = Engine(card, network, memory_gb, max_rows)
    if memory_gb is not None and engine.device.type == "cuda":
        total = torch.cuda.get_device_properties(engine.device).total_memory
        torch.cuda.set_per_process_memory_fraction(min(1.0, memory_gb * 1e9 / total), engine.device)
    return engine
