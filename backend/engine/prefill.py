"""Running the given tokens of rows that start together, so that what they share runs once.

Rows share in three ways. Tokens before any edit are a prefix, in common pages. Arms with the same
tokens branch above the layers that none of them edits. Rows with the same edits and the same stem,
such as the options after one reply, take a copy of its keys and values.
"""

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from reasonscope.backend.engine.cache import Prefix
from reasonscope.backend.engine.edits import Stretch
from reasonscope.backend.engine.executor import Executor
from reasonscope.backend.engine.jobs import Job
from reasonscope.backend.engine.scheduling import tapped
from reasonscope.backend.engine.taps import locate
from reasonscope.backend.kernels.batch import Piece, spread
from reasonscope.backend.kernels.transfer import upload
from reasonscope.backend.rows import FINAL, Site

T = TypeVar("T")


@dataclass
class Reading:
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


class Prefill:
    """The passes of one admission. `copies` gives some jobs an earlier one with the same stem.

    Afterwards `readings` has what the taps are to see, and `last` gives what a row samples from.
    """

    def __init__(self, executor: Executor, copies: dict[Job, Job]) -> None:
        self._executor, self._copies, self._originals = executor, copies, set(copies.values())
        self._lasts: dict[Job, Tensor] = {}
        self.readings: list[Reading] = []

    def run(self, prefixes: Collection[Prefix], jobs: Sequence[Job]) -> None:
        """Compute what these prefixes still lack, and then the jobs' own tokens."""
        for depth in {prefix.depth for prefix in prefixes}:
            self._prefixes([prefix for prefix in prefixes if prefix.depth == depth], depth)
        self._own([job for job in jobs if job not in self._copies])
        if self._copies:
            stems = [(first.pages, job.pages, job.stem) for job, first in self._copies.items()]
            self._executor.cache.copy(stems, self._executor.card.n_layers)
            self._own([job for job in jobs if job in self._copies])

    def last(self, job: Job) -> Tensor:
        """[d_model]: the final hidden state at the last given token of a row that samples."""
        found = self._lasts.get(job, job.prefix.last)
        assert found is not None
        return found

    def _start(self, job: Job) -> int:
        """The first of a job's own tokens that it has to run."""
        return job.stem if job in self._copies else 0

    def _prefixes(self, prefixes: Sequence[Prefix], depth: int) -> None:
        top: Site = ("resid", depth - 1) if depth else FINAL
        todo = [(prefix, prefix.computed, len(prefix.tokens)) for prefix in prefixes]
        for cuts in _passes(todo, self._executor.pass_tokens):
            tokens = [token for p, start, n in cuts for token in p.tokens[start : start + n]]
            pieces = [Piece(None, prefix.pages, start, n) for prefix, start, n in cuts]
            final = self._executor.forward(tokens, pieces, (), {top}, _ends(pieces))[top]
            for (prefix, start, n), last in zip(cuts, self._at_ends(final, pieces), strict=True):
                prefix.computed, prefix.last = start + n, last

    def _own(self, jobs: Sequence[Job]) -> None:
        branched = self._branch(jobs)
        others = (job for job in jobs if job not in branched)
        for (first_layer, _), group in itertools.groupby(
            others, lambda job: (job.first_layer, job.prefix.depth)
        ):
            self._force(list(group), first_layer)

    def _branch(self, jobs: Sequence[Job]) -> set[Job]:
        """Run rows that have the same tokens, with the layers under their edits computed once.

        Returns those rows. There are none unless the saving pays for the further passes.
        """
        executor, texts = self._executor, defaultdict(list)
        for job in jobs:
            if job.unedited_layers and not (job.prefix.depth or job.tokens):
                texts[job.prefix, job.own, self._start(job)].append(job)
        # The first row's pages serve all, so a stem in them must be unedited as far as any needs.
        groups = [
            sorted(group, key=lambda job: -job.unedited_layers)
            for group in texts.values()
            if len(group) > 1
        ]
        todo = [(first, self._start(first), len(first.own)) for first, *_ in groups]
        by_layer, starts, n_tokens, saved = defaultdict(list), dict[Job, int](), 0, 0
        for group, (_, start, stop) in zip(groups, todo, strict=True):
            for job in group:
                by_layer[job.unedited_layers].append(job)
                starts[job] = n_tokens - start
                saved += (stop - start) * job.unedited_layers
            n_tokens += stop - start
        saved -= n_tokens * max(by_layer, default=0)
        if saved <= len(by_layer) * executor.card.n_layers * executor.pass_cost:
            return set()

        sites: list[Site] = [("resid", layer - 1) for layer in by_layer]
        passes = []
        for cuts in _passes(todo, executor.pass_tokens):
            tokens = [token for job, start, n in cuts for token in job.own[start : start + n]]
            pieces = [Piece(job.prefix, job.pages, start, n) for job, start, n in cuts]
            unedited = [Stretch((), 0, len(tokens))]
            seen = executor.forward(tokens, pieces, unedited, sites, np.arange(len(tokens)))
            passes.append([seen[site][: len(tokens)] for site in sites])
        # A row that will decode or be copied needs those layers' keys and values in its own pages.
        if copies := [
            (first.pages, job.pages, len(job.own))
            for first, *others in groups
            for job in others
            if job.sampling.max_tokens > 1 or job in self._originals
        ]:
            executor.cache.copy(copies, max(by_layer))
        for (layer, group), *parts in zip(by_layer.items(), *passes, strict=True):
            self._force(group, layer, _Residuals(torch.cat(parts), starts))
        return set(starts)

    def _force(
        self, jobs: Sequence[Job], first_layer: int, below: _Residuals | None = None
    ) -> None:
        """Run the given tokens that rows do not share, such as edited or tapped ones."""
        own = {job: (*job.own, *job.tokens) for job in jobs}  # it has tokens after a restart
        todo = [(j, self._start(j), len(own[j])) for j in jobs if j.ticket.taps or j.slot]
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
            self.readings.append(Reading(spans, seen))
            if samples:
                self._lasts |= zip(members, self._at_ends(seen[FINAL], pieces), strict=True)

    def _at_ends(self, final: Tensor, pieces: Sequence[Piece]) -> Sequence[Tensor]:
        return final[upload(_ends(pieces), self._executor.device)].unbind()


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
