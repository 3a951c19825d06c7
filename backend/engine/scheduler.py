"""The scheduler: rows wait, enter the batch as memory allows, and leave when they finish."""

import logging
import sys
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from reasonscope.backend.engine.backoff import Backoff, Limits
from reasonscope.backend.engine.cache import Prefix
from reasonscope.backend.engine.edits import Stretch
from reasonscope.backend.engine.executor import Executor
from reasonscope.backend.engine.jobs import Job
from reasonscope.backend.engine.prefill import Prefill, Reading
from reasonscope.backend.engine.sampling import Drawn
from reasonscope.backend.engine.scheduling import BaseScheduler, tapped
from reasonscope.backend.engine.taps import locate
from reasonscope.backend.kernels.batch import Piece
from reasonscope.backend.kernels.transfer import upload
from reasonscope.backend.rows import FINAL
from reasonscope.errors import UserError

log = logging.getLogger(__name__)

_GROWTH = 32  # tokens of room that a row gains at a time
_MOST_PASSES = 4  # in one admission, when its rows are edited at different layers


@dataclass
class _Draw:
    """Tokens on their way from the device."""

    jobs: list[Job]
    drawn: Drawn


class Scheduler(BaseScheduler):
    """One thread at a time may drive it. Any thread may `enqueue`, or append to `cancelled`."""

    def __init__(self, executor: Executor) -> None:
        super().__init__()
        self._executor, self._max_rows = executor, executor.max_rows
        self._backoff = Backoff()
        self.restart()

    def restart(self) -> None:
        """Send unfinished rows back to the queue. They keep the tokens that they have."""
        super().restart()
        self._running: list[Job] = []
        self._in_flight: list[Reading | _Draw | Job] = []
        self._marker: torch.cuda.Event | None = None
        self._free_slots = list(range(self._max_rows, 0, -1))
        self._admit_below = sys.maxsize
        self._drawn = self._ended = 0  # recent tokens and replies, for a reply's usual length
        self._executor.cache.reset()

    def enqueue(self, jobs: Sequence[Job]) -> None:
        """Add rows to the queue. If one could never fit in memory, none is added."""
        most = self._executor.cache.n_cells + self._backoff.cells
        if (needed := self._cells_needed(jobs)) > most:
            raise UserError(
                f"A sequence needs room for {needed} tokens, but memory holds only "
                f"{most}: shorten it, raise memory_gb or free some memory."
            )
        self._waiting.extend(jobs)

    def _advance(self) -> None:
        self._running = [job for job in self._running if not job.ended]
        if self._backoff.due() and self._executor.has_room(self._backoff.share):
            self._grow()
        if not self._held:
            self._in_flight = []  # all of it belongs to rows that have stopped or left
        # A GPU is given its next step before the host reads the last, so it is never idle.
        due, self._in_flight, marker = self._in_flight, [], self._marker
        if not (admitted := self._admit()):
            self._make_room()
            if self._running:
                self._decode()
        if self._executor.on_cuda:
            self._marker = torch.cuda.current_stream().record_event()
        # A lone request's first token is read at once, as the next step may capture a CUDA graph.
        if not self._executor.looks_ahead or (admitted and not due and not self._waiting):
            due, self._in_flight, marker = self._in_flight, [], self._marker
        if marker is not None:
            marker.synchronize()
        self._collect(due)

    def _admit(self) -> bool:
        """Start the waiting rows that there is room for, and draw their first tokens."""
        if len(self._held) > self._admit_below:
            return False
        self._admit_below = sys.maxsize
        jobs, prefixes, copies = self._take()
        jobs.sort(key=lambda job: (job.first_layer, job.prefix.depth, job.prefix.serial))
        prefill = Prefill(self._executor, copies)
        prefill.run(prefixes, jobs)
        self._in_flight += prefill.readings
        if starting := [job for job in jobs if job.sampling.max_tokens]:
            slots = upload(np.array([job.slot for job in starting]), self._executor.device)
            stretches = [Stretch(job.row.edits, len(job.row.reply), 1) for job in starting]
            self._executor.assign_edits(slots, stretches, alone=not self._running)
            self._running = sorted(self._running + starting, key=lambda job: job.prefix.serial)
            self._draw(starting, slots, torch.stack([prefill.last(job) for job in starting]))
        self._in_flight += [job for job in jobs if not job.sampling.max_tokens]
        return bool(jobs)

    def _take(self) -> tuple[list[Job], dict[Prefix, None], dict[Job, Job]]:
        """Take as many waiting rows as one pass holds, for each layer at which rows may branch.

        Returns them, their unfinished prefixes, and for some an earlier row with the same stem.
        """
        executor, work = self._executor, 0
        jobs, prefixes, copies = list[Job](), dict[Prefix, None](), dict[Job, Job]()
        by_layer, texts, stems = Counter[int](), set[object](), dict[object, Job]()
        while self._waiting and work < _MOST_PASSES * executor.pass_tokens:
            job = self._waiting[0]
            text = job.unedited_layers and (job.shared, job.own)
            stem = job.stem and (job.shared, job.own[: job.stem], job.position, job.row.edits)
            full = max(by_layer[0], by_layer[job.unedited_layers]) >= executor.pass_tokens
            if full and not ((text and text in texts) or stem in stems):
                break  # a row that can share the work of one already taken still joins it
            if 2 * work >= executor.pass_tokens and job.first_layer != jobs[-1].first_layer:
                break  # each starting layer takes a pass, so its rows should come in together
            if (self._suspects and self._kept_apart(job.ticket)) or not self._hold(job):
                break
            jobs.append(job)
            texts.add(text)
            n_tokens = len(job.own) + len(job.tokens)
            if stem and stems.setdefault(stem, job) is not job:
                copies[job] = stems[stem]
                n_tokens -= job.stem
            if job.prefix.computed < len(job.shared) and job.prefix not in prefixes:
                prefixes[job.prefix] = None
                n_tokens += len(job.shared) - job.prefix.computed
            work += n_tokens
            by_layer[job.unedited_layers] += n_tokens
        return jobs, prefixes, copies

    def _hold(self, job: Job) -> bool:
        """Give the first waiting job its pages and its slot. Returns whether there was room."""
        has_slot = self._free_slots or not job.sampling.max_tokens
        reserved = self._reserve(job) if has_slot else None
        if reserved is None:
            self._pause_admission()
            if not self._held:
                self._executor.cache.reset()  # idle prefixes alone are in the way
                if self._cells_needed([job]) > self._executor.cache.n_cells:
                    self._trade(0)  # or the cache has shrunk, and must grow for this row
            return False
        job.prefix, job.pages = reserved
        job.slot = self._free_slots.pop() if job.sampling.max_tokens else 0
        job.launched = len(job.tokens)
        self._held[self._waiting.popleft()] = None
        return True

    def _reserve(self, job: Job) -> tuple[Prefix, np.ndarray] | None:
        """Reserve pages for a reply of the usual length, as most end well short of their limit."""
        usual = self._drawn // self._ended if self._ended else job.room
        room = min(job.room, len(job.own) + len(job.tokens) + usual)
        spare = _GROWTH * len(self._held) if room < job.room else 0
        return self._executor.cache.reserve(job.shared, room, spare, job.depth)

    def _pause_admission(self) -> None:
        """Admit no row until there is room for many, since each admission costs a pass."""
        self._admit_below = len(self._held) * 15 // 16

    def _make_room(self) -> None:
        """Grow the rows that have filled their pages. If memory is full, the newest wait again."""
        cache = self._executor.cache
        for job in self._running:
            needed = len(job.own) + job.launched
            while needed > len(job.pages) * cache.page and not job.ended:
                grown = cache.extend(job.pages, min(job.room, needed + _GROWTH - 1))
                if grown is not None:
                    job.pages = grown
                    continue
                newest = next(reversed(self._held))
                self._requeue(newest)
                self._release(newest)
                self._pause_admission()
        self._running = [job for job in self._running if not job.ended]

    def _decode(self) -> None:
        jobs = self._running
        pieces = [Piece(j.prefix, j.pages, len(j.own) + j.launched - 1, 1) for j in jobs]
        slots = np.array([job.slot for job in jobs])
        read = tapped(jobs)
        seen = self._executor.decode(slots, pieces, read | {FINAL})
        if read:
            spans = [(job, len(job.row.reply) + job.launched - 1, 1) for job in jobs]
            self._in_flight.append(Reading(spans, seen))
        self._draw(jobs, upload(slots, self._executor.device), seen[FINAL])

    def _draw(self, jobs: list[Job], slots: Tensor, final: Tensor) -> None:
        positions = [len(job.row.reply) + job.launched for job in jobs]
        drawn = self._executor.sampler.draw(final, [job.sampling for job in jobs], positions)
        self._executor.last_tokens[slots] = drawn.tokens
        on_host = Drawn(*(x.to("cpu", non_blocking=self._executor.on_cuda) for x in drawn))
        self._in_flight.append(_Draw(jobs, on_host))
        for job in jobs:
            job.launched += 1
        self._running = [job for job in self._running if job.launched < job.sampling.max_tokens]

    def _collect(self, arrived: Iterable[Reading | _Draw | Job]) -> None:
        """Handle what the device has finished. A row's extra step after its end is ignored."""
        for item in arrived:
            if isinstance(item, Reading):
                self._feed(locate(item.spans), item.seen)
            elif isinstance(item, _Draw):
                self._accept(item.jobs, item.drawn)
            elif not item.ended:
                self._finish(item, "forced")
        self._running = [job for job in self._running if not job.ended]

    def _accept(self, jobs: Sequence[Job], drawn: Drawn) -> None:
        self._drawn += len(jobs)
        if self._ended > 2 * self._max_rows:  # old replies fade, as later ones may be longer
            self._drawn, self._ended = self._drawn // 2, self._ended // 2
        before = self.rows_run
        super()._accept(jobs, drawn)
        self._ended += self.rows_run - before

    def _release(self, job: Job) -> None:
        super()._release(job)
        self._executor.cache.release(job.prefix, job.pages)
        if job.slot:
            self._free_slots.append(job.slot)

    def shrink(self) -> None:
        """For lack of memory: halve the batch and the passes, and give back some of the cache."""
        if self._max_rows == 1 and self._executor.pass_tokens == 16:
            message = (
                f"{self._executor.device} ran out of memory even with one sequence at a time: "
                "free some, or use a smaller model."
            )
            return self._blame(UserError(message))
        self._backoff.cut(Limits(self._max_rows, self._executor.pass_tokens))
        self._max_rows = max(1, self._max_rows // 2)
        self._executor.pass_tokens = max(16, self._executor.pass_tokens // 2)
        log.warning("Out of memory: the batch shrinks to %d rows.", self._max_rows)
        self._trade(-self._executor.cache.n_cells // 4)

    def _grow(self) -> None:
        """Undo the last `shrink`."""
        n_cells = self._backoff.share
        self._max_rows, self._executor.pass_tokens = self._backoff.undo()
        log.warning("The batch grows back to %d rows.", self._max_rows)
        self._trade(n_cells)

    def _trade(self, n_cells: int) -> None:
        """Grow or shrink the KV cache by `n_cells`, and note how much of it is still given up."""
        before = self._executor.cache.n_cells
        self.resize(before + n_cells)
        self._backoff.cells = max(0, self._backoff.cells + before - self._executor.cache.n_cells)

    def resize(self, n_cells: int) -> None:
        """Start again with a cache of this size, or of the least that a waiting row needs."""
        self.restart()
        self._executor.reallocate(max(n_cells, self._cells_needed(list(self._waiting))))

    def _cells_needed(self, jobs: Sequence[Job]) -> int:
        cache = self._executor.cache
        sizes = {(len(job.shared), job.room) for job in jobs}
        pages = (cache.pages_for(shared) + cache.pages_for(room) for shared, room in sizes)
        return max(pages, default=0) * cache.page
