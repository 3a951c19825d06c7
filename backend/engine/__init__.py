"""The engine: it runs any mix of prompts, edits and taps in shared batches."""

import contextlib
import gc
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from reasonscope.backend.engine.driver import Driver
from reasonscope.backend.engine.executor import Executor
from reasonscope.backend.engine.jobs import Job as Job
from reasonscope.backend.engine.jobs import check as check
from reasonscope.backend.engine.plain.hooks import HookedModel
from reasonscope.backend.engine.plain.reasons import reason_for_hooks
from reasonscope.backend.engine.plain.scheduler import PlainScheduler
from reasonscope.backend.engine.scheduler import Scheduler
from reasonscope.backend.engine.self_check import check_against_transformers
from reasonscope.backend.engine.survey import Unsupported, unsupported_on_error
from reasonscope.backend.engine.taps import Keep
from reasonscope.backend.kernels.graphs import padded_sizes
from reasonscope.backend.model import ModelCard, load_network
from reasonscope.backend.model.adapters import unwrap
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
    """Runs rows on a loaded transformers or peft model, which stays as it is and stays usable.

    A model that the fast engine cannot run exactly runs through plain forward hooks, as does any
    with `plain`. `plain_reason` then says why. The weights and the KV cache together stay within
    `memory_gb`, and a batch has at most `max_rows` rows. It is safe to call from many threads.
    After the weights change, make a new engine.
    """

    @torch.inference_mode(False)  # or the engine's thread could not write to its buffers
    def __init__(
        self,
        card: ModelCard,
        network: Any,
        memory_gb: float | None = None,
        max_rows: int | None = None,
        plain: bool = False,
    ) -> None:
        self.network = network = unwrap(network)
        self._hooks: PlainScheduler | None = None
        self.plain_reason = "plain hooks were asked for" if plain else reason_for_hooks(network)
        if self.plain_reason is None:
            try:
                self._start_fast(card, memory_gb, max_rows)
            except Unsupported as error:
                self.plain_reason = str(error)
        if self.plain_reason is not None:  # out here, no traceback holds the fast engine's memory
            self._start_plain(card, memory_gb, max_rows)

    def _start_fast(self, card: ModelCard, memory_gb: float | None, max_rows: int | None) -> None:
        self._executor = Executor(card, self.network, memory_gb, max_rows)
        self._fast = Scheduler(self._executor)
        super().__init__(card, self.network.device, self._fast)
        if self._executor.compiles:
            with unsupported_on_error():
                self._tune()
        check_against_transformers(self)
        self.forget()
        self._scheduler.rows_run = 0

    def _start_plain(self, card: ModelCard, memory_gb: float | None, max_rows: int | None) -> None:
        if hasattr(self, "_executor"):  # it has a KV cache, and cycles that only a collection frees
            del self._executor, self._fast, self._scheduler
            gc.collect()
        model = HookedModel(card, self.network)
        with turn(model.device):
            self._hooks = PlainScheduler(model, memory_gb, max_rows)
        super().__init__(card, model.device, self._hooks)

    @property
    def tokens_run(self) -> int:
        """How many tokens have gone through the model. A prompt that rows share counts once."""
        return (self._hooks or self._executor).tokens_run

    @property
    def rows_run(self) -> int:
        """How many rows have finished."""
        return self._scheduler.rows_run

    @property
    def longest_row(self) -> int:
        """The most tokens of a prompt and its reply, by the model's context and by memory."""
        if self._hooks:
            return self._hooks.longest_row
        cache = self._executor.cache
        # A row's shared and own tokens each round up to a page.
        return min(self.card.context, cache.n_cells - 2 * cache.page)

    def warm_up(self, edits: Sequence[Edit] = (), most_rows: int = 64) -> None:
        """Compile, and capture graphs for such edits, so that the first request does not wait."""
        if self._hooks:  # they compile nothing
            return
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

    def announce(self, say: Say) -> None:
        """Tell `say` if the model runs through plain hooks, and why."""
        if self.plain_reason:
            say(f"{self.card.name} runs through plain hooks, which is slower: {self.plain_reason}.")

    def forget(self) -> None:
        """Empty the KV cache, so that timings do not gain from earlier work."""
        with self._lock:
            self._scheduler.restart()

    @contextlib.contextmanager
    def lending(self, n_bytes: int, longest: int) -> Iterator[float]:
        """Meanwhile the KV cache is `n_bytes` smaller, so that the caller can use that memory.

        It keeps at least a quarter of its size, and room for a row of `longest` tokens. It yields
        the bytes that the caller then shares with the engine's own passes.
        """
        if self._hooks:
            with self._hooks.lending(n_bytes) as spare:
                yield spare
            return
        if n_bytes < self._executor.working_bytes / 4:  # it fits, so keep the cached prompts
            yield self._executor.working_bytes
            return
        with self._lock:
            before = self._executor.cache.n_cells
            # A row's shared and own tokens each round up to a page, and the cache rounds down.
            least = max(before // 4, min(before, longest + 3 * self._executor.page))
            self._fast.resize(max(before - n_bytes // self._executor.cell_bytes, least))
            lent = before - self._executor.cache.n_cells
        try:
            yield self._executor.working_bytes + lent * self._executor.cell_bytes
        finally:
            with self._lock:
                self._fast.resize(self._executor.cache.n_cells + lent)

    def logits(self, final: Tensor) -> Tensor:
        """[..., d_model] at FINAL to float32 logits [..., vocab], on the model's device."""
        return (self._hooks.model if self._hooks else self._executor.stack).logits(final)

    def lens(self, resid: Tensor) -> Tensor:
        """The logits that a residual stream would give if the later layers were skipped."""
        model = self._hooks.model if self._hooks else self._executor.stack
        return self.logits(model.norm(resid.to(self.device, self.network.dtype)))

    def _tune(self) -> None:
        """Run a large batch, since the compiler tunes its kernels to the first that it sees."""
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
    engine = Engine(card, network, memory_gb, max_rows)
    engine.announce(say)
    return engine
