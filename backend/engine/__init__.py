"""The engine: any mix of prompts, edits and taps, in shared batches."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from reasonscope.backend.engine.driver import Driver
from reasonscope.backend.engine.executor import Executor
from reasonscope.backend.engine.jobs import Job as Job
from reasonscope.backend.engine.jobs import check as check
from reasonscope.backend.engine.sampling import cap_logits
from reasonscope.backend.engine.scheduler import Scheduler
from reasonscope.backend.engine.self_check import check_against_transformers
from reasonscope.backend.engine.taps import Keep
from reasonscope.backend.kernels.graphs import padded_sizes
from reasonscope.backend.model import ModelCard, load_network
from reasonscope.backend.model.devices import turn as turn
from reasonscope.backend.model.loading import Say, silent
from reasonscope.backend.rows import (
    FINAL,
    Edit,
    Row,
    Sampling,
)
from reasonscope.backend.rows import Event as Event
from reasonscope.backend.rows import Failed as Failed
from reasonscope.backend.rows import Finished as Finished
from reasonscope.backend.rows import Tap as Tap
from reasonscope.backend.rows import Ticket as Ticket


class Engine(Driver):
    """Safe to call from many threads. `network` shares its weights and stays usable."""

    def __init__(
        self,
        card: ModelCard,
        network: Any,
        memory_gb: float | None = None,
        max_rows: int | None = None,
    ) -> None:
        self.network, self._executor = network, Executor(card, network, memory_gb, max_rows)
        super().__init__(card, network.device, Scheduler(self._executor))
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
    say: Say = silent,
) -> Engine:
    """Load a card's weights into an engine. `say` is told where and how the model will run."""
    network = load_network(card, device, dtype, random_weights, say)
    return Engine(card, network, memory_gb, max_rows)
