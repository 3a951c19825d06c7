"""The scheduler: rows wait, enter the batch as memory allows, and leave when they finish."""

import itertools
import logging
import sys
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from reasonscope.backend.engine.backoff import Backoff, Limits
from reasonscope.backend.engine.cache import Prefix
from reasonscope.backend.engine.edits import Stretch
from reasonscope.backend.engine.executor import Executor
from reasonscope.backend.engine.jobs import Job
from reasonscope.backend.engine.sampling import Drawn
from reasonscope.backend.engine.scheduling import BaseScheduler, tapped
from reasonscope.backend.engine.taps import locate
from reasonscope.backend.kernels.batch import Piece, spread
from reasonscope.backend.kernels.transfer import upload
from reasonscope.backend.rows import FINAL, Site
from reasonscope.errors import UserError

T = TypeVar("T")

log = logging.getLogger(__name__)

_GROWTH = 32  # tokens of room that a row gains at a time
_MOST_PASSES = 4  # in one admission, when its rows are edited at different layers


@dataclass
class _Reading:
    """A pass whose activations the taps have yet to see."""

    spans: list[tuple[Job, int, int]]  # a job, its first position here and its token count
    seen: dict[Site, Tensor]


@dataclass
class _Residuals:
    """The residual stream at one layer, for texts that are laid end to end."""

    values: Tensor  # [token, d_model]
    starts: dict[Job, int]  # where each job's own tokens begin

    def of(self, cuts: Sequence[tuple[Job, int, int]]) -> Tensor:
        """The values for a pass, given each of its jobs with a first own token and a length."""
        firsts, lengths = np.array([(self.starts[job] + start, n) for job, start, n in cuts]).T
        cut, step = spread(lengths)
        return self.values[upload(firsts[cut] + step, self.values.device)]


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
        self._in_flight: list[_Reading | _Draw | Job] = []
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
        """Start as many waiting rows as one pass holds, for each layer at which rows may branch."""
        if len(self._held) > self._admit_below:
            return False
        executor, work = self._executor, 0
        jobs: list[Job] = []
        prefixes: dict[Prefix, None] = {}
        self._admit_below = sys.maxsize
        by_layer = Counter[int]()
        while self._waiting and work < _MOST_PASSES * executor.pass_tokens:
            job = self._waiting[0]
            full = max(by_layer[0], by_layer[job.unedited_layers]) >= executor.pass_tokens
            if full and not (job.unedited_layers and job.own == jobs[-1].own):
                break  # unless the row can branch from the one before
            if 2 * work >= executor.pass_tokens and job.first_layer != jobs[-1].first_layer:
                break  # each starting layer takes a pass, so its rows should come in together
            if self._suspects and self._kept_apart(job.ticket):
                break
            has_slot = self._free_slots or not job.sampling.max_tokens
            reserved = self._reserve(job) if has_slot else None
            if reserved is None:
                self._pause_admission()
                if not self._held:
                    executor.cache.reset()  # idle prefixes alone are in the way
                    if self._cells_needed([job]) > executor.cache.n_cells:
                        self._trade(0)  # or the cache has shrunk, and must grow for this row
                break
            job.prefix, job.pages = reserved
            job.slot = self._free_slots.pop() if job.sampling.max_tokens else 0
            job.launched = len(job.tokens)
            self._held[self._waiting.popleft()] = None
            jobs.append(job)
            n_tokens = len(job.own) + len(job.tokens)
            if job.prefix.computed < len(job.shared) and job.prefix not in prefixes:
                prefixes[job.prefix] = None
                n_tokens += len(job.shared) - job.prefix.computed
            work += n_tokens
            by_layer[job.unedited_layers] += n_tokens
        for depth in {prefix.depth for prefix in prefixes}:
            self._prefill([prefix for prefix in prefixes if prefix.depth == depth], depth)
        jobs.sort(key=lambda job: (job.first_layer, job.prefix.depth, job.prefix.serial))
        branching, lasts = self._branch(jobs)
        others = (job for job in jobs if job not in branching)
        for (first_layer, _), group in itertools.groupby(
            others, lambda job: (job.first_layer, job.prefix.depth)
        ):
            lasts |= self._force(list(group), first_layer)
        if starting := [job for job in jobs if job.sampling.max_tokens]:
            slots = upload(np.array([job.slot for job in starting]), self._executor.device)
            stretches = [Stretch(job.row.edits, len(job.row.reply), 1) for job in starting]
            executor.assign_edits(slots, stretches, alone=not self._running)
            self._running = sorted(self._running + starting, key=lambda job: job.prefix.serial)
            finals = [lasts.get(job, job.prefix.last) for job in starting]
            self._draw(starting, slots, torch.stack([x for x in finals if x is not None]))
        self._in_flight += [job for job in jobs if not job.sampling.max_tokens]
        return bool(jobs)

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

    def _prefill(self, prefixes: Sequence[Prefix], depth: int) -> None:
        """Compute the keys and values that these prefixes still lack, in `depth` layers or all."""
        top: Site = ("resid", depth - 1) if depth else FINAL
        todo = [(prefix, prefix.computed, len(prefix.tokens)) for prefix in prefixes]
        for cuts in _passes(todo, self._executor.pass_tokens):
            tokens = [token for p, start, n in cuts for token in p.tokens[start : start + n]]
            pieces = [Piece(None, prefix.pages, start, n) for prefix, start, n in cuts]
            final = self._executor.forward(tokens, pieces, (), {top}, _ends(pieces))[top]
            for (prefix, start, n), last in zip(cuts, self._lasts(final, pieces), strict=True):
                prefix.computed, prefix.last = start + n, last

    def _branch(self, jobs: Sequence[Job]) -> tuple[set[Job], dict[Job, Tensor]]:
        """Run rows that have the same tokens, with the layers under their edits computed once.

        Returns those rows, and what `_force` gives for them. There are none unless the saving pays
        for the further passes.
        """
        executor, texts = self._executor, defaultdict(list)
        for job in jobs:
            if job.unedited_layers and not (job.prefix.depth or job.tokens):
                texts[job.prefix, job.own].append(job)
        groups = [group for group in texts.values() if len(group) > 1]
        by_layer, starts, n_tokens, saved = defaultdict(list), dict[Job, int](), 0, 0
        for group in groups:
            for job in group:
                by_layer[job.unedited_layers].append(job)
                starts[job] = n_tokens
                saved += len(job.own) * job.unedited_layers
            n_tokens += len(group[0].own)
        saved -= n_tokens * max(by_layer, default=0)
        if saved <= len(by_layer) * executor.card.n_layers * executor.pass_cost:
            return set(), {}

        sites: list[Site] = [("resid", layer - 1) for layer in by_layer]
        passes = []
        for cuts in _passes(((g[0], 0, len(g[0].own)) for g in groups), executor.pass_tokens):
            tokens = [token for job, start, n in cuts for token in job.own[start : start + n]]
            pieces = [Piece(job.prefix, job.pages, start, n) for job, start, n in cuts]
            unedited = [Stretch((), 0, len(tokens))]
            seen = executor.forward(tokens, pieces, unedited, sites, np.arange(len(tokens)))
            passes.append([seen[site][: len(tokens)] for site in sites])
        # A row that will decode needs the lower layers' keys and values in its own pages.
        copies = [
            (first.pages, job.pages, len(job.own))
            for first, *others in groups
            for job in others
            if job.sampling.max_tokens > 1
        ]
        if copies:
            executor.cache.copy(copies, max(by_layer))
        lasts: dict[Job, Tensor] = {}
        for (layer, group), *parts in zip(by_layer.items(), *passes, strict=True):
            lasts |= self._force(group, layer, _Residuals(torch.cat(parts), starts))
        return set(starts), lasts

    def _force(
        self, jobs: Sequence[Job], first_layer: int, below: _Residuals | None = None
    ) -> dict[Job, Tensor]:
        """Run the given tokens that rows do not share, such as edited or tapped ones.

        If any row will sample, this returns each row's final hidden state at its last token.
        """
        lasts: dict[Job, Tensor] = {}
        own = {job: (*job.own, *job.tokens) for job in jobs}  # it has tokens after a restart
        todo = [(job, 0, len(own[job])) for job in jobs if job.ticket.taps or job.slot]
        for cuts in _passes(todo, self._executor.pass_tokens):
            members = [job for job, _, _ in cuts]
            samples = any(job.slot for job in members)
            tokens = [token for job, start, n in cuts for token in own[job][start : start + n]]
            pieces = [Piece(job.prefix, job.pages, start, n) for job, start, n in cuts]
            spans = [(job, job.position + start, n) for job, start, n in cuts]
            stretches = [Stretch(job.row.edits, position, n) for job, position, n in spans]
            read = tapped(members) | ({FINAL} if samples else set())
            wanted = [_ends(pieces), *(columns[0] for columns in locate(spans).values())]
            seen = self._executor.forward(
                *(tokens, pieces, stretches, read, np.unique(np.concatenate(wanted))),
                *(first_layer, below.of(cuts) if below else None),
            )
            self._in_flight.append(_Reading(spans, seen))
            if samples:
                lasts |= zip(members, self._lasts(seen[FINAL], pieces), strict=True)
        return lasts

    def _lasts(self, final: Tensor, pieces: Sequence[Piece]) -> Sequence[Tensor]:
        return final[upload(_ends(pieces), self._executor.device)].unbind()

    def _decode(self) -> None:
        jobs = self._running
        pieces = [Piece(j.prefix, j.pages, len(j.own) + j.launched - 1, 1) for j in jobs]
        slots = np.array([job.slot for job in jobs])
        read = tapped(jobs)
        seen = self._executor.decode(slots, pieces, read | {FINAL})
        if read:
            spans = [(job, len(job.row.reply) + job.launched - 1, 1) for job in jobs]
            self._in_flight.append(_Reading(spans, seen))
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

    def _collect(self, arrived: Iterable[_Reading | _Draw | Job]) -> None:
        """Handle what the device has finished. A row's extra step after its end is ignored."""
        for item in arrived:
            if isinstance(item, _Reading):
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


def _ends(pieces: Sequence[Piece]) -> np.ndarray:
    return np.cumsum([piece.length for piece in pieces]) - 1


def _passes(todo: Iterable[tuple[T, int, int]], most: int) -> Iterator[list[tuple[T, int, int]]]:
    """Pack (owner, start, stop) ranges into passes of (owner, start, length), cutting long ones."""
    cuts: list[tuple[T, int, int]] = []
    used = 0
    for owner, start, stop in todo:
        while start < stop:
            length = min(stop - start, most)
            cuts.append((owner, start, length))
            start, used = start + length, used + length
            if used >= most:
                yield cuts
                cuts, used = [], 0
    if cuts:
        yield cuts
