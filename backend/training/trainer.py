"""Scores and gradients for batches of examples, within the memory that the engine can spare."""

import contextlib
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import torch
from torch import Tensor

from reasonscope.backend.engine import Engine
from reasonscope.backend.model.memory import out_of_memory
from reasonscope.backend.training.blocks import STOP, Block, Example, Layout, Size, lay_out
from reasonscope.backend.training.loss import Labels
from reasonscope.backend.training.passes import CachedPasses, PlainPasses, Prefilled
from reasonscope.backend.training.replay import MOST_GRAPHS, Replay, Step
from reasonscope.backend.training.storage import Storage

_WORK_BYTES = 8e9  # more would not make a pass any faster
_SAVED_WIDTHS = 24  # what autograd keeps of a token in one layer, in multiples of d_model
_SCORE_BYTES, _LOGIT_BYTES = 4, 12  # and of one attention score, and of one logit
_RETRIES = 3
_IN_TRANSIT = 2  # the storage's buffers, each for one block's keys and values


@dataclass
class Batch:
    """The examples of one step. `kept` has, by index, the blocks that need no second reading."""

    blocks: list[Block]
    n_replies: int
    kept: dict[int, Prefilled] = field(default_factory=dict)


class Gradient(NamedTuple):
    """Each vector's loss on a batch, and its gradient."""

    weights: Tensor  # [vector, layer, d_model]
    loss: Tensor  # [vector]


def _differentiated(loss: Tensor, weights: Tensor) -> Gradient:
    return Gradient(torch.autograd.grad(loss.sum(), weights)[0], loss.detach())


class Trainer:
    """Differentiates a loss on replies with respect to vectors that are added at `layers`.

    Weights are [vector, layer, d_model] in float32. It borrows memory from the engine's KV cache,
    enough to keep `kept_tokens` of prompts if it can, until it is closed or dropped. `longest` is
    the most tokens of a row that the engine runs meanwhile.
    """

    def __init__(
        self, engine: Engine, layers: Sequence[int], kept_tokens: int, longest: int
    ) -> None:
        self.device, self._card, self._layers = engine.device, engine.card, layers
        self._passes = (PlainPasses if engine.plain_reason else CachedPasses)(engine, layers)
        self._itemsize = engine.network.dtype.itemsize
        self._stops = torch.tensor(sorted(engine.card.stop_tokens) or [0], device=self.device)
        self._replay = Replay(self.device) if self._passes.graphed else None
        self._exits = exits = contextlib.ExitStack()
        self._give_back = weakref.finalize(self, exits.close)
        wanted = kept_tokens * self._passes.kept_width * self._itemsize + _WORK_BYTES
        self._spare = exits.enter_context(engine.lending(int(wanted), longest))
        self._work_bytes = min(self._spare / 2, _WORK_BYTES)
        self._storage = Storage(self.device, 0)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        """Give the engine its memory back. Batches must be dropped before it runs again."""
        self._drop_graphs()
        self._give_back()

    def batch(self, examples: Sequence[Example]) -> Batch:
        """The examples as one step's batch. Their replies are numbered in order."""

        def fits(size: Size) -> bool:
            read = size.contexts * size.context_length * self._passes.read_width * self._itemsize
            return read <= self._spare / 4 and self._pass_bytes(size) <= self._work_bytes

        n_replies = sum(len(example.replies) for example in examples)
        return Batch(lay_out(examples, self._passes.cached, fits), n_replies)

    def keep(self, batches: Sequence[Batch], n_vectors: int) -> None:
        """Read these batches' prompts now, and keep what fits. Call it once, before any step."""
        blocks = [(batch, n, block) for batch in batches for n, block in enumerate(batch.blocks)]
        cell_bytes = self._passes.kept_width * self._itemsize
        sizes = [b.size.contexts * b.size.context_length * cell_bytes for *_, b in blocks]
        most = max(self._pass_bytes(block.size) for *_, block in blocks)
        working = min(n_vectors * most, self._work_bytes) + _IN_TRANSIT * max(sizes)
        # Reading a block also takes its keys and values in every layer, and the engine's own pass.
        reading = max(sizes) * (2 + self._passes.read_width / max(1, self._passes.kept_width))
        room = self._spare - max(working, reading + self._work_bytes / 2)
        self._storage = Storage(self.device, max(0, room))
        self._exits.callback(self._storage.close)
        shapes = {(*(x.shape for x in block.layout), block.size) for *_, block in blocks}
        if len(shapes) > MOST_GRAPHS:
            self._drop_graphs()
        places = [self._storage.reserve(size) for size in sizes]
        for (batch, n, block), put in zip(blocks, places, strict=True):
            if put:
                batch.kept[n] = self._passes.prefill(block)
                batch.kept[n] = batch.kept[n]._replace(kept=put(batch.kept[n].kept))

    @torch.no_grad()
    def scores(self, batch: Batch, weights: Tensor) -> Tensor:
        """The score of each reply under each vector: [vector, reply]."""
        scores = weights.new_zeros(len(weights), batch.n_replies)
        for n, block in enumerate(batch.blocks):
            prefilled = self._prefilled(batch, n)
            for some in self._together(block, len(weights)):
                final = self._passes.final(prefilled, weights[some])
                scores[some] += self._scores(final, prefilled.layout, batch.n_replies)
        return scores

    def gradient(self, batch: Batch, labels: Labels, weights: Tensor) -> Gradient:
        """The labels' loss on a batch, summed over its examples, and the gradient of that."""
        if len(batch.blocks) == 1 or not labels.pairs.numel():
            return self._sum(self._labelled, batch, weights, labels)
        # Pairs tie the blocks together, so each block is given the slope of the whole loss.
        scores = self.scores(batch, weights)
        found = self._sum(self._labelled, batch, weights, labels.linear(scores))
        return found._replace(loss=labels.loss(scores))

    def divergence(self, batch: Batch, weights: Tensor) -> Gradient:
        """KL(unsteered || steered) in nats a token of a batch's replies, and its gradient."""
        n_tokens = sum(len(block.layout.read) for block in batch.blocks)
        gradient, loss = (x / n_tokens for x in self._sum(self._diverging, batch, weights))
        # At zero the gradient is only rounding error, which Adam would make into a whole step.
        return Gradient(gradient * weights.any((1, 2), keepdim=True), loss)

    def _sum(self, step: Step, batch: Batch, weights: Tensor, *labels: Labels) -> Gradient:
        """A step's results, summed over a batch's blocks. Passes shrink if memory runs out."""
        for attempt in range(_RETRIES):
            try:
                return self._sum_once(step, batch, weights, *labels)
            except Exception as error:
                if not out_of_memory(error):
                    raise
            self._work_bytes /= 2
            if self._replay and not attempt:
                self._replay.clear()
            else:
                self._drop_graphs()
        return self._sum_once(step, batch, weights, *labels)

    def _sum_once(self, step: Step, batch: Batch, weights: Tensor, *labels: Labels) -> Gradient:
        total = Gradient(torch.zeros_like(weights), weights.new_zeros(len(weights)))
        for n, block in enumerate(batch.blocks):
            prefilled, replay = self._prefilled(batch, n), self._replay
            # A divergence holds twice as many copies of the logits.
            for some in self._together(block, len(weights), 1 if labels else 2):
                given = prefilled, weights[some], *(each.select(some) for each in labels)
                with torch.cuda.device_of(weights), torch.enable_grad():
                    found = replay(step, *given, fixed=prefilled.kept) if replay else step(*given)
                for whole, part in zip(total, found, strict=True):
                    whole[some] += part
        return total

    def _labelled(self, block: Prefilled, weights: Tensor, labels: Labels) -> Gradient:
        final = self._passes.final(block, weights := weights.detach().requires_grad_())
        scores = self._scores(final, block.layout, labels.likelihood.shape[1])
        return _differentiated(labels.loss(scores), weights)

    def _diverging(self, block: Prefilled, weights: Tensor) -> Gradient:
        weights = weights.detach().requires_grad_()
        final = self._passes.final(block, torch.cat([torch.zeros_like(weights[:1]), weights]))
        logprobs = self._passes.logits(final).log_softmax(-1)
        before, after = logprobs[0].detach(), logprobs[1:]
        return _differentiated((before.exp() * (before - after)).sum((1, 2)), weights)

    def _scores(self, final: Tensor, layout: Layout, n_replies: int) -> Tensor:
        logprobs = self._passes.logits(final).log_softmax(-1)  # [vector, read, vocab]
        read, token, reply = layout.targets
        # Each target takes every end token, or else its own token and no other.
        choices = self._stops.where(token[:, None] == STOP, token[:, None])
        counts = (token[:, None] == STOP) | (self._stops == self._stops[0])
        cells = (read[:, None] * logprobs.shape[2] + choices).flatten()
        found = logprobs.flatten(1).index_select(1, cells).unflatten(1, choices.shape)
        found = found.where(counts, -torch.inf).logsumexp(-1)
        return found.new_zeros(len(final), n_replies).index_add(1, reply, found)

    def _prefilled(self, batch: Batch, n: int) -> Prefilled:
        if (kept := batch.kept.get(n)) is None:
            self._drop_graphs()  # its shapes may never recur, and reading it takes their memory
            return self._passes.prefill(batch.blocks[n])
        return kept._replace(kept=self._storage.fetch(kept.kept))

    def _drop_graphs(self) -> None:
        if self._replay:
            self._replay.clear()
            self._replay = None

    def _together(self, block: Block, n_vectors: int, times: int = 1) -> list[slice]:
        """The vectors in the fewest passes that fit, all of about one size."""
        most = max(1, int(self._work_bytes // (times * self._pass_bytes(block.size))))
        size = -(-n_vectors // -(-n_vectors // most))
        return [slice(start, start + size) for start in range(0, n_vectors, size)]

    def _pass_bytes(self, size: Size) -> int:
        """About how much memory one vector's pass over a block takes."""
        card, keys = self._card, size.context_length + size.branch_length
        layer = _SAVED_WIDTHS * card.d_model * self._itemsize + _SCORE_BYTES * card.n_heads * keys
        token = self._passes.n_layers * layer + _LOGIT_BYTES * card.config.vocab_size
        return size.contexts * size.branches * size.branch_length * token
