"""Batches for transformers' own forward pass.

Rows that start together share a cache and decode together, as in `generate`. Rows that arrive
later join that batch where the model's cache allows it. Otherwise they form another, and the
batches take turns. Rows that only read a given text need no cache, and take one pass.
"""

import contextlib
import itertools
import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from reasonscope.backend.engine import edits
from reasonscope.backend.engine.backoff import Backoff, Limits
from reasonscope.backend.engine.edits import Stretch, Table
from reasonscope.backend.engine.jobs import Job
from reasonscope.backend.engine.plain import caches
from reasonscope.backend.engine.plain.hooks import HookedModel
from reasonscope.backend.engine.plain.probe import probe
from reasonscope.backend.engine.sampling import Sampler
from reasonscope.backend.engine.scheduling import BaseScheduler, tapped
from reasonscope.backend.engine.taps import locate
from reasonscope.backend.kernels.transfer import upload
from reasonscope.backend.model import spare_bytes
from reasonscope.backend.rows import FINAL, Site
from reasonscope.errors import UserError

log = logging.getLogger(__name__)

_PREFILL_PASSES = 8  # prompts that will decode together may fill this many passes' worth of tokens
_ACTIVATIONS = 64  # a generous count of the numbers that a token needs in a pass, over d_model


@dataclass
class _Batch:
    """Rows that decode together. One that has ended stays until the cache can drop it."""

    jobs: list[Job]
    n_tokens: int  # that each row's cache may grow to
    cache: Any = None
    mask: Tensor | None = None  # [row, pos], 0 for padding

    @property
    def alive(self) -> list[Job]:
        return [job for job in self.jobs if not job.ended]


class PlainScheduler(BaseScheduler):
    """Runs jobs on a `HookedModel`, with only the shortcuts that are exact for that model."""

    def __init__(self, model: HookedModel, memory_gb: float | None, max_rows: int | None) -> None:
        super().__init__()
        self.model, card = model, model.card
        spare, itemsize = spare_bytes(model.network, memory_gb), model.network.dtype.itemsize
        self.abilities = probe(model)
        self._sampler = Sampler(model, False)  # type: ignore[arg-type]
        self._working_bytes = min(spare / 2, 6e9)
        self._cache_bytes = spare - self._working_bytes
        self._cell_bytes = max(1, card.cache_width * itemsize)
        self._token_bytes = _ACTIVATIONS * card.d_model * itemsize
        # A step reads the weights once, and goes over the cache three times to extend and read it.
        self._pass_cells = model.network.num_parameters() * itemsize / self._cell_bytes / 3
        on_cuda = model.device.type == "cuda"
        self._limits = Limits(max_rows or (1024 if on_cuda else 256), 8192 if on_cuda else 1024)
        self._switch = _rope_switch(card.config)
        self._backoff = Backoff()
        self._batches: list[_Batch] = []
        self._loans: list[int] = []  # bytes of the cache's memory that callers are using
        self.tokens_run = 0
        self.longest_row = min(card.context, int(self._cache_bytes) // self._cell_bytes)

    def restart(self) -> None:
        super().restart()
        self._batches = []

    def enqueue(self, jobs: Sequence[Job]) -> None:
        if (needed := max(map(_longest, jobs), default=0)) > self.longest_row:
            raise UserError(
                f"A sequence needs room for {needed} tokens, but memory holds only "
                f"{self.longest_row}: shorten it, raise memory_gb or free some memory."
            )
        changes = (edit for job in jobs for edit in job.row.edits)
        if self.abilities.n_streams > 1 and any(
            edit.op == "set" and edit.site[0] == "resid" for edit in changes
        ):
            raise UserError(
                f"{self.model.card.name} has {self.abilities.n_streams} residual streams, and a "
                "tap reads their mean, so its activations cannot be patched: leave that out."
            )
        self._waiting.extend(jobs)

    @contextlib.contextmanager
    def lending(self, n_bytes: int) -> Iterator[float]:
        """Meanwhile, new batches leave this much of the cache unused. Yields the bytes to spare."""
        self._loans.append(n_bytes)
        try:
            yield self._working_bytes + min(n_bytes, self._cache_bytes * 3 / 4)
        finally:
            self._loans.remove(n_bytes)

    def shrink(self) -> None:
        if (n_rows := len(self._held)) <= 1:
            message = (
                f"{self.model.device} ran out of memory even with one sequence at a time: "
                "free some, or use a smaller model."
            )
            return self._blame(UserError(message))
        self._backoff.cut(self._limits)
        self._limits = self._limits._replace(rows=n_rows // 2)
        log.warning("Out of memory: the batch shrinks to %d rows.", self._limits.rows)
        self.restart()

    def _advance(self) -> None:
        if self._backoff.due():
            self._limits = self._backoff.undo()
            log.warning("The batch grows back to %d rows.", self._limits.rows)
        self._forget_ended()
        if not (jobs := self._admit()):
            for batch in self._batches:
                self._decode(batch)
        elif jobs[0].sampling.max_tokens:
            self._prefill(jobs)
        else:
            self._read(jobs)
        self._forget_ended()

    def _forget_ended(self) -> None:
        self._batches = [batch for batch in self._batches if batch.alive]

    def _memory(self) -> tuple[int, float]:
        """The bytes that the batches' caches may grow to, and the bytes that they are allowed."""
        used = sum(self._cache_size(len(batch.jobs), batch.n_tokens) for batch in self._batches)
        return used, max(self._cache_bytes - sum(self._loans), self._cache_bytes / 4)

    def _admit(self) -> list[Job]:
        """Take the first waiting job, with those that can share its passes and fit in memory."""
        free_rows = self._limits.rows - len(self._held)
        if not self._waiting or free_rows <= 0 or self._kept_apart(self._waiting[0].ticket):
            return []
        used, room = self._memory()
        # Each batch costs a pass at every step, so a long queue waits for room for a large one.
        if len(self._waiting) > free_rows and (free_rows < len(self._held) or 2 * used > room):
            return []
        # Copied by index, because other threads append without the lock.
        near = [self._waiting[n] for n in range(min(len(self._waiting), 4 * self._limits.rows))]
        first = near[0]
        alike = [job for job in near if self._go_together(first, job)]
        alike.sort(key=lambda job: abs(_length(job) - _length(first)))  # for the least padding
        jobs = self._fitting(alike[:free_rows], room - used)
        jobs = jobs if jobs or self._held else [first]
        self._held |= dict.fromkeys(jobs)
        for _ in near:
            self._waiting.popleft()
        self._waiting.extendleft(job for job in reversed(near) if job not in self._held)
        return jobs

    def _go_together(self, first: Job, job: Job) -> bool:
        samples = bool(first.sampling.max_tokens)
        alone = first.ticket in self._suspects or job.ticket in self._suspects
        padded_at_start = samples and self.abilities.caches
        return (
            samples == bool(job.sampling.max_tokens)
            and (self.abilities.batches or not samples or job is first)
            and (job.ticket is first.ticket or not alone)
            and (_length(first) > self._switch) == (_length(job) > self._switch)
            and (self.abilities.pads or not padded_at_start or _length(first) == _length(job))
        )

    def _fitting(self, jobs: Sequence[Job], free_bytes: float) -> list[Job]:
        """The first few jobs, whose padded pass and cache fit in memory and in the context."""
        card, samples = self.model.card, bool(jobs[0].sampling.max_tokens)
        most_tokens = self._limits.pass_tokens * (_PREFILL_PASSES if samples else 1)
        eager = self.model.network.config._attn_implementation == "eager"
        prompts: set[object] = set()
        width = new = 0
        for count, job in enumerate(jobs):
            prompts.add(self._prompt_key(job))
            width, new = max(width, _length(job)), max(new, _longest(job) - _length(job))
            # Eager attention holds some copies of a float32 score for each head and earlier token.
            token_bytes = self._token_bytes + eager * 12 * card.n_heads * width
            n_tokens = len(prompts) * width
            large = n_tokens > min(most_tokens, self._working_bytes / token_bytes)
            if (count and (large or width + new > card.context)) or (
                samples and self._cache_size(count + 1, width + new) > free_bytes
            ):
                return list(jobs[:count])
        return list(jobs)

    def _cache_size(self, n_rows: int, n_tokens: int) -> int:
        return n_rows * (self.abilities.row_bytes + n_tokens * self._cell_bytes)

    def _prompt_key(self, job: Job) -> object:
        """Equal for rows whose given tokens are the same and untouched, and so are run once."""
        shares = self.abilities.selects and job.sampling.max_tokens
        return job.shared if shares and not job.own and not job.tokens else job

    def _read(self, jobs: Sequence[Job]) -> None:
        """Run rows that sample nothing, for their taps."""
        if read := [job for job in jobs if job.ticket.taps and job.own]:
            self._run(read, [_tokens(job) for job in read], None)
        for job in jobs:
            if not job.ended:
                self._finish(job, "forced")

    def _prefill(self, jobs: list[Job]) -> None:
        new = max(_longest(job) - _length(job) for job in jobs)
        batch = _Batch(jobs, max(map(_length, jobs)) + new)
        self._batches.append(batch)
        distinct = {self._prompt_key(job): job for job in jobs}
        leaders = list(distinct.values())
        final = self._run(leaders, [_tokens(job) for job in leaders], batch)
        if len(leaders) < len(jobs):
            places = {key: n for n, key in enumerate(distinct)}
            final = final[self._select(batch, [places[self._prompt_key(job)] for job in jobs])]
        self._draw(jobs, final)
        if self.abilities.joins and batch.alive:
            for earlier in self._batches[:-1]:
                if self._join(earlier, batch):
                    self._batches.pop()
                    break

    def _join(self, batch: _Batch, late: _Batch) -> bool:
        """Move a new batch's rows into another, if the padding costs less than a pass of their own.

        Returns whether they moved.
        """
        if not (batch.alive and self._go_together(batch.alive[0], late.alive[0])):
            return False
        both, alive, n_rows = (batch, late), batch.alive + late.alive, len(batch.jobs + late.jobs)
        width = max(map(_length, alive)) - 1  # a row's latest token has yet to be run
        n_tokens = width + 1 + max(_longest(job) - _length(job) for job in alive)
        padding = sum(len(b.alive) * (width + 1 - max(map(_length, b.alive))) for b in both)
        used, room = self._memory()
        used -= sum(self._cache_size(len(each.jobs), each.n_tokens) for each in both)
        if (
            padding > self._pass_cells
            or n_tokens > self.model.card.context
            or used + self._cache_size(n_rows, n_tokens) > room
        ):
            return False
        caches.join(batch.cache, late.cache, width)
        batch.mask = caches.stacked(batch.mask, late.mask, width)
        batch.jobs, batch.n_tokens = batch.jobs + late.jobs, n_tokens
        return True

    def _decode(self, batch: _Batch) -> None:
        for job in batch.jobs:
            if not job.ended and _length(job) == self._switch + 1:
                self._requeue(job)  # its whole cache is out of date
                self._release(job)
        if not (alive := [n for n, job in enumerate(batch.jobs) if not job.ended]):
            return
        caches = self.abilities.caches
        if len(alive) < len(batch.jobs) and (self.abilities.selects or not caches):
            batch.jobs = [batch.jobs[n] for n in alive]
            if caches:
                self._select(batch, alive)
        tokens = [job.tokens[-1:] or [0] if caches else _tokens(job) for job in batch.jobs]
        self._draw(batch.jobs, self._run(batch.jobs, tokens, batch, only_last=True))

    def _select(self, batch: _Batch, rows: list[int]) -> Tensor:
        """Keep these rows of the batch's cache, in this order."""
        assert batch.mask is not None
        order = upload(np.array(rows), self.model.device)
        batch.cache.reorder_cache(order)
        batch.mask = batch.mask[order]
        return order

    def _draw(self, jobs: Sequence[Job], final: Tensor) -> None:
        positions = [len(job.row.reply) + len(job.tokens) for job in jobs]
        self._accept(jobs, self._sampler.draw(final, [job.sampling for job in jobs], positions))

    def _run(
        self,
        jobs: Sequence[Job],
        given: Sequence[Sequence[int]],
        batch: _Batch | None,
        only_last: bool = False,
    ) -> Tensor:
        """One pass over each job's latest tokens, with its edits and taps.

        Returns the last state of each row at FINAL, [row, d_model], if the rows sample in `batch`.
        With `only_last`, the taps have already seen all but each row's last token.
        """
        model, cached = self.model, batch is not None and self.abilities.caches
        lengths = np.array([len(each) for each in given])
        width = int(lengths.max())
        columns = np.arange(width)
        real = columns >= width - lengths[:, None] if cached else columns < lengths[:, None]
        padded = np.zeros(real.shape, np.int64)
        padded[real] = list(itertools.chain.from_iterable(given))
        self.tokens_run += int(lengths.sum())

        # Edits and taps count the real tokens end to end, and `places` finds those in the padding.
        places, ends = np.flatnonzero(real), lengths.cumsum() - 1
        spans = [
            (job, len(job.row.reply) + len(job.tokens) - len(each), len(each))
            for job, each in zip(jobs, given, strict=True)
        ]
        located = locate([(job, at + n - 1, 1) for job, at, n in spans] if only_last else spans)
        for found in located.values() if only_last else ():
            found[0] = ends[found[0]]
        wanted = np.unique(np.concatenate([ends, *(found[0] for found in located.values())]))
        for found in located.values():
            found[0] = wanted.searchsorted(found[0])
        stretches = [Stretch(job.row.edits, at, n) for job, at, n in spans]
        read = tapped(jobs) | ({FINAL} if batch else set())
        visit = _Visitor(model, stretches, places, real.size, read, places[wanted])

        tokens = upload(padded, model.device)
        if batch and cached:
            mask = upload(real.astype(np.int64), model.device)
            batch.mask = mask if batch.mask is None else torch.cat([batch.mask, mask], 1)
            batch.cache = model.extend(tokens, batch.mask, batch.cache, visit.sites, visit)
        else:
            model.read(tokens, visit.sites, visit)
        self._feed(located, visit.seen)
        if batch is None:
            return torch.empty(0)
        return visit.seen[FINAL][upload(wanted.searchsorted(ends), model.device)]


class _Visitor:
    """Applies a pass's edits to each residual stream, and keeps their mean where it is read."""

    def __init__(
        self,
        model: HookedModel,
        stretches: Sequence[Stretch],
        places: np.ndarray,  # of the stretches' tokens, among the `n_padded` of the pass
        n_padded: int,
        read: Iterable[Site],
        kept: np.ndarray,  # the places to keep
    ) -> None:
        tables = edits.tabulate(model.card, stretches, len(places), model.device)
        index = upload(places, model.device)
        for kind, (values, entries) in tables.items():
            tables[kind] = Table(values, entries.new_zeros(n_padded).index_copy_(0, index, entries))
        self._changes, self._read = edits.by_site(tables), set(read)
        self._kept = upload(kept, model.device)
        self.sites = self._read.union(self._changes)
        self.seen: dict[Site, Tensor] = {}

    def __call__(self, site: Site, x: Tensor) -> Tensor:
        for op, table in self._changes.get(site, ()):
            x = torch.stack([edits.apply(stream, op, table) for stream in x.unbind(1)], 1)
        if site in self._read:
            self.seen[site] = x.index_select(0, self._kept).mean(1)
        return x


def _tokens(job: Job) -> list[int]:
    return [*job.shared, *job.own, *job.tokens]


def _length(job: Job) -> int:
    return len(job.shared) + len(job.own) + len(job.tokens)


def _longest(job: Job) -> int:
    """The most tokens that the job will have run. The last one that it samples is never run."""
    return len(job.shared) + job.room


def _rope_switch(config: Any) -> float:
    """LongRoPE rotates all of a batch differently once any row is longer than this."""
    rope = getattr(config, "rope_parameters", None) or {}
    for each in (rope, *rope.values()):
        if isinstance(each, dict) and each.get("rope_type") == "longrope":
            return each["original_max_position_embeddings"]
    return float("inf")
